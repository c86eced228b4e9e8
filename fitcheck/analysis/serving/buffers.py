"""What vLLM allocates besides the weights and the cache, in bytes on one card."""

import math

from fitcheck.analysis.serving.deployment import Deployment, experts_per_token
from fitcheck.spec.gpu import USUAL_SM_COUNT
from fitcheck.spec.target import Target

_FP32 = 4
_WIDEST_MLP = 8
"""In hidden sizes. A wider matrix of a layer is a table, such as per-layer embeddings."""
_LOGPROB_CHUNK_TOKENS = 1024
"""vLLM makes a prompt's logits this many tokens at a time."""
_LATENT_CONTEXT_TOKENS = 64 * 1024
"""vLLM's limit on a chunk of MLA's context."""
_GRAPH_TOKENS, _GRAPH_TOKENS_ON_B200 = 512, 1024
"""The largest batch for which vLLM captures a CUDA graph."""
_GRAPH_ATTENTION_SPLITS = 32
"""FlashAttention 3 keeps this many partial results in fp32 inside a graph."""


def forward_bytes(deployment: Deployment, tokens: int) -> int:
    """Gate, up and their product; then input, residual, normed input and output, and q, k, v and attention's result."""
    hidden = deployment.config["hidden_size"]
    elements = 3 * _mlp_size(deployment) + 4 * hidden + 3 * hidden // deployment.shards
    # Gemma 4's embeddings for each layer, as looked up and as projected.
    elements += 2 * deployment.inventory.layers * (deployment.config.get("hidden_size_per_layer_input") or 0)
    return int(tokens * elements * deployment.element_bytes)


def _mlp_size(deployment: Deployment) -> int:
    """One card's share of the widest dense matrix of a layer."""
    hidden = deployment.config["hidden_size"]
    widths = [
        min(max(weight.shape), max(weight.shape[-1], hidden) * _WIDEST_MLP)
        for weight in deployment.inventory.weights
        if weight.layer is not None and len(weight.shape) == 2
    ]
    return int(max(widths, default=hidden)) // deployment.shards


def workspace_bytes(deployment: Deployment) -> int:
    """cuBLAS's workspace, and two buffers with a row for each token's each expert. They stay allocated."""
    cublas = Target.of(deployment.gpu).workspace_bytes
    shapes = [
        weight.shape for weight in deployment.inventory.weights if weight.role == "expert" and "down" in weight.name
    ]
    if not shapes or deployment.runs_mxfp4_with_triton:
        return cublas
    hidden = deployment.config["hidden_size"]
    inner = math.prod(shapes[0][1:]) // hidden // deployment.shards
    rows = deployment.batched_tokens * experts_per_token(deployment.config)
    return cublas + int(rows * (max(2 * inner, hidden) + max(inner, hidden)) * deployment.element_bytes)


def top_k_scratch_bytes(deployment: Deployment) -> int:
    """The top-k kernel keeps a row of logits for each SM."""
    rows = min(deployment.gpu.sm_count or USUAL_SM_COUNT, deployment.sequences)
    return int(rows * deployment.config["vocab_size"] * _FP32)


def sampler_bytes(deployment: Deployment, fp32_copies: int) -> int:
    """The hidden states, the logits of a full batch, and the sampler's copies of those."""
    config, element_bytes = deployment.config, deployment.element_bytes
    hidden_states = (deployment.batched_tokens + 2 * deployment.sequences) * config["hidden_size"] * element_bytes
    logit_bytes = element_bytes + fp32_copies * _FP32
    return int(hidden_states + deployment.sequences * config["vocab_size"] * logit_bytes)


def sampler_state_bytes(deployment: Deployment) -> int:
    """For each sequence and each word: an int32 count for penalties, a bit for the prompt and a bit for grammars."""
    return int(deployment.sequences * deployment.config["vocab_size"] * (4 + 2 / 8))


def sizing_step_bytes(deployment: Deployment, samples: bool) -> int:
    """What the allocator reserves over a step with a full prompt and its log-probabilities, from an empty cache."""
    tokens, element_bytes = deployment.batched_tokens, deployment.element_bytes
    reserved = forward_bytes(deployment, tokens)
    product = tokens * _mlp_size(deployment) * element_bytes
    if deployment.options.enforce_eager:  # Smaller tensors split the first layer's block, so the next takes another.
        reserved += product
    logits = min(tokens, deployment.length, _LOGPROB_CHUNK_TOKENS) * deployment.config["vocab_size"] * element_bytes
    if samples and logits > 2 * product:  # Else they reuse the block of gate and up.
        reserved += logits
    return int(reserved)


def _latent_context_tokens(deployment: Deployment) -> int:
    """MLA attends to a prompt's cached context in chunks of this many tokens."""
    if not deployment.config.get("kv_lora_rank"):
        return 0
    wanted = max(8 * deployment.length, 4 * deployment.sequences * deployment.release.block_tokens)
    return min(wanted, _LATENT_CONTEXT_TOKENS)


def latent_workspace_bytes(deployment: Deployment) -> int:
    """The latents of one such chunk."""
    elements = (deployment.config.get("kv_lora_rank") or 0) + (deployment.config.get("qk_rope_head_dim") or 0)
    return int(_latent_context_tokens(deployment) * elements * deployment.element_bytes)


def latent_context_bytes(deployment: Deployment) -> int:
    """The keys and values of every head that are made from those latents."""
    config = deployment.config
    head = (config.get("qk_nope_head_dim") or 0) + (config.get("v_head_dim") or 0)
    heads = (config.get("num_attention_heads") or 0) // deployment.shards
    return int(_latent_context_tokens(deployment) * heads * head * deployment.element_bytes)


def compiler_bytes(deployment: Deployment) -> int:
    """On a first start, torch.compile times its kernels on inputs that it makes up, the embedding table among them."""
    if deployment.options.enforce_eager:
        return 0
    table = deployment.config["vocab_size"] * deployment.config["hidden_size"] * deployment.element_bytes
    return int(table // deployment.shards)


def graph_bytes(deployment: Deployment) -> int:
    """All CUDA graphs share one pool, which the largest batch sizes."""
    if deployment.options.enforce_eager:
        return 0
    generation = deployment.gpu.capability[0]
    tokens = min(_GRAPH_TOKENS_ON_B200 if generation == 10 else _GRAPH_TOKENS, deployment.batched_tokens)
    pool = forward_bytes(deployment, tokens)
    if generation == 9:
        partial_results = _GRAPH_ATTENTION_SPLITS * min(tokens, deployment.sequences)
        pool += partial_results * deployment.config["hidden_size"] // deployment.shards * _FP32
    return pool
