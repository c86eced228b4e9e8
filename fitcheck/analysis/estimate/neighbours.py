"""Traces a few other sizes of a job while torch is loaded, so that the next batch or length needs no import."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest

from fitcheck.analysis.estimate.tapes import Family, Size
from fitcheck.replay.interpolate import may_interpolate
from fitcheck.replay.tape import Tape
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import MAX_TOKENS

_USUAL_BATCHES = (1, 2, 4, 8, 16, 32)
_USUAL_LENGTHS = (256, 512, 1024, 2048, 4096, 8192, 16384)
_MOST_ALLOCATIONS = 40_000
"""A trace takes time in proportion to its allocations, and this many take about half as long as the imports."""
_ALLOCATIONS_FOR_A_LAYER = 50
"""Every layer is built, also one that is not traced, and that takes about as long as this many allocations."""


class Neighbours:
    def __init__(self) -> None:
        self._asked: list[tuple[Family, Tape]] = []

    def note(self, family: Family, tape: Tape) -> None:
        """Keeps the question's own tapes, which come first, and not those of the advice."""
        if not self._asked or _question(family) == _question(self._asked[0][0]):
            self._asked.append((family, tape))

    def trace(self) -> None:
        for family, tape in self._asked:
            _trace_around(family, tape, _MOST_ALLOCATIONS // len(self._asked))


def _question(family: Family) -> dict[str, object]:
    """One question may take several tapes: with padding and without, or under two routings."""
    return family.job.model_dump(exclude={"padded", "mixed_padding"})


def _trace_around(family: Family, tape: Tape, most_allocations: int) -> None:
    spent = cost = len(tape.allocations) + _ALLOCATIONS_FOR_A_LAYER * tape.facts.layers
    for size in _sizes_around(family, ends_first=may_interpolate(tape)):
        if spent + cost > most_allocations:
            return
        if size.batch_size * size.seq_len <= MAX_TOKENS and family.covered(size) is None:
            spent += cost
            with suppress(FitcheckError):  # Whoever asks for this size hears why it cannot be traced.
                family.store(size, family.trace(size))


def _sizes_around(family: Family, ends_first: bool) -> Iterator[Size]:
    """The usual batches at this length, and the usual lengths at this batch, the nearest first."""
    batch, length = family.size
    lengths = [usual for usual in _USUAL_LENGTHS if usual <= (family.model.context_length or usual)]
    if ends_first:  # A batch of 1 allocates unlike the others, so the stretch of batches starts at 2.
        yield from (Size(batch, end) for end in lengths[:1] + lengths[-1:])
        yield from (Size(end, length) for end in (2, _USUAL_BATCHES[-1]))
    other_lengths = [Size(batch, usual) for usual in sorted(lengths, key=lambda usual: _distance(usual, length))]
    other_batches = [Size(usual, length) for usual in sorted(_USUAL_BATCHES, key=lambda usual: _distance(usual, batch))]
    for pair in zip_longest(other_lengths, other_batches):
        yield from filter(None, pair)


def _distance(size: int, other: int) -> float:
    return abs(math.log(size / other))
