"""Refuses a config that no model can be built from, before either engine sees it."""

import re
from typing import Any

from fitcheck.spec.errors import FitcheckError

# Far above any published model, and low enough that a slip of the keyboard is refused and not traced for minutes.
MAX_LAYERS = 2048
MAX_EXPERTS = 1 << 14
MAX_WIDTH = 1 << 24
_LIMITS = [
    (re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks"), MAX_LAYERS),
    (re.compile(r"(num|n)_(\w+_)?experts"), MAX_EXPERTS),
    (re.compile(r"(hidden|intermediate|vocab)_size|d_model|n_embd|head_dim|num_\w*heads|num_labels"), MAX_WIDTH),
]
_POSITIVE = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_SPLIT_EVENLY = ("llama", "gemma2", "gemma3_text")
"""transformers wants these types' heads to divide the hidden size, even where head_dim is given."""


def check_config(config: dict[str, Any], name: object) -> None:
    if not isinstance(config.get("model_type"), str):
        raise FitcheckError(f'{name} has no "model_type", so it is not a model\'s config. Give its config.json.')
    _check_sizes(config, name)


def _check_sizes(config: dict[str, Any], name: object) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith(("_config", "coder")):
            _check_sizes(value, name)
        if key in _POSITIVE and not isinstance(value, list | None) and not (isinstance(value, int) and value > 0):
            raise FitcheckError(f"{name}: {key} is {str(value)[:40]!r}, not a whole number above 0. Fix the config.")
        for pattern, limit in _LIMITS:
            if isinstance(value, int) and value < 0 and limit == MAX_WIDTH and pattern.fullmatch(key):
                raise FitcheckError(f"{name}: {key} is {value:,}, and a size cannot be negative. Fix the config.")
            if isinstance(value, int) and value > limit and pattern.fullmatch(key):
                raise FitcheckError(
                    f"{name}: {key} is {value:,}, past fitcheck's limit of {limit:,}. Check the config."
                )
    if contradiction := _contradiction(config):
        raise FitcheckError(f"{name} is impossible: {contradiction}. Fix the config.")


def _contradiction(config: dict[str, Any]) -> str | None:
    sizes = {key: value for key, value in config.items() if isinstance(value, int)}
    heads, kv_heads = sizes.get("num_attention_heads"), sizes.get("num_key_value_heads")
    if heads and kv_heads is not None and (kv_heads == 0 or heads % kv_heads):
        return f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), which share the KV heads"
    hidden = sizes.get("hidden_size")
    if heads and hidden and hidden % heads and config.get("model_type") in _SPLIT_EVENLY:
        return f"num_attention_heads ({heads}) must divide hidden_size ({hidden})"
    routed = sizes.get("num_experts_per_tok", 0)
    for key in _EXPERT_COUNTS:
        if 1 < sizes.get(key, 0) < routed:  # With one expert or none, the layers are dense.
            return f"num_experts_per_tok ({routed}) is more than {key} ({sizes[key]})"
    kinds, layers = config.get("layer_types"), sizes.get("num_hidden_layers")
    if isinstance(kinds, list) and layers and len(kinds) < layers:
        return f"layer_types has {len(kinds)} entries for num_hidden_layers ({layers})"
    return None
