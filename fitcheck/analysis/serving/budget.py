"""How vLLM divides one card at start-up."""

from typing import NamedTuple

from fitcheck.analysis.serving import buffers, states
from fitcheck.analysis.serving.blocks import Blocks
from fitcheck.analysis.serving.deployment import Deployment
from fitcheck.analysis.serving.weights import Stage, weight_bytes
from fitcheck.spec.base import GIB, MIB

_LIBRARIES_BYTES, _LIBRARIES_WITH_TP_BYTES = 240 * MIB, 2120 * MIB
"""What is loaded outside torch after vLLM's first snapshot; with tensor parallelism, NCCL and the all-reduce buffers
too. Like a context, these cannot be derived: they are read from published start-up logs of vLLM 0.19 on H100s."""
_MARGIN_BYTES, _MARGIN_ON_ROCM_BYTES, _MARGIN_OF_PEAK = GIB, 3 * GIB, 0.75
"""What a cache that grows leaves free on the card, from vLLM's extensible_kv_cache.py."""
_WARM_UP_PROMPT_TOKENS = 2
"""Of each sequence, in the step with which vLLM warms up its kernels."""
_DOUBT_OF_ACTIVATIONS, _DOUBT_OF_LIBRARIES = 0.25, 0.5
"""Shares of the two modelled terms by which a real start-up may differ."""
_DOUBT_OF_GRAPHS_BYTES = 512 * MIB
"""An allowance for what the driver keeps of the captured graphs, which no allocator shows."""


class Budget(NamedTuple):
    """In bytes."""

    weights: int
    activations: int
    overhead: int
    cache: int
    """What is left for it, which may be less than nothing."""
    profiled_cache: int
    """The cache that the profiling run allows, before warm-up."""
    doubt: int
    """How far a real start-up's cache may be from these."""


def budget_of(deployment: Deployment, stage: Stage, layout: Blocks) -> Budget:
    if deployment.release.grows_cache:
        return _after_warm_up(deployment, stage, layout)
    return _from_profiling(deployment, stage)


def _requested_bytes(deployment: Deployment) -> int:
    return int(deployment.gpu.capacity_mib * MIB * deployment.utilization)


def _from_profiling(deployment: Deployment, stage: Stage) -> Budget:
    """The cache gets the requested share, less a profiling run's peak. The context and the graphs lie outside it."""
    weights = weight_bytes(deployment, stage)
    peak = buffers.forward_bytes(deployment, deployment.batched_tokens)
    if stage.is_last:
        # The probabilities and the noise; and the logits in fp32, unless they are so already.
        fp32_copies = 2 if deployment.options.precision == "fp32" else 3
        peak = max(peak, buffers.sampler_bytes(deployment, fp32_copies) + buffers.top_k_scratch_bytes(deployment))
    activations = peak + buffers.workspace_bytes(deployment)
    libraries = _LIBRARIES_WITH_TP_BYTES if deployment.shards > 1 else _LIBRARIES_BYTES
    cache = _requested_bytes(deployment) - weights - activations - libraries
    doubt = int(_DOUBT_OF_ACTIVATIONS * activations + _DOUBT_OF_LIBRARIES * libraries)
    return Budget(weights, activations, libraries, cache, cache, doubt)


def _after_warm_up(deployment: Deployment, stage: Stage, layout: Blocks) -> Budget:
    """The cache gets what is free once the graphs are captured, less a step's peak and a margin."""
    gpu = deployment.gpu
    weights = weight_bytes(deployment, stage)
    resident = buffers.workspace_bytes(deployment) + layout.table_bytes
    resident += states.checkpoint_bytes(deployment) + buffers.latent_workspace_bytes(deployment)
    profiled = max(
        buffers.forward_bytes(deployment, deployment.batched_tokens), buffers.latent_context_bytes(deployment)
    )
    if stage.is_last:
        resident += buffers.sampler_state_bytes(deployment) + buffers.top_k_scratch_bytes(deployment)
        profiled = max(profiled, buffers.sampler_bytes(deployment, fp32_copies=1))
    if stage.is_first:  # vLLM counts a peak from what is allocated in the end, which has the top-k scratch.
        profiled = max(profiled, buffers.compiler_bytes(deployment) - buffers.top_k_scratch_bytes(deployment))
    warm_up_tokens = min(_WARM_UP_PROMPT_TOKENS * deployment.sequences, deployment.batched_tokens)
    peak = max(profiled, states.prefill_bytes(deployment) + buffers.forward_bytes(deployment, warm_up_tokens))
    kept_free = max(peak, buffers.sizing_step_bytes(deployment, samples=stage.is_last))
    graphs = buffers.graph_bytes(deployment)
    # The table's context is that of a process at work, so it has the libraries of a single card.
    collectives = _LIBRARIES_WITH_TP_BYTES - _LIBRARIES_BYTES if deployment.shards > 1 else 0
    margin = max(_MARGIN_ON_ROCM_BYTES if gpu.rocm else _MARGIN_BYTES, int(_MARGIN_OF_PEAK * peak))
    usable = min(_requested_bytes(deployment), int((gpu.capacity_mib - gpu.context) * MIB) - margin)
    held = weights + resident + graphs + collectives
    doubt = (
        _DOUBT_OF_ACTIVATIONS * (resident + kept_free) + _DOUBT_OF_LIBRARIES * collectives + gpu.context_doubt_mib * MIB
    )
    if graphs:
        doubt += _DOUBT_OF_GRAPHS_BYTES
    return Budget(
        weights,
        activations=resident + kept_free,
        overhead=graphs + collectives + int(gpu.context * MIB),
        cache=usable - held - kept_free,
        profiled_cache=_requested_bytes(deployment) - held - profiled,
        doubt=int(doubt),
    )
