"""Which of the usual batches and lengths fit."""

from fitcheck.analysis.search.trials import Changes, Trials
from fitcheck.spec.estimate import Verdict
from fitcheck.spec.plan import Cell

_BATCHES = (1, 2, 4, 8, 16, 32)
_LENGTHS = (512, 1024, 2048, 4096, 8192)


def cells(trials: Trials, changes: Changes) -> list[Cell]:
    """Only the edge is traced: whatever is smaller than a fit fits, and whatever is larger than a miss misses."""
    longest = max(trials.request.model.context_length or _LENGTHS[-1], _LENGTHS[0])
    found: list[Cell] = []
    for length in reversed(_LENGTHS):
        if length <= longest:
            fitting_batch = max((cell.batch_size for cell in found if cell.verdict is Verdict.FITS), default=0)
            found += _row(trials, changes, length, fitting_batch)
    return sorted(found, key=lambda cell: (cell.seq_len, cell.batch_size))


def _row(trials: Trials, changes: Changes, length: int, fitting_batch: int) -> list[Cell]:
    """`fitting_batch` is the largest that fits at a greater length."""
    row: list[Cell] = []
    for batch in _BATCHES:
        size = {"batch_size": batch, "seq_len": length}
        if batch <= fitting_batch:
            row.append(Cell(**size, verdict=Verdict.FITS))
        elif row and row[-1].verdict is not Verdict.FITS:
            row.append(Cell(**size, verdict=Verdict.OOM))
        elif answer := trials.attempt(changes | size, "other sizes"):
            row.append(Cell(**size, verdict=answer.verdict, process_mib=answer.predicted.process_mib))
        else:
            break
    return row
