"""Says why a run ran out of memory."""

import io
from collections import Counter
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from fitcheck.analysis.estimate import breakdown
from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.analysis.estimate.tapes import get_tape
from fitcheck.analysis.request import Request
from fitcheck.replay.allocator import MIN_BLOCK, OWN_SEGMENT_FROM, round_up, segment_size
from fitcheck.sources.oom_log import read_log
from fitcheck.sources.snapshots import is_pickle, read_snapshot
from fitcheck.spec.alloc_conf import AllocConf
from fitcheck.spec.base import MIB
from fitcheck.spec.diagnosis import Diagnosis, MemoryReport
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Share
from fitcheck.spec.job import Job

# Shares of the card: a request that is huge, and stranded or foreign memory that is worth blaming.
_HUGE, _FRAGMENTED, _FOREIGN = 1 / 3, 0.05, 0.05
_LARGEST_CONTEXT_MIB = 1800
"""A context with its libraries and NCCL. What is missing beyond this belongs to somebody else."""
_REMEDIES = {
    "too_big": "Lower the batch (and accumulate), turn on checkpointing, or quantize; "
    "`fitcheck estimate --advise` gives each saving.",
    "fragmentation": "Set PYTORCH_ALLOC_CONF=expandable_segments:True (PYTORCH_CUDA_ALLOC_CONF on older torch; "
    "not on Windows).",
    "other_process": "Find it with nvidia-smi (rocm-smi on AMD) and end it, or choose another card. "
    "Check that each rank uses its own.",
    "huge_tensor": "Look at the traceback's last line: usually attention scores or logits. Use fused attention, "
    "a fused loss or shorter inputs.",
}


def diagnose(
    stream: BinaryIO, name: str, request: Request | None, estimator: Estimator | None, progress: Callable[[str], None]
) -> Diagnosis:
    job = (estimator, request.job) if request and estimator else None
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    if is_pickle(buffered.peek(2)):
        report, holders = read_snapshot(buffered, name)
        return _of_snapshot(report, holders)
    report, count = read_log(buffered, name)
    if report.capacity_mib is None and job:
        report.capacity_mib = job[0].device(job[1]).gpu.capacity_mib
    result = explain(report)
    result.messages = count
    if job:
        _match_job(result, *job)
    return result


class _Shortage(NamedTuple):
    """A message's figures, in MiB, and what follows from them."""

    requested: float
    limit: float
    """The card's capacity, or the share of it that the process is allowed."""
    allocated: float
    stranded: float
    foreign: float
    listed: bool
    """Whether the message names the other processes."""
    missing: float
    """What the request lacked. Below zero, there was room for it."""

    @classmethod
    def of(cls, report: MemoryReport) -> "_Shortage":
        requested, capacity = report.requested_mib or 0, report.capacity_mib
        if not capacity or (report.allocated_mib is None and requested < _HUGE * capacity):
            raise FitcheckError(
                f'the message is cut off after the request of {requested:,.0f} MiB. Give all of it, up to "reserved".'
            )
        allocated, free = report.allocated_mib or 0, report.free_mib or 0
        reserved = max(allocated, report.reserved_mib or 0)
        if report.allowed_mib and free >= requested:  # The card had room, so the fraction is what refused.
            missing = max(0, requested + reserved - report.allowed_mib)
            return cls(requested, report.allowed_mib, allocated, reserved - allocated, 0, False, missing)
        return cls(requested, capacity, allocated, reserved - allocated, *_foreign(report), requested - free)

    @property
    def cause(self) -> str:
        suspects = {
            "other_process": self.foreign * (self.foreign >= max(self.missing, _FOREIGN * self.limit)),
            "fragmentation": self.stranded
            * (self.stranded >= max(self.missing, _FRAGMENTED * self.limit) and self.allocated < self.limit),
        }
        if self.missing >= 0 and any(suspects.values()):
            return max(suspects, key=suspects.__getitem__)
        if self.requested >= _HUGE * self.limit:
            return "huge_tensor"
        return "too_big" if self.missing >= 0 else "other_process"


def explain(report: MemoryReport) -> Diagnosis:
    shortage = _Shortage.of(report)
    cause, stranded, foreign = shortage.cause, shortage.stranded, shortage.foreign
    notes = {
        f"expandable_segments will not help: {stranded:,.0f} MiB are reserved but unused.": cause != "fragmentation",
        "More is allocated than the card has: Windows spills into system RAM before it fails, and slows down first.": (
            shortage.allocated > (report.capacity_mib or 0)
        ),
        "The card had room for the request. On Windows, check that host RAM and the page file are not full.": (
            shortage.missing < 0
        ),
        f"The process is limited to {report.allowed_mib or 0:,.0f} MiB by a memory fraction.": report.allowed_mib,
        f"CUDA graphs hold {report.private_pools_mib or 0:,.0f} MiB in private pools.": report.private_pools_mib,
        f"Other processes also hold about {foreign:,.0f} MiB.": (
            cause != "other_process" and foreign >= _FOREIGN * shortage.limit
        ),
    }
    figures: dict[str, Any] = report.model_dump() | {"cause": cause}
    return Diagnosis(
        **figures,
        explanation=_explanation(shortage),
        remedies=[_REMEDIES[cause]],
        expandable_segments_helps=cause == "fragmentation",
        notes=[note for note, applies in notes.items() if applies],
    )


def _explanation(it: _Shortage) -> str:
    if it.cause == "other_process" and it.missing < 0:
        return (
            f"Most likely; the figures do not show it. {it.requested - it.missing:,.0f} MiB were free just after "
            f"the request for {it.requested:,.0f} failed, so something else held them for a moment."
        )
    who = "Other processes hold" if it.listed else "Memory that nobody accounts for, likely another process's, is"
    return {
        "too_big": f"Live tensors take {it.allocated:,.0f} MiB of {it.limit:,.0f}, "
        f"and {it.requested:,.0f} more were needed.",
        "fragmentation": f"{it.stranded:,.0f} MiB are reserved but unused, "
        f"in pieces too small for the {it.requested:,.0f} MiB request.",
        "other_process": f"{who} {it.foreign:,.0f} MiB of {it.limit:,.0f}; only {it.missing:,.0f} more were needed.",
        "huge_tensor": f"One tensor needs {it.requested:,.0f} MiB, {it.requested / it.limit:.0%} of the card.",
    }[it.cause]


def _foreign(report: MemoryReport) -> tuple[float, bool]:
    """What others hold, and whether the message lists them. In a container it lists this process as one of them."""
    reserved, listed = report.reserved_mib or report.allocated_mib or 0, sorted(report.processes_mib.values())
    own = report.process_mib
    if own is None and (own := next((size for size in listed if size >= reserved), None)) is not None:
        listed.remove(own)
    if report.free_mib is None or report.capacity_mib is None:
        return sum(listed), bool(listed)
    if own is None:
        own = reserved + min(_LARGEST_CONTEXT_MIB, report.capacity_mib / 2)
    return max(sum(listed), report.capacity_mib - report.free_mib - own), bool(listed)


def _of_snapshot(report: MemoryReport, holders: list[Share]) -> Diagnosis:
    reserved, allocated = report.reserved_mib or 0, report.allocated_mib or 0
    if report.requested_mib is None or not reserved:
        summary = (
            f"No request failed. {allocated:,.0f} MiB are allocated, "
            f"and {reserved - allocated:,.0f} more reserved but unused."
        )
        return Diagnosis(**report.model_dump(), cause=None, explanation=summary, tensors=holders)
    result = explain(report.model_copy(update={"capacity_mib": reserved + (report.free_mib or 0)}))
    result.notes.append("A snapshot does not record the card's size; the capacity here is what this process could use.")
    return result.model_copy(update={"tensors": holders})


def _match_job(result: Diagnosis, estimator: Estimator, job: Job) -> None:
    """The message gives the segment's size, to two decimals of its unit."""
    if job.gpu is None and job.vram_mib is None:
        job = job.but(vram_mib=max(1, round(result.capacity_mib or 1)))
    answer, conf = estimator.estimate(job, detail=False), AllocConf.parse(job.alloc_conf)
    result.notes.append(
        f"The job should need {answer.predicted.process_mib:,.0f} of {answer.gpu.capacity_mib:,} MiB "
        f"({answer.verdict.words.lower()}), with the kernels of {answer.gpu.name}; --gpu names another card."
    )
    wanted = (result.requested_mib or 0) * MIB
    if (
        wanted <= conf.large_segment_bytes and segment_size(int(wanted), conf) == wanted < OWN_SEGMENT_FROM
    ) or wanted == conf.large_segment_bytes:
        result.notes.append(
            "The request is one of the allocator's standard segments: any small tensor could have asked for it."
        )
        return
    tape = get_tape(estimator.model, job, estimator.device(job).target(job), use_cache=estimator.use_cache)
    tolerance = 0.00501 * (1024 if wanted >= 1024 * MIB else 1) * MIB
    distinct = Counter(breakdown.on_device(tape.allocations))
    matches = [it for it in distinct if abs(segment_size(round_up(it.nbytes, MIN_BLOCK), conf) - wanted) <= tolerance]
    result.tensors = [
        it.model_copy(update={"mib": it.mib / it.count, "count": 1})
        for it in breakdown.largest_tensors(tape, matches, job.batch_size)
    ]
    if not matches:
        result.notes.append(
            "No tensor of this job has that size, so the run differed from it: check its batch, length and dtype."
        )
