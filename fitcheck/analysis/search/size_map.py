"""Which of the usual batches and lengths fit, from a few traces.

Whatever is smaller than a fit fits, and whatever is larger than a miss misses. Among sizes with the same number of
tokens, memory is largest at an end: attention's share grows with the length, and what each row needs with the batch.
So all of them fit if both ends do. If both ends miss, those between are taken to miss as well.
"""

from fitcheck.analysis.search.trials import Changes, Trials
from fitcheck.spec.estimate import Verdict
from fitcheck.spec.plan import Cell

_BATCHES = (1, 2, 4, 8, 16, 32)
_LENGTHS = (512, 1024, 2048, 4096, 8192)


def cells(trials: Trials, changes: Changes, tokens_that_fit: int) -> list[Cell]:
    """The search starts from `tokens_that_fit`, the batch times the length of a job with these changes."""
    longest = max(trials.request.model.context_length or _LENGTHS[-1], _LENGTHS[0])
    sizes = [(batch, length) for length in _LENGTHS if length <= longest for batch in _BATCHES]
    counts = sorted({batch * length for batch, length in sizes})
    order = [count for count in reversed(counts) if count <= tokens_that_fit]
    order += [count for count in counts if count > tokens_that_fit]
    known: list[Cell] = []
    for count in order:
        alike = [(batch, length) for batch, length in sizes if batch * length == count]
        known += _settle(trials, changes, alike, known)
    return sorted(known, key=lambda cell: (cell.seq_len, cell.batch_size))


def _settle(trials: Trials, changes: Changes, alike: list[tuple[int, int]], known: list[Cell]) -> list[Cell]:
    """`alike` are sizes with the same number of tokens, by ascending length."""
    ends = [_cell(trials, changes, *size, known) for size in dict.fromkeys([alike[0], alike[-1]])]
    verdicts = {cell.verdict if cell else None for cell in ends}
    if verdicts in ({Verdict.FITS}, {Verdict.OOM}) and ends[0]:
        middle: list[Cell | None] = [
            Cell(batch_size=batch, seq_len=length, verdict=ends[0].verdict) for batch, length in alike[1:-1]
        ]
    else:
        middle = [_cell(trials, changes, *size, known) for size in alike[1:-1]]
    return [cell for cell in (*ends, *middle) if cell]


def _cell(trials: Trials, changes: Changes, batch: int, length: int, known: list[Cell]) -> Cell | None:
    """None where the model refuses the size."""
    for other in known:
        if other.verdict is Verdict.FITS and other.batch_size >= batch and other.seq_len >= length:
            return Cell(batch_size=batch, seq_len=length, verdict=Verdict.FITS)
        if other.verdict is not Verdict.FITS and other.batch_size <= batch and other.seq_len <= length:
            return Cell(batch_size=batch, seq_len=length, verdict=Verdict.OOM)
    answer = trials.attempt(changes | {"batch_size": batch, "seq_len": length}, "other sizes")
    if answer is None:
        return None
    return Cell(batch_size=batch, seq_len=length, verdict=answer.verdict, process_mib=answer.predicted.process_mib)
