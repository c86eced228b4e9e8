"""Which of the usual batches and lengths fit, from a few traces.

Whatever is smaller than a fit fits, and whatever is larger than a miss misses. Among sizes with the same number of
tokens, memory is largest at an end: attention's share grows with the length, and what each row needs with the batch.
So all of them fit if both ends do. If both ends are tight, or both miss, those between are taken to be so too.
"""

from collections import defaultdict
from functools import partial
from itertools import product

from fitcheck.analysis.search.trials import Changes, Task, Trials
from fitcheck.spec.estimate import Verdict
from fitcheck.spec.plan import Cell

Size = tuple[int, int]
"""A batch and a length."""

_TITLE = "other sizes"
_BATCHES = (1, 2, 4, 8, 16, 32)
_LENGTHS = (512, 1024, 2048, 4096, 8192)


def cells(trials: Trials, changes: Changes, tokens_that_fit: int) -> list[Cell]:
    """The search starts from `tokens_that_fit`, the batch times the length of a job with these changes."""
    smaller, larger = _outwards(trials, tokens_that_fit)
    known: list[Cell] = []
    for alike in (*smaller, *larger):
        known += _settle(trials, changes, alike, known)
    return sorted(known, key=lambda cell: (cell.seq_len, cell.batch_size))


def first_trials(trials: Trials, changes: Changes, tokens_that_fit: int) -> list[Task]:
    """What `cells` will surely ask, so that it can be worked out side by side beforehand."""
    smaller, larger = _outwards(trials, tokens_that_fit)
    sizes = [size for alike in smaller[:1] + larger[:1] for size in _ends(alike)]
    return [(_TITLE, partial(_cell, trials, changes, *size, known=[])) for size in sizes]


def _outwards(trials: Trials, tokens: int) -> tuple[list[list[Size]], list[list[Size]]]:
    """The sizes, grouped by their number of tokens: from `tokens` downwards, and upwards."""
    longest = max(trials.request.model.context_length or _LENGTHS[-1], _LENGTHS[0])
    groups: dict[int, list[Size]] = defaultdict(list)
    for length, batch in product(_LENGTHS, _BATCHES):
        if length <= longest:
            groups[batch * length].append((batch, length))
    smaller = [groups[count] for count in sorted(groups, reverse=True) if count <= tokens]
    return smaller, [groups[count] for count in sorted(groups) if count > tokens]


def _ends(alike: list[Size]) -> list[Size]:
    return alike if len(alike) == 1 else [alike[0], alike[-1]]


def _settle(trials: Trials, changes: Changes, alike: list[Size], known: list[Cell]) -> list[Cell]:
    """`alike` are sizes with the same number of tokens, by ascending length."""
    ends = [_cell(trials, changes, *size, known) for size in _ends(alike)]
    verdicts = {cell.verdict if cell else None for cell in ends}
    if len(verdicts) == 1 and ends[0]:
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
    answer = trials.attempt(changes | {"batch_size": batch, "seq_len": length}, _TITLE)
    if answer is None:
        return None
    return Cell(batch_size=batch, seq_len=length, verdict=answer.verdict, process_mib=answer.predicted.process_mib)
