"""The largest batch or length that fits, in few traces."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Estimate, Verdict
from fitcheck.spec.job import MAX_BATCH, MAX_TOKENS, Job

Sizes = Sequence[int]
"""The candidates, in ascending order."""

_SHORTEST = 128
_LENGTHS_FOR_EACH_DOUBLING = 8
_CONTEXT_IF_UNKNOWN = 1 << 17
"""Where a config states no context length, the search stops at 128k, the usual one of today's models."""

# These only steer the search: whatever they are, it ends at a size that fits while the next one does not.
_USABLE_SHARE = 0.9
"""How much of a card tensors can usually fill."""
_LONGEST_LEAP = 64
"""A line through small sizes says little about sizes more than this many times larger."""
_GUESSES_ALONG_THE_LINE = 2
_FIRST_STRIDE_SHARE = 1 / 48


class _Peak(NamedTuple):
    size: int
    allocated_mib: float


def lengths_up_to(limit: int) -> list[int]:
    """Multiples of 128, at most eight for each doubling, and the limit itself."""
    found, length = [], _SHORTEST
    while length < limit:
        found.append(length)
        power_of_two = 1 << (length.bit_length() - 1)
        length += max(_SHORTEST, power_of_two // _LENGTHS_FOR_EACH_DOUBLING)
    return [*found, limit]


def batches(job: Job) -> Sizes:
    return range(1, min(MAX_BATCH, MAX_TOKENS // job.seq_len) + 1)


def lengths(job: Job, context_length: int | None) -> Sizes:
    limit = min(max(context_length or _CONTEXT_IF_UNKNOWN, job.seq_len), MAX_TOKENS // job.batch_size)
    return sorted({*lengths_up_to(limit), job.seq_len})


def largest_batch(ask: Callable[[Job], Estimate], job: Job) -> Estimate | None:
    return largest(lambda size: ask(job.but(batch_size=size)), job.batch_size, batches(job))


def largest(ask: Callable[[int], Estimate], start: int, sizes: Sizes, starts_near: bool = False) -> Estimate | None:
    """The estimate at a size that fits while the next one does not, or None if the smallest does not.

    `starts_near` says that the edge is probably at `start` or beside it.
    """
    fits, misses = -1, len(sizes)  # The indices between which the edge lies.
    index = max(0, bisect_right(sizes, start) - 1)
    best, strides = None, 0
    peaks: list[_Peak] = []
    while misses - fits > 1:
        try:
            answer = ask(sizes[index])
        except FitcheckError:  # Too short for its images, say.
            if not peaks:
                raise
            break
        if answer.verdict is Verdict.FITS:
            fits, best = index, answer
        else:
            misses = index
        peaks.append(_Peak(sizes[index], answer.predicted.peak_allocated_mib))
        guess = None if starts_near else _along_the_line(sizes, peaks, answer)
        if guess is None:
            guess = _by_strides(index, fits, misses, strides)
            strides += 1
        index = min(max(guess, fits + 1), misses - 1)
    return best


def _along_the_line(sizes: Sizes, peaks: list[_Peak], latest: Estimate) -> int | None:
    """Where the line through the last two peaks fills the card. The first line starts at the loaded model."""
    if len(peaks) > _GUESSES_ALONG_THE_LINE:
        return None
    before, last = [_Peak(0, latest.predicted.after_load_allocated_mib), *peaks][-2:]
    mib_for_each = (last.allocated_mib - before.allocated_mib) / (last.size - before.size)
    if mib_for_each <= 0:
        return None
    usable_mib = _USABLE_SHARE * (latest.gpu.capacity_mib - latest.predicted.context_mib)
    size = last.size + (usable_mib - last.allocated_mib) / mib_for_each
    return bisect_left(sizes, min(size, _LONGEST_LEAP * last.size)) - 1


def _by_strides(index: int, fits: int, misses: int, taken: int) -> int:
    """Away from the last answer in strides that double, and by halves once the edge is enclosed."""
    doublings = max(0, taken - 1)  # The edge is most often within two strides.
    stride = max(1, int(index * _FIRST_STRIDE_SHARE)) << doublings
    middle = (fits + misses) // 2
    if index == fits:
        return min(fits + stride, middle)
    return max(misses - stride, middle)
