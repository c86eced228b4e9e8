"""The states of state-space layers, and what their kernels allocate, in bytes on one card."""

from fitcheck.analysis.serving.deployment import Deployment
from fitcheck.spec.serving import CacheLayer

_FP32 = 4


def state_bytes(deployment: Deployment, layer: CacheLayer) -> int:
    """Of one sequence. Of a convolution's inputs, vLLM keeps one fewer than its kernel is long."""
    inputs = sum(channels * (length - 1) for channels, length in _convolutions(deployment, layer))
    recurrent = _recurrent_elements(deployment, layer) * _recurrent_element_bytes(deployment)
    return (inputs * deployment.element_bytes + recurrent) // deployment.shards


def checkpoint_bytes(deployment: Deployment) -> int:
    """A gated delta layer writes each sequence's state for the prefix cache into a workspace."""
    if not _has_gated_delta_rule(deployment):
        return 0
    return _elements_of_full_batch(deployment) * _recurrent_element_bytes(deployment)


def prefill_bytes(deployment: Deployment) -> int:
    """Warm-up gives every sequence a short prompt, which is one chunk to the kernels."""
    if _has_gated_delta_rule(deployment):  # The initial state, the chunk's and the final one.
        element_bytes = _recurrent_element_bytes(deployment) + deployment.element_bytes + _FP32
    elif deployment.config.keys() & {"chunk_size", "mamba_chunk_size"}:  # Mamba-2: the chunk's and the final one.
        element_bytes = _FP32 + _recurrent_element_bytes(deployment)
    else:
        return 0
    return _elements_of_full_batch(deployment) * element_bytes


def _has_gated_delta_rule(deployment: Deployment) -> bool:
    return "linear_num_value_heads" in deployment.config


def _elements_of_full_batch(deployment: Deployment) -> int:
    """Of the recurrent states of one layer."""
    layer = next((layer for layer in deployment.inventory.cache if layer.state_elements), None)
    if layer is None:
        return 0
    return deployment.sequences * _recurrent_elements(deployment, layer) // deployment.shards


def _convolutions(deployment: Deployment, layer: CacheLayer) -> list[tuple[int, int]]:
    """The channels and the length of each kernel."""
    return [
        (weight.shape[0], weight.shape[2])
        for weight in deployment.inventory.weights
        if weight.layer == layer.index and "conv" in weight.name and len(weight.shape) == 3
    ]


def _recurrent_elements(deployment: Deployment, layer: CacheLayer) -> int:
    """The inventory has transformers' cache, which also keeps as many inputs as each convolution is long."""
    return layer.state_elements - sum(channels * length for channels, length in _convolutions(deployment, layer))


def _recurrent_element_bytes(deployment: Deployment) -> int:
    """Qwen3.5's config names the dtype of the recurrent state. So may Nemotron-H's, whose default is fp32."""
    config = deployment.config
    dtype = config.get("mamba_ssm_dtype")
    if config.get("model_type") == "nemotron_h":
        dtype = config.get("mamba_ssm_cache_dtype", "float32")
    return {"float32": 4, "float16": 2, "bfloat16": 2}.get(str(dtype), deployment.element_bytes)
