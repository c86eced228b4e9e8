"""The largest number that fits in place of {} in a command, in few runs."""

import math
from collections.abc import Callable

from fitcheck.spec.command import PLACEHOLDER, CommandEstimate, Largest, Trial
from fitcheck.spec.errors import CommandFailed, FitcheckError
from fitcheck.spec.estimate import Verdict

# These only steer the search.
_FULL = 0.97
_MOST_ALONG_A_LINE = 5


def search(command: list[str], numbers: range, ask: Callable[[list[str], int], CommandEstimate]) -> CommandEstimate:
    """The answer at a number that fits while the next was run and does not, or at the lowest if that does not."""
    if not any(PLACEHOLDER in word for word in command):
        raise FitcheckError("--largest needs {} in the command, where the number goes, as in `--batch-size {}`.")
    answers: dict[int, CommandEstimate] = {}
    fits, fails, number = numbers[0] - 1, numbers[-1] + 1, max(numbers[0], math.isqrt(numbers[0] * numbers[-1]))
    while fails - fits > 1:
        try:
            answers[number] = ask([word.replace(PLACEHOLDER, str(number)) for word in command], number)
        except CommandFailed as error:
            error.args = (f"with {number} in place of {{}}, {error}",)
            raise
        if answers[number].verdict is Verdict.FITS:
            fits = number
        else:
            fails = number
        number = min(max(_guess(answers, fits, fails), fits + 1), fails - 1)
    best = answers.get(fits) or answers[fails]
    trials = [
        Trial(number=at, verdict=answer.verdict, process_mib=answer.predicted.process_mib)
        for at, answer in answers.items()
    ]
    best.largest = Largest(number=fits if fits in answers else None, trials=trials)
    return best


def _guess(answers: dict[int, CommandEstimate], fits: int, fails: int) -> int:
    """Where the top of the band reaches the card, along the line through the last two runs.

    A full card drops its cache, so past that point a few more may fit. Those are tried in strides that double.
    """
    number, last = list(answers.items())[-1]
    middle, capacity = (fits + fails) // 2, last.gpu.capacity_mib
    full = [
        answer.verdict is Verdict.FITS and answer.predicted.process_high_mib > _FULL * capacity
        for answer in answers.values()
    ]
    if full[-1]:
        return min(fits + (max(1, fits // 100) << (sum(full) - 1)), middle)
    if any(full) or len(answers) > _MOST_ALONG_A_LINE:
        return middle
    points = [(0, last.predicted.after_load_allocated_mib + last.predicted.context_mib)]
    points += [(at, answer.predicted.process_high_mib) for at, answer in answers.items()]
    (x0, y0), (x1, y1) = points[-2:]
    if (y1 - y0) * (x1 - x0) <= 0:  # The number has made no difference so far.
        return fails - 1 if last.verdict is Verdict.FITS else fits + 1
    return number + math.floor((capacity - y1) * (x1 - x0) / (y1 - y0))
