"""The largest batch or length that fits, in few traces."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Estimate, Verdict
from fitcheck.spec.job import MAX_BATCH, MAX_TOKENS, Job

Ask = Callable[[Job], Estimate]
_USABLE = 0.9
"""A first guess at the share of a card that tensors can fill. It only steers the search."""


def lengths(limit: int) -> list[int]:
    """Multiples of 128, at most eight for each doubling, and the limit itself."""
    found, length = [], 128
    while length < limit:
        found.append(length)
        length += max(128, 1 << length.bit_length() - 4)
    return [*found, limit]


def largest_batch(ask: Ask, job: Job) -> Estimate | None:
    return largest(ask, job, "batch_size", range(1, min(MAX_BATCH, MAX_TOKENS // job.seq_len) + 1))


def longest_sequence(ask: Ask, job: Job, context: int | None) -> Estimate | None:
    limit = min(max(context or 1 << 17, job.seq_len), MAX_TOKENS // job.batch_size)
    return largest(ask, job, "seq_len", sorted({*lengths(limit), job.seq_len}))


def largest(ask: Ask, job: Job, option: str, sizes: Sequence[int]) -> Estimate | None:
    """The estimate at a size that fits while the next one does not, or None if the smallest does not."""
    low, high, best = -1, len(sizes), None
    index = max(0, bisect_right(sizes, getattr(job, option)) - 1)
    seen: list[tuple[int, float]] = []
    while high - low > 1:
        try:
            answer = ask(job.but(**{option: sizes[index]}))
        except FitcheckError:  # Too short for its images, say.
            if not seen:
                raise
            return best
        if answer.verdict is Verdict.FITS:
            low, best = index, answer
        else:
            high = index
        figures = answer.predicted
        seen = (seen or [(0, figures.after_load_allocated_mib)]) + [(sizes[index], figures.peak_allocated_mib)]
        index = _next_guess(sizes, seen, _USABLE * (answer.gpu.capacity_mib - figures.context_mib), low, high)
    return best


def _next_guess(sizes: Sequence[int], seen: list[tuple[int, float]], goal: float, low: int, high: int) -> int:
    """Along the line through the last two points; once near, in steps that double; then by halves."""
    (x0, y0), (x1, y1) = seen[-2:]
    if len(seen) <= 3 and (y1 - y0) * (x1 - x0) > 0:
        index = bisect_right(sizes, min(x1 + (goal - y1) * (x1 - x0) / (y1 - y0), 64 * x1)) - 1
    else:
        stride, middle = max(1, sizes.index(x1) // 32) << max(0, len(seen) - 4), (low + high) // 2
        index = min(low + stride, middle) if low >= 0 and sizes[low] == x1 else max(high - stride, middle)
    return min(max(index, low + 1), high - 1)
