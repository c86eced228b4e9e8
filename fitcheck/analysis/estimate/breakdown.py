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
_general = lru_cache(maxsize=1 << 16)(without_indices)


def on_device(allocations: Iterable[Allocation]) -> list[Allocation]:
    return [it for it in allocations if it.stream >= 0 and it.nbytes]


def by_kind(allocations: Iterable[Allocation]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for it in allocations:
        totals[it.kind] += it.nbytes
    return totals


def is_logits(tape: Tape, it: Allocation) -> bool:
    in_layer = layer_index(tape.facts.stack, it.module) is not None
    return it.kind == "activation" and not in_layer and it.shape[-1:] == (tape.facts.vocab_size,)


def tensor_name(tape: Tape, it: Allocation) -> str:
    """A name that a user would give the tensor."""
    if is_logits(tape, it):
        return "logits"
    if tape.facts.whole_process:
        return " at ".join(filter(None, [it.op.strip("_"), it.module or it.line])) or it.kind
    if it.op.startswith(("ZeRO", "DDP", "BLAS")):
        return it.op
    module = re.sub(r"^model\.(language_model\.)?|\.(base_layer|default)\b", "", _general(it.module))
    square = it.kind == "activation" and len(it.shape) == 4 and it.shape[-1] == it.shape[-2] > 1
    if square and it.shape[1] == 1 and tape.facts.vocab_size:
        return "attention mask"
    if square and re.search("att(n|ention)|softmax", f"{it.module} {it.op}".lower()):  # Feature maps are square too.
        return "attention scores"
    if it.kind == "activation":
        return f"{module} {it.op.strip('_')}".strip()
    return f"{module} {'adapter' if it.kind == 'lora' else it.kind}".strip()


def largest_tensors(tape: Tape, live: list[Allocation], rows: int, most: int = 5) -> list[Share]:
    """Equal tensors are counted together. Logits that the loss has flattened are shown by batch and token."""
    counts: Counter[tuple[str, tuple[int, ...], str, int]] = Counter()
    for it, count in Counter(live).items():
        name, shape = tensor_name(tape, it), it.shape
        if name == "logits" and len(shape) == 2 and shape[0] % rows == 0:
            shape = (rows, shape[0] // rows, shape[1])
        counts[name, shape, it.dtype, it.nbytes] += count
    ranked = sorted(counts.items(), key=lambda item: -item[0][3] * item[1])[:most]
    return [
        Share(name=name, shape=list(shape), dtype=dtype, count=count, mib=nbytes * count / MIB)
        for (name, shape, dtype, nbytes), count in ranked
    ]


def shares(live: list[Allocation], name_of: Callable[[Allocation], str], most: int = 14) -> list[Share]:
    """The largest groups, and one more for the rest, so that they add up."""
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for it in live:
        name = name_of(it)
        sizes[name] += it.nbytes
        counts[name] += 1
    ranked = [Share(name=name, mib=nbytes / MIB, count=counts[name]) for name, nbytes in sizes.most_common()]
    shown, rest = ranked[:most], ranked[most:]
    if rest:
        shown.append(
            Share(name="the rest", mib=sum(share.mib for share in rest), count=sum(share.count for share in rest))
        )
    return shown


def module_name(it: Allocation) -> str:
    return re.sub(r"\.(base_layer|lora_\w+|default)\b.*", "", _general(it.module)) or "(loss and step)"


def kind_name(it: Allocation) -> str:
    return f"{COMPONENTS.get(it.kind, it.kind)}, {it.dtype}" + (
        f", from {it.op.strip('_')}" if it.kind == "activation" else ""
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

    def apply(it: Allocation, sign: int) -> None:
        if it.stream >= 0:
            kinds[it.kind] += sign * it.nbytes
            if it.kind == "activation" and it.nbytes >= MIB:
                named[names.get(it) or names.setdefault(it, tensor_name(tape, it))] += sign * it.nbytes

    def play(events: list[int]) -> None:
        for event in events:
            apply(tape.allocations[max(event, ~event)], 1 if event >= 0 else -1)

    done = spans[0].start
    for it in tape.live_at(done):
        apply(it, 1)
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
        it = tape.allocations[max(event, ~event)]
        if it.stream >= 0:
            level += it.nbytes if event >= 0 else -it.nbytes
            if level > best:
                best, where = level, position
    return where


def stream_peak(tape: Tape, stream: int) -> int:
    """The most that is ever alive on one stream."""
    sizes = {index: it.nbytes for index, it in enumerate(tape.allocations) if it.stream == stream}
    level = peak = 0
    for event in tape.events if sizes else ():
        level += sizes.get(event, 0) - sizes.get(~event, 0)
        peak = max(peak, level)
    return peak
