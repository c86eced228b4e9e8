"""Where the memory is: at the peak, and through the step."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

from fitcheck.replay.player import Replay
from fitcheck.replay.tape import Allocation, Tape, layer_index, without_indices
from fitcheck.spec.base import MIB
from fitcheck.spec.estimate import COMPONENTS, Moment, Share

_MOMENTS = 120
"""About as many points as a chart of the step can show."""
_general = lru_cache(maxsize=1 << 16)(without_indices)


def on_device(allocations: Iterable[Allocation]) -> list[Allocation]:
    return [allocation for allocation in allocations if allocation.stream >= 0 and allocation.nbytes]


def by_kind(allocations: Iterable[Allocation]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for allocation in allocations:
        totals[allocation.kind] += allocation.nbytes
    return totals


def is_logits(tape: Tape, allocation: Allocation) -> bool:
    in_layer = layer_index(tape.facts.stack, allocation.module) is not None
    return allocation.kind == "activation" and not in_layer and allocation.shape[-1:] == (tape.facts.vocab_size,)


def tensor_name(tape: Tape, allocation: Allocation) -> str:
    """A name that a user would give the tensor."""
    if is_logits(tape, allocation):
        return "logits"
    if tape.facts.whole_process:
        return (
            " at ".join(filter(None, [allocation.op.strip("_"), allocation.module or allocation.line]))
            or allocation.kind
        )
    if allocation.op.startswith(("ZeRO", "DDP", "BLAS")):
        return allocation.op
    module = re.sub(r"^model\.(language_model\.)?|\.(base_layer|default)\b", "", _general(allocation.module))
    square = (
        allocation.kind == "activation"
        and len(allocation.shape) == 4
        and allocation.shape[-1] == allocation.shape[-2] > 1
    )
    if square and allocation.shape[1] == 1 and tape.facts.vocab_size:
        return "attention mask"
    if square and re.search(
        "att(n|ention)|softmax", f"{allocation.module} {allocation.op}".lower()
    ):  # Feature maps are square too.
        return "attention scores"
    if allocation.kind == "activation":
        return f"{module} {allocation.op.strip('_')}".strip()
    return f"{module} {'adapter' if allocation.kind == 'lora' else allocation.kind}".strip()


def largest_tensors(tape: Tape, live: list[Allocation], rows: int, most: int = 5) -> list[Share]:
    """Equal tensors are counted together. Logits that the loss has flattened are shown by batch and token."""
    counts: Counter[tuple[str, tuple[int, ...], str, int]] = Counter()
    for allocation, count in Counter(live).items():
        name, shape = tensor_name(tape, allocation), allocation.shape
        if name == "logits" and len(shape) == 2 and shape[0] % rows == 0:
            shape = (rows, shape[0] // rows, shape[1])
        counts[name, shape, allocation.dtype, allocation.nbytes] += count
    ranked = sorted(counts.items(), key=lambda item: -item[0][3] * item[1])[:most]
    return [
        Share(name=name, shape=list(shape), dtype=dtype, count=count, mib=nbytes * count / MIB)
        for (name, shape, dtype, nbytes), count in ranked
    ]


def shares(live: list[Allocation], name_of: Callable[[Allocation], str], most: int = 14) -> list[Share]:
    """The largest groups, and one more for the rest, so that they add up."""
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for allocation in live:
        name = name_of(allocation)
        sizes[name] += allocation.nbytes
        counts[name] += 1
    ranked = [Share(name=name, mib=nbytes / MIB, count=counts[name]) for name, nbytes in sizes.most_common()]
    shown, rest = ranked[:most], ranked[most:]
    if rest:
        shown.append(
            Share(name="the rest", mib=sum(share.mib for share in rest), count=sum(share.count for share in rest))
        )
    return shown


def module_name(allocation: Allocation) -> str:
    return re.sub(r"\.(base_layer|lora_\w+|default)\b.*", "", _general(allocation.module)) or "(loss and step)"


def kind_name(allocation: Allocation) -> str:
    return f"{COMPONENTS.get(allocation.kind, allocation.kind)}, {allocation.dtype}" + (
        f", from {allocation.op.strip('_')}" if allocation.kind == "activation" else ""
    )


def timeline(tape: Tape, played: Replay) -> list[Moment]:
    """One step, as the highest point of each of its stretches, so that no peak is lost.

    It is the last step of a traced job, and where the load counts too, the one that holds the peak.
    """
    step = played.peak.step if played.includes_load else played.steady[-1].step
    spans = [
        span for span in played.steady if span.step == step and (span.end > span.start or not played.includes_load)
    ]
    positions = [position for position, _ in played.growth]
    names: dict[Allocation, str] = {}
    kinds: Counter[str] = Counter()
    named: Counter[str] = Counter()

    def apply(allocation: Allocation, sign: int) -> None:
        if allocation.stream >= 0:
            kinds[allocation.kind] += sign * allocation.nbytes
            if allocation.kind == "activation" and allocation.nbytes >= MIB:
                named[names.get(allocation) or names.setdefault(allocation, tensor_name(tape, allocation))] += (
                    sign * allocation.nbytes
                )

    def play(events: list[int]) -> None:
        for event in events:
            apply(tape.allocations[max(event, ~event)], 1 if event >= 0 else -1)

    done = spans[0].start
    for allocation in tape.live_at(done):
        apply(allocation, 1)
    moments = []
    stride = max(1, (spans[-1].end - done) // _MOMENTS)
    for span in spans:
        for start in range(span.start, max(span.end, span.start + 1), stride):
            top = _highest(tape, start, min(start + stride, span.end))
            play(tape.events[done:top])
            done, grown = top, bisect_right(positions, top)
            moments.append(
                Moment(
                    phase=span.phase,
                    allocated_mib=kinds.total() / MIB,
                    reserved_mib=played.growth[grown - 1][1] / MIB if grown else 0,
                    components_mib={kind: nbytes / MIB for kind, nbytes in kinds.items()},
                    largest=[f"{name}, {nbytes / MIB:,.0f} MiB" for name, nbytes in named.most_common(3) if nbytes],
                )
            )
    return moments


def _highest(tape: Tape, start: int, end: int) -> int:
    level, best, where = 0, 0, start
    for position, event in enumerate(tape.events[start:end], start + 1):
        allocation = tape.allocations[max(event, ~event)]
        if allocation.stream >= 0:
            level += allocation.nbytes if event >= 0 else -allocation.nbytes
            if level > best:
                best, where = level, position
    return where


def stream_peak(tape: Tape, stream: int) -> int:
    """The most that is ever alive on one stream."""
    sizes = {
        index: allocation.nbytes for index, allocation in enumerate(tape.allocations) if allocation.stream == stream
    }
    level = peak = 0
    for event in tape.events if sizes else ():
        level += sizes.get(event, 0) - sizes.get(~event, 0)
        peak = max(peak, level)
    return peak
