"""What differs between the releases of vLLM that are modelled. Every figure is from that release's source."""

from typing import NamedTuple

from fitcheck.spec.base import GIB, MIB
from fitcheck.spec.gpu import Gpu


class Release(NamedTuple):
    utilization: float
    """The default of --gpu-memory-utilization."""
    block_tokens: int
    grows_cache: bool
    """Whether the cache is sized from what is free after warm-up and CUDA graph capture, not from a profiling run."""
    state_blocks: int
    """Blocks that a request takes in each group of state-space layers."""
    overlaps_batches: bool
    """Whether window layers reserve for every batch in flight, of which there is one more than pipeline stages."""
    has_largest_tier: bool
    """Whether cards of 160 GiB and more get a larger batch than an H100."""


RELEASES = {
    "0.19": Release(
        utilization=0.9,
        block_tokens=16,
        grows_cache=False,
        state_blocks=1,
        overlaps_batches=False,
        has_largest_tier=False,
    ),
    # Prefix caching keeps two states of a request, and a checkpoint of its prefill.
    "0.35": Release(
        utilization=1.0, block_tokens=64, grows_cache=True, state_blocks=3, overlaps_batches=True, has_largest_tier=True
    ),
}


class BatchLimits(NamedTuple):
    tokens: int
    sequences: int


def default_limits(release: Release, gpu: Gpu) -> BatchLimits:
    """The server's --max-num-batched-tokens and --max-num-seqs on a card."""
    capacity = gpu.capacity_mib * MIB
    if release.has_largest_tier and capacity >= 160 * GIB:
        return BatchLimits(16384, 1024)
    is_dgx_spark = release.has_largest_tier and gpu.compute_capability == "12.1"
    if capacity >= 70 * GIB and "a100" not in gpu.name.lower() and not is_dgx_spark:
        return BatchLimits(8192, 1024)
    return BatchLimits(2048, 256)
