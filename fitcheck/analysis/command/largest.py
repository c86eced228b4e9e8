"""The largest number that fits in place of {} in a command, in few runs."""

from collections.abc import Callable

from fitcheck.spec.command import PLACEHOLDER, CommandEstimate, Largest, Trial
from fitcheck.spec.errors import CommandFailed, FitcheckError
from fitcheck.spec.estimate import Verdict

_GUESSES = 5
"""After this many runs along a line, the search goes by halves."""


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
    """Where the top of the band reaches the card, along the line through the last two runs."""
    if len(answers) == 1:
        return max(2, 4 * fits)
    (x0, first), (x1, second) = list(answers.items())[-2:]
    slope = (second.predicted.peak_allocated_mib - first.predicted.peak_allocated_mib) / (x1 - x0)
    if len(answers) >= _GUESSES or slope <= 0:
        return (fits + fails) // 2 if fails in answers else fails - 1
    if second.verdict is Verdict.FITS:
        return x1 + int((second.gpu.capacity_mib - second.predicted.process_high_mib) / slope)
    # A full card drops its cache, so what counts here is the tensors.
    excess = second.predicted.peak_allocated_mib + second.predicted.context_mib - second.gpu.capacity_mib
    return x1 - 1 - max(0, int(excess / slope))
