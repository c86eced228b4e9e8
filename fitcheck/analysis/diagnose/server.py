"""Why vLLM refused to start."""

import math

from fitcheck.analysis.diagnose.allocator import FIND_THE_PROCESS
from fitcheck.analysis.diagnose.remedies import ENFORCE_EAGER, SMALLER_SERVER, Remedy, not_yet_on
from fitcheck.sources.oom_log.failure import Failure
from fitcheck.sources.oom_log.settings import Saver
from fitcheck.spec.diagnosis import Cause, Diagnosis, ServerLimits

_RAISE_UTILIZATION = Remedy("Raise --gpu-memory-utilization, if the card is vLLM's alone.", Saver.WHOLE_CARD)
_FP8_CACHE = Remedy("Halve the cache with --kv-cache-dtype fp8.", Saver.FP8_CACHE)
_IDLE_SHARE = 0.95
"""With this much free, what is missing is vLLM's own context and the desktop, not another job."""
Finding = tuple[Cause, str, list[Remedy]]


def explain(failure: Failure) -> Diagnosis:
    limits = failure.server or ServerLimits()
    cause, explanation, remedies = _finding(failure, limits)
    return Diagnosis(
        **failure.report.model_dump(),
        cause=cause,
        explanation=explanation,
        remedies=not_yet_on(remedies, failure.savers),
        notes=["`fitcheck infer MODEL --runtime vllm` says which settings start, with no GPU."],
        server=limits,
    )


def _finding(failure: Failure, limits: ServerLimits) -> Finding:
    if failure.kind == "vllm_kv_cache":
        return _cache_too_small(limits)
    if failure.kind == "vllm_free_memory":
        return _too_little_free(failure.report.free_mib, failure.report.capacity_mib, limits.gpu_memory_utilization)
    if failure.kind == "vllm_max_num_seqs":
        most = f"to at most {limits.cache_blocks}" if limits.cache_blocks else "to the number of cache blocks"
        explanation = "A hybrid model needs a cache block for each sequence, and max_num_seqs is more than there are."
        return "too_big", explanation, [Remedy(f"Lower --max-num-seqs {most}."), _RAISE_UTILIZATION]
    if failure.kind == "vllm_warm_up":
        now = f" from {limits.max_num_seqs}" if limits.max_num_seqs else ""
        remedies = [Remedy(f"Lower --max-num-seqs{now}."), Remedy("Or lower --gpu-memory-utilization.")]
        return "too_big", "The cache left no room to warm up with max_num_seqs requests at once.", remedies
    if failure.kind == "vllm_profiling":
        explanation = "Another process freed memory on the card while vLLM measured its own."
        return "other_process", explanation, [Remedy("Start it again, while nothing else on the card starts or stops.")]
    smaller_step = Remedy("Lower --max-num-batched-tokens, --max-num-seqs and --max-model-len.")
    explanation = (
        "The weights and one forward pass use up vLLM's share of the card, and leave nothing for the KV cache."
    )
    return "too_big", explanation, [_RAISE_UTILIZATION, smaller_step, ENFORCE_EAGER, *SMALLER_SERVER]


def _cache_too_small(limits: ServerLimits) -> Finding:
    length = f"{limits.max_model_len:,} tokens" if limits.max_model_len else "full length"
    explanation = f"The KV cache cannot hold one request of {length}"
    if limits.kv_cache_needed_mib is not None and limits.kv_cache_available_mib is not None:
        explanation += (
            f": that takes {limits.kv_cache_needed_mib:,.0f} MiB, and it has {limits.kv_cache_available_mib:,.0f}"
        )
    if limits.longest_model_len:
        shorter = f"Pass --max-model-len {limits.longest_model_len} or less, which vLLM says it can hold."
    else:
        shorter = "Lower --max-model-len."
    return "too_big", explanation + ".", [Remedy(shorter), _FP8_CACHE, _RAISE_UTILIZATION, *SMALLER_SERVER]


def _too_little_free(free_mib: float | None, capacity_mib: float | None, utilization: float | None) -> Finding:
    if free_mib is None or not capacity_mib:
        remedies = [Remedy(FIND_THE_PROCESS), Remedy("Or lower --gpu-memory-utilization.")]
        return "other_process", "Less of the card is free than vLLM's share of it.", remedies
    share = math.floor(100 * free_mib / capacity_mib) / 100
    wanted = f"{utilization:.0%} of the card" if utilization else "more"
    explanation = f"Only {free_mib:,.0f} of {capacity_mib:,.0f} MiB were free at the start, and vLLM asks for {wanted}."
    lower = Remedy(f"Pass --gpu-memory-utilization {share:.2f} or less, which is what is free.")
    if share >= _IDLE_SHARE:
        return "too_big", explanation, [lower]
    find = Remedy("Another process holds the rest. " + FIND_THE_PROCESS)
    return "other_process", explanation, [find, lower] if share else [find]
