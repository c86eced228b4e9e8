"""The largest number that fits in place of {} in a command, in few runs."""

import math
from collections.abc import Callable
from itertools import takewhile

from fitcheck.spec.command import PLACEHOLDER, CommandEstimate, Largest, Trial
from fitcheck.spec.errors import CommandFailed, FitcheckError
from fitcheck.spec.estimate import Verdict

# These only steer the search: the share of a card that tensors can fill, and how far from it is near.
_USABLE, _NEAR = 0.96, 0.1
_MOST_ALONG_A_LINE = 5


def search(command: list[str], numbers: range, ask: Callable[[list[str], int], CommandEstimate]) -> CommandEstimate:
    """The answer at a number that fits while the next was run and does not, or at the lowest if that does not."""
    if not any(PLACEHOLDER in word for word in command):
        raise FitcheckError("--largest needs {} in the command, where the number goes, as in `--batch-size {}`.")
    answers: dict[int, CommandEstimate] = {}
    fits, fails, number = numbers[0] - 1, numbers[-1] + 1, numbers[0]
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
    trials = [Trial(number=at, verdict=it.verdict, process_mib=it.predicted.process_mib) for at, it in answers.items()]
    best.largest = Largest(number=fits if fits in answers else None, trials=trials)
    return best


def _guess(answers: dict[int, CommandEstimate], fits: int, fails: int) -> int:
    """Along the line through the last two runs; once near, in strides that double; then by halves."""
    if len(answers) == 1:
        return max(2, 4 * fits)
    (x0, before), (x1, last) = list(answers.items())[-2:]
    slope = (last.predicted.peak_allocated_mib - before.predicted.peak_allocated_mib) / (x1 - x0)
    if slope <= 0 and fails not in answers:
        return fails - 1
    if fits in answers and Verdict.FITS not in (before.verdict, last.verdict) and len(answers) <= _MOST_ALONG_A_LINE:
        # Fragmentation keeps the tensors from filling the card, so what counts is the top of the band.
        low, high = (answers[number].predicted.process_high_mib for number in (fits, fails))
        return fits + math.floor((fails - fits) * (last.gpu.capacity_mib - low) / max(1, high - low))
    goal = _USABLE * (last.gpu.capacity_mib - last.predicted.context_mib)
    is_near = [abs(goal - answer.predicted.peak_allocated_mib) < _NEAR * goal for answer in answers.values()]
    if not is_near[-1] and slope > 0 and len(answers) <= _MOST_ALONG_A_LINE:
        return x1 + math.floor((goal - last.predicted.peak_allocated_mib) / slope)
    middle = (fits + fails) // 2
    if not is_near[-1]:
        return middle
    # Near runs in a row that had the last one's verdict.
    alike = [near and answer.verdict is last.verdict for near, answer in zip(is_near, answers.values(), strict=True)]
    stride = max(1, x1 // 100) << (len(list(takewhile(bool, reversed(alike)))) - 1)
    return min(fits + stride, middle) if last.verdict is Verdict.FITS else max(fails - stride, middle)
