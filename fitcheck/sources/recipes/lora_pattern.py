"""What a regular expression in peft's target_modules matches, among the module paths of a usual decoder."""

import re
from typing import NamedTuple

_PROJECTIONS = {name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")} | {
    name: f"mlp.{name}_proj" for name in ("gate", "up", "down")
}
_DECODERS = ("model", "model.language_model", "language_model.model")
_ENDS = ("lm_head", *(f"{decoder}.embed_tokens" for decoder in _DECODERS))
_MIXERS = tuple(f"{decoder}.layers.0.linear_attn.out_proj" for decoder in _DECODERS)
_KNOWN_WORDS = " ".join([*_PROJECTIONS.values(), *_ENDS, "layers", "cross_attn"])
# Python's matcher has no time limit. These counts keep its backtracking short on a module's path.
_MOST_REPEATS = 4
_MOST_CHOICES = 20


class Match(NamedTuple):
    projections: list[str]
    in_every_layer: bool
    on_embeddings: bool
    takes_any_layer: bool
    """Whether it matches every projection, and those of a hybrid's other layers too."""


def match(pattern: str, layers: int) -> Match | None:
    """None for a pattern that names other modules too, matches no projection, or is too involved to try."""
    words = re.findall(r"[A-Za-z_]+", re.sub(r"\\.|\[[^\]]{0,40}\]", " ", pattern))  # Not escapes or classes.
    if _may_take_long(pattern) or any(word not in _KNOWN_WORDS for word in words):
        return None
    try:
        matches = re.compile(pattern).fullmatch
    except (re.error, OverflowError, RecursionError):
        return None
    counts = {
        name: sum(any(matches(f"{decoder}.layers.{layer}.{path}") for decoder in _DECODERS) for layer in range(layers))
        for name, path in _PROJECTIONS.items()
    }
    found = [name for name, count in counts.items() if count]
    if not found:
        return None
    takes_any_layer = len(found) == len(_PROJECTIONS) and any(map(matches, _MIXERS))
    return Match(found, all(counts[name] == layers for name in found), any(map(matches, _ENDS)), takes_any_layer)


def _may_take_long(pattern: str) -> bool:
    repeats, choices = len(re.findall(r"[*+{]", pattern)), len(re.findall(r"[|?]", pattern))
    repeats_a_group = re.search(r"\)[*+{]", pattern) is not None
    return repeats_a_group or repeats > _MOST_REPEATS or choices > _MOST_CHOICES
