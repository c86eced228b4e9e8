"""Turns the tape of a model with few layers into that of the whole model.

The traced model holds two adjacent runs of layers that stand for all the missing ones. Every pass over the layers
(loading, forward, backward, each loop of the optimizer) shows as two equal windows of events, side by side. Copies of
the window go between them. A tape that does not repeat exactly is refused, and the whole model is traced instead.
"""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from fitcheck.replay.tape import Fold, Mark, Tape


class NotPeriodic(Exception):
    """The two runs of layers did not allocate alike."""


class _Pass(NamedTuple):
    start: int
    length: int
    ascending: bool

    def windows(self, events: list[int]) -> tuple[list[int], list[int]]:
        """The events of the lower run of layers, and of the upper."""
        middle = self.start + self.length
        first, second = events[self.start : middle], events[middle : middle + self.length]
        if len(first) != len(second):
            raise NotPeriodic("a pass ends early")
        return (first, second) if self.ascending else (second, first)


def unfold(tape: Tape) -> Tape:
    fold = tape.fold
    if fold is None:
        return tape
    passes, twins = _allocating_passes(tape, fold)
    passes = sorted([*passes, *_freeing_passes(tape, passes, twins)])
    allocations = list(tape.allocations)
    # For each allocation of the lower run: its index there, in every copy, and in the upper run.
    chains: dict[int, list[int]] = {}
    for lower, upper in twins.items():
        chains[lower] = [lower, *range(len(allocations), len(allocations) + fold.copies), upper]
        allocations += [allocations[lower]] * fold.copies
    lower_of = {upper: lower for lower, upper in twins.items()}

    events: list[int] = []
    done = 0
    for one in passes:
        if one.start < done or any(one.start < mark.position < one.start + 2 * one.length for mark in tape.marks):
            raise NotPeriodic("passes overlap")
        columns = [_column(a, b, chains, lower_of) for a, b in zip(*one.windows(tape.events), strict=True)]
        rows = list(zip(*columns, strict=True))
        events += tape.events[done : one.start]
        for row in rows if one.ascending else reversed(rows):
            events += row
        done = one.start + 2 * one.length
    events += tape.events[done:]

    starts = [one.start for one in passes]
    added = [0, *accumulate(one.length * fold.copies for one in passes)]
    marks = [Mark(at + added[bisect_right(starts, at - 1)], label) for at, label in tape.marks]
    ops = [op._replace(calls=op.calls * (1 + fold.copies)) if fold.side(op.module) == 0 else op for op in tape.ops]
    return replace(tape, allocations=allocations, events=events, marks=marks, ops=ops, fold=None)


def _column(lower: int, upper: int, chains: dict[int, list[int]], lower_of: dict[int, int]) -> list[int]:
    """One event of the window, for the lower run, each copy and the upper run."""
    if lower >= 0:
        return chains[lower]
    if ~lower in chains and chains[~lower][-1] == ~upper:
        return [~index for index in chains[~lower]]
    if ~upper in chains and ~lower not in lower_of:  # Each run frees what the one below it made.
        return [lower, *(~index for index in chains[~upper][:-1])]
    if ~lower in lower_of and ~upper not in chains:  # Each run frees what the one above it made.
        return [*(~index for index in chains[lower_of[~lower]][1:]), upper]
    raise NotPeriodic("a free reaches past the next layer")


def _allocating_passes(tape: Tape, fold: Fold) -> tuple[list[_Pass], dict[int, int]]:
    side_of = {module: fold.side(module) for module in {allocation.module for allocation in tape.allocations}}
    sides = [side_of[tape.allocations[event].module] if event >= 0 else None for event in tape.events]
    passes, twins, position = [], {}, 0
    while position < len(sides):
        side = sides[position]
        if side is None:
            position += 1
            continue
        try:
            one = _Pass(position, sides.index(1 - side, position) - position, side == 0)
        except ValueError:
            raise NotPeriodic("one run of layers allocates alone") from None
        for lower, upper in zip(*one.windows(tape.events), strict=True):
            if (lower < 0) != (upper < 0):
                raise NotPeriodic("the windows differ in order")
            if lower >= 0:
                a, b = tape.allocations[lower], tape.allocations[upper]
                if (a.nbytes, a.stream, a.kind) != (b.nbytes, b.stream, b.kind):
                    raise NotPeriodic("the windows differ in size")
                twins[lower] = upper
        passes.append(one)
        position += 2 * one.length
    return passes, twins


def _freeing_passes(tape: Tape, passes: list[_Pass], twins: dict[int, int]) -> list[_Pass]:
    """Passes that only free, such as zero_grad."""
    freed_at = {~event: position for position, event in enumerate(tape.events) if event < 0}
    covered = bytearray(len(tape.events))
    for one in passes:
        covered[one.start : one.start + 2 * one.length] = b"\1" * (2 * one.length)
    if any((lower in freed_at) != (upper in freed_at) for lower, upper in twins.items()):
        raise NotPeriodic("one run of layers keeps what the other frees")
    pairs = [(freed_at[lower], freed_at[upper]) for lower, upper in twins.items() if lower in freed_at]
    found = []
    for lower, upper in sorted(pairs, key=min):
        if not (covered[lower] or covered[upper]):
            one = _Pass(min(lower, upper), abs(upper - lower), lower < upper)
            if any(event >= 0 for window in one.windows(tape.events) for event in window):
                raise NotPeriodic("frees are spread among other work")
            covered[one.start : one.start + 2 * one.length] = b"\1" * (2 * one.length)
            found.append(one)
    return found
