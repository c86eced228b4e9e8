"""The tape of a batch size or length that lies between two traced ones.

Model code branches on sizes by thresholds, so two tapes with the same events have those events at every size between
them. Along one axis each dimension of each tensor is then a straight line, and two points fix it.
"""

import math
from dataclasses import replace

from fitcheck.replay.tape import Allocation, Tape

LENGTH_GRID = 128
"""Attention kernels pad to divisors of this, so their buffers are straight lines only on its multiples."""
_SAME = ("events", "marks", "fold", "facts", "warnings", "assumptions")


class NotCovered(Exception):
    """The two tapes do not prove what lies between them."""


def between(low: Tape, high: Tape, sizes: tuple[int, int, int]) -> Tape:
    """`sizes` are those of the lower tape, of the wanted one and of the higher."""
    same = all(getattr(low, name) == getattr(high, name) for name in _SAME)
    if not same or not may_interpolate(low):
        raise NotCovered
    if [(*op[:4], op.calls) for op in low.ops] != [(*op[:4], op.calls) for op in high.ops]:
        raise NotCovered
    known: dict[tuple[Allocation, Allocation], Allocation] = {}
    allocations = [
        known.get(pair) or known.setdefault(pair, _allocation(*pair, sizes))
        for pair in zip(low.allocations, high.allocations, strict=True)
    ]
    ops = [
        a._replace(flops=_work(a.flops, b.flops, sizes), nbytes=_work(a.nbytes, b.nbytes, sizes))
        for a, b in zip(low.ops, high.ops, strict=True)
    ]
    return replace(low, allocations=allocations, ops=ops)


def _allocation(low: Allocation, high: Allocation, sizes: tuple[int, int, int]) -> Allocation:
    if low == high:
        return low
    counts = math.prod(low.shape), math.prod(high.shape)
    if low[2:] != high[2:] or len(low.shape) != len(high.shape) or 0 in counts:
        raise NotCovered
    itemsize, rest = divmod(low.nbytes, counts[0])
    if rest or high.nbytes != itemsize * counts[1]:
        raise NotCovered
    shape = tuple(_dimension(a, b, sizes) for a, b in zip(low.shape, high.shape, strict=True))
    return low._replace(nbytes=itemsize * math.prod(shape), shape=shape)


def _dimension(low: int, high: int, sizes: tuple[int, int, int]) -> int:
    """Two points fit any line, so only the lines that tensors have are accepted: a size, give or take one, scaled."""
    first, wanted, last = sizes
    if low == high:
        return low
    for power, offset in ((1, 0), (2, 0), (1, 1), (1, -1)):  # A kernel's temporary is flat, and may hold a square.
        a, x, b = ((size + offset) ** power for size in (first, wanted, last))
        if a and low * b == high * a and low * x % a == 0:
            return low * x // a
    raise NotCovered


def _work(low: int, high: int, sizes: tuple[int, int, int]) -> int:
    """Work only sets the step time, so a power law through the two points is close enough."""
    first, wanted, last = sizes
    return round(low * (high / low) ** (math.log(wanted / first) / math.log(last / first))) if low and high else low


def may_interpolate(tape: Tape) -> bool:
    """Not where the number of chunks, or the share of each expert, follows from the size."""
    return not (tape.facts.chunks or tape.facts.reads_routing)
