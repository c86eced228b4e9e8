"""The weights that vLLM holds on one card."""

import math
import re
from typing import NamedTuple

from fitcheck.analysis.serving.deployment import Deployment
from fitcheck.replay.allocator import round_up
from fitcheck.spec.serving import Weight

_REPLICATED = re.compile(r"\.(gate|router|\w*expert_gate|q_a_proj|kv_a_proj\w*)\.weight$")
_KEY_OR_VALUE = re.compile(r"\.[kv]_proj\.")


class Stage(NamedTuple):
    """One stage of a pipeline. Without a pipeline, there is one that has every layer."""

    layers: range
    is_first: bool
    is_last: bool


def stages(deployment: Deployment) -> list[Stage]:
    """Layers are dealt evenly; the remainder goes to the stages before the last."""
    count = deployment.options.pipeline_parallel_size
    each, remainder = divmod(deployment.inventory.layers, count)
    found, start = [], 0
    for index in range(count):
        size = each + 1 if count - 1 - remainder <= index < count - 1 else each
        found.append(Stage(range(start, start + size), is_first=index == 0, is_last=index == count - 1))
        start += size
    return found


def weight_bytes(deployment: Deployment, stage: Stage) -> int:
    def is_here(weight: Weight) -> bool:
        if weight.role == "tower":
            return deployment.has_tower
        if weight.layer is not None:
            return weight.layer in stage.layers
        if weight.role == "embedding":
            return stage.is_first or (stage.is_last and deployment.inventory.tied)
        return stage.is_last or weight.role != "head"

    held = sum(shard_bytes(deployment, weight) for weight in deployment.inventory.weights if is_here(weight))
    return held + _rotary_bytes(deployment)


def shard_bytes(deployment: Deployment, weight: Weight) -> int:
    config, shards = deployment.config, deployment.shards
    if len(weight.shape) < 2 or _REPLICATED.search(weight.name):
        return weight.nbytes
    if weight.role == "expert" and deployment.is_mxfp4:
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        if deployment.runs_mxfp4_with_triton:
            padded = hidden * round_up(inner // shards, 64)
        else:
            padded = round_up(hidden, 256) * round_up(inner // shards, 128)
        return int(weight.nbytes * padded // (hidden * inner))
    if _KEY_OR_VALUE.search(weight.name):  # With fewer KV heads than cards, each head is on several.
        shards = min(shards, config.get("num_key_value_heads") or shards)
    return (weight.nbytes + _marlin_scale_bytes(deployment, weight)) // shards


def _marlin_scale_bytes(deployment: Deployment, weight: Weight) -> int:
    """Before Hopper, block-wise FP8 runs on the Marlin kernel, which repeats a block's scale for each of its rows."""
    block = deployment.model.quantization.get("weight_block_size")
    elements = math.prod(weight.shape)
    is_packed = weight.nbytes < elements * deployment.element_bytes
    if not block or not is_packed or deployment.gpu.capability >= (9, 0):
        return 0
    return int(elements // block[-1] * deployment.element_bytes)


def _rotary_bytes(deployment: Deployment) -> int:
    """A table of cosines and sines for every position, for each kind of rotary embedding."""
    config = deployment.config
    rope = config.get("rope_parameters")
    if not rope:
        return 0
    head_size = (
        config.get("qk_rope_head_dim")
        or config.get("head_dim")
        or config["hidden_size"] // (config.get("num_attention_heads") or 1)
    )
    elements = 0.0
    for kind in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        positions = config.get("max_position_embeddings") or 0
        if kind.get("rope_type") in ("linear", "dynamic", "yarn"):
            positions = (kind.get("original_max_position_embeddings") or positions) * (kind.get("factor") or 1)
        width = head_size * kind.get("partial_rotary_factor", 1)
        if kind.get("rope_type") == "proportional":  # Gemma 4's table spans the whole of its wider heads.
            width = max(layer.elements_per_head for layer in deployment.inventory.cache) // 2
        elements += positions * width
    return int(elements * deployment.element_bytes)
