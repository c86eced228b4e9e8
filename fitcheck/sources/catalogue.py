"""The built-in table of model architectures, which answers offline and without a token.

The agent of `fitcheck run` reads it too, so it imports only the standard library.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_MIRRORS = ("unsloth", "nousresearch", "huggyllama", "axolotl-mirrors", "mistral-community", "alpindale")
_VARIANT = re.compile(r"-(instruct|chat|it|pt|hf|base)(?=-|$)")
_BNB_4BIT = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
}


@cache
def _table() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_name("catalogue.json").read_text(encoding="utf-8")))


def entries() -> dict[str, dict[str, Any]]:
    """For each id: its parameter count and the figures of its config."""
    return dict(_table()["models"])


def _with_own_context(config: dict[str, Any], name: str) -> dict[str, Any]:
    """A variant has its sibling's shapes, but some are published with another context length."""
    lengths = {key.partition("/")[2].lower(): length for key, length in _table()["context_lengths"].items()}
    if name not in lengths:
        return config
    own = {"max_position_embeddings": lengths[name]}
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | own}
    return config | own


def _family(name: str) -> str:
    """What a base model shares with its instruct variant."""
    return _VARIANT.sub("", name.lower().removeprefix("meta-"))


class Match(NamedTuple):
    key: str
    config: dict[str, Any]


def config_of(model_id: str) -> Match | None:
    owner, _, name = model_id.lower().rpartition("/")
    # Unsloth's "dynamic" 4-bit uploads leave an unlisted set of layers unquantized, so they are not matched.
    prequantized = owner == "unsloth" and name.endswith("-bnb-4bit")
    name = name.removesuffix("-bnb-4bit") if prequantized else name
    matches = [
        key
        for key in entries()
        if _family(key.partition("/")[2]) == _family(name) and owner in ("", key.partition("/")[0].lower(), *_MIRRORS)
    ]
    if not matches:
        return None
    key = next((key for key in matches if key.lower().endswith("/" + name)), matches[0])
    config = _with_own_context(entries()[key]["config"], name)
    if prequantized:
        config = config | {"quantization_config": _BNB_4BIT}
    return Match(key, config)
