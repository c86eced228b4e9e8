"""From what a command's processes reported to the verdict and the report."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from fitcheck.analysis.estimate import breakdown, doubts, verdict
from fitcheck.analysis.estimate.prediction import predict
from fitcheck.replay.player import replay
from fitcheck.replay.tape import Allocation, Tape
from fitcheck.running.reports import Failure, Report
from fitcheck.running.tapes import tapes_of
from fitcheck.sources.versions import release
from fitcheck.spec.alloc_conf import AllocConf
from fitcheck.spec.base import MIB
from fitcheck.spec.command import Growth
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.estimate import COMPONENTS, Prediction, Share, Verdict
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.release import nearest_modelled
from fitcheck.spec.techniques.optimizers import ADAM_MOMENTS
from fitcheck.spec.techniques.parallel import OTHER_STREAMS

_SMALLEST_GROWTH_BYTES = 64 << 10
"""A list of losses grows by one block of 512 bytes a step, and never matters."""
_ADAM_BYTES = 4 * (1 + ADAM_MOMENTS)
"""A gradient and two moments in fp32, for each parameter of an optimizer that has not stepped."""


class Judged(NamedTuple):
    """One card of one process."""

    name: str
    report: Report
    tape: Tape
    judgement: verdict.Judgement
    predicted: Prediction
    growth: list[Growth]
    planned_steps: int


@dataclass
class Judge:
    gpu: Gpu
    unlimited: bool
    """The run was allowed past the card's capacity."""
    planned_steps: int
    """The band allows for this many steps of any growth."""

    def cards(self, reports: list[Report], refused: Failure | None) -> list[Judged]:
        """The fullest first. `refused` is a request that ended the run, and counts as granted."""
        several = len({report.rank for report in reports}) > 1
        found = [
            self._card(f"rank {report.rank}" if several else f"card {card}", report, card, tape)
            for report in reports
            for card, tape in tapes_of(report, refused if refused in report.failures else None).items()
        ]
        return sorted(
            found, key=lambda judged: (judged.judgement.verdict.severity, judged.predicted.process_mib), reverse=True
        )

    def _card(self, name: str, report: Report, card: int, tape: Tape) -> Judged:
        conf, history, capacity = _allocator_settings(report), report.cards[card], self.gpu.capacity_mib * MIB
        margins, growth = self._margins(report), growth_of(tape)
        serves = "vllm" in report.versions and not report.steps and not report.failures
        if not serves:
            margins = margins._replace(outside_bytes=margins.outside_bytes + history.foreign_bytes)
        limit = float("inf") if self.unlimited or report.failures else capacity - margins.outside_bytes
        # What a replay cannot see, such as blocks that wait for another stream, is added as the allocator had it.
        same_run = replay(tape, conf, limit)
        unseen = 0 if same_run.failure else max(0, history.peak_reserved_bytes - same_run.highest_reserved)
        with_unseen = margins._replace(outside_bytes=margins.outside_bytes + unseen)
        met_the_limit = same_run.failure or same_run.retries
        judged = verdict.judge(tape, conf, capacity, with_unseen, unlimited=None if met_the_limit else same_run)
        judged = judged._replace(reserved_bytes=judged.reserved_bytes + unseen)
        predicted = predict(tape, judged, margins.outside_bytes, report.step_seconds)
        if serves:
            _add_cache(predicted, history.foreign_bytes / MIB, self.gpu.capacity_mib)
            judged = judged._replace(verdict=Verdict.FITS if not self.unlimited else judged.verdict)
        if not report.failures:
            predicted.peak_allocated_mib = history.peak_allocated_bytes / MIB
        if not_run := self._not_run_mib(report, predicted, growth):
            predicted.process_high_mib += not_run
            if judged.verdict is Verdict.FITS and predicted.process_high_mib * MIB > judged.capacity_bytes:
                judged = judged._replace(verdict=Verdict.TIGHT)
        return Judged(name, report, tape, judged, predicted, growth, self.planned_steps)

    def _not_run_mib(self, report: Report, predicted: Prediction, growth: list[Growth]) -> float:
        """What later steps could add. A batch that was never read is taken to need what it would in training."""
        forward = predicted.peak_forward_mib - predicted.after_load_allocated_mib - predicted.optimizer_state_mib
        larger_batch = max(0, (report.unread or 1) - 1) * max(0, forward)
        return (
            self.planned_steps * sum(leak.mib_per_step for leak in growth)
            + larger_batch
            + _ADAM_BYTES * report.idle_parameters / MIB
        )

    def _margins(self, report: Report) -> verdict.Margins:
        if report.context_bytes is not None:  # A real card leaves no doubt.
            return verdict.Margins(report.context_bytes, 0, 0, 0)
        nccl, nccl_doubt = doubts.nccl_bytes(report.world_size)
        found = [doubts.LAYOUT]
        if any(read.decides_sizes for read in report.reads):
            found.append(doubts.OTHER_DATA)
        if report.doubts:
            found.append(doubts.WORKSPACES)
        if report.world_size > 1:
            found.append(OTHER_STREAMS)
        against, in_favour = doubts.shares(found)
        return verdict.Margins(
            self.gpu.context * MIB + nccl, self.gpu.context_doubt_mib * MIB + nccl_doubt, against, in_favour
        )


def _add_cache(predicted: Prediction, mapped_mib: float, capacity_mib: int) -> None:
    """vLLM sizes its cache to what is left, so it fits if it starts. From 0.35 it maps that past torch's allocator."""
    added = min(mapped_mib, max(0, capacity_mib - predicted.process_mib))
    predicted.kv_cache_mib = added or predicted.kv_cache_mib
    predicted.activation_mib += added
    predicted.total_mib = predicted.process_mib = predicted.process_mib + added
    predicted.process_low_mib += added
    predicted.process_high_mib = max(predicted.process_mib, min(predicted.process_high_mib + added, capacity_mib))


def _allocator_settings(report: Report) -> AllocConf:
    try:
        return AllocConf.parse(report.alloc_conf, nearest_modelled(release(report.versions["torch"])))
    except ValueError as error:
        raise Unsupported(str(error).replace("--alloc-conf", "the command's PYTORCH_ALLOC_CONF")) from None


def growth_of(tape: Tape) -> list[Growth]:
    """What each of the last two whole steps made at one line, and never freed. The first step is unlike the others."""
    starts = tape.positions("step")[1:]
    if len(starts) < 3:
        return []
    alive = set(tape.live_indices(len(tape.events)))
    left: list[Counter[tuple[str, str, str]]] = []
    for start, end in zip(starts[-3:], starts[-2:], strict=False):
        left.append(Counter())
        for allocation in (tape.allocations[event] for event in tape.events[start:end] if event in alive):
            left[-1][line_of(allocation), allocation.module, allocation.op] += allocation.nbytes
    by_line: Counter[str] = Counter()
    for (line, _, _), nbytes in (left[0] & left[1]).items():
        by_line[line] += nbytes
    each_step = by_line.most_common()
    return [
        Growth(line=line, mib_per_step=nbytes / MIB) for line, nbytes in each_step if nbytes >= _SMALLEST_GROWTH_BYTES
    ]


def line_of(allocation: Allocation) -> str:
    return allocation.line or allocation.module or "torch"


def breakdowns(card: Judged) -> dict[str, Any]:
    played = card.judgement.replay
    live = breakdown.on_device(card.tape.live_at(played.peak.peak_position))
    return {
        "largest_tensors": _largest_tensors(live),
        "by_module": breakdown.shares(live, _origin),
        "by_kind": breakdown.shares(live, _name),
        "timeline": breakdown.timeline(card.tape, played),
    }


def _name(allocation: Allocation) -> str:
    if allocation.kind in ("activation", "overhead") and allocation.op:
        return allocation.op.strip("_")
    return COMPONENTS.get(allocation.kind, allocation.kind)


def _origin(allocation: Allocation) -> str:
    return " → ".join(filter(None, [allocation.line, allocation.module])) or "torch"


def _largest_tensors(live: list[Allocation], most: int = 8) -> list[Share]:
    ranked = sorted(Counter(live).items(), key=lambda item: -item[0].nbytes * item[1])[:most]
    return [
        Share(
            name=_name(allocation),
            mib=allocation.nbytes * count / MIB,
            count=count,
            shape=list(allocation.shape) if allocation.shape else None,
            dtype=allocation.dtype or None,
            line=line_of(allocation),
            via=allocation.module if allocation.line and allocation.module else None,
        )
        for allocation, count in ranked
    ]
