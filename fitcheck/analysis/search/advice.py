"""What else would fit, or what to change so that this does. Every figure is a trace's."""

from collections.abc import Callable
from functools import partial

from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.analysis.request import Request
from fitcheck.analysis.search import sizes
from fitcheck.analysis.search.levers import code_lines
from fitcheck.analysis.search.trials import Changes, Trials
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Advice, Change, Estimate, Verdict
from fitcheck.spec.techniques.entry import Lever

_SMALLER_BATCH, _SHORTER = "a smaller batch with accumulation", "shorter sequences"
_LEAST_SAVING_MIB = 1
"""Savings are printed in whole MiB."""


class Advisor:
    def __init__(self, estimator: Estimator, request: Request, engine: str, progress: Callable[[str], None]) -> None:
        self.request, self.job = request, request.job
        self.trials = Trials(estimator, request, engine, progress)

    def advise(self, answer: Estimate) -> Advice:
        """`answer` is the estimate of the job as it was given."""
        self.trials.remember(answer)
        return self._room() if answer.verdict is Verdict.FITS else self._remedies(answer)

    def _room(self) -> Advice:
        batches, lengths = sizes.batches(self.job), sizes.lengths(self.job, self.request.model.context_length)
        searches = [("a larger batch", "batch_size", batches), ("longer sequences", "seq_len", lengths)]
        tasks = [(title, partial(self.trials.largest, {}, title, option, among)) for title, option, among in searches]
        advice = Advice()
        for (_, option, _), found in zip(searches, self.trials.side_by_side(tasks), strict=True):
            if found:
                setattr(advice, f"max_{option}", getattr(found.job, option))
                self.trials.best_so_far = f"{found.job.batch_size:,} × {found.job.seq_len:,}"
        return advice

    def _remedies(self, answer: Estimate) -> Advice:
        tasks: list[tuple[str, Callable[[], Change | None]]] = [
            (_SMALLER_BATCH, partial(self._smaller_batch, answer)),
            (_SHORTER, partial(self._shorter, answer)),
            *((lever.title, partial(self._try, lever, answer)) for lever in self.trials.levers({}, answer)),
        ]
        helpful: list[Change] = []
        for change in filter(None, self.trials.side_by_side(tasks)):
            if change.saving_mib >= _LEAST_SAVING_MIB or change.verdict is Verdict.FITS:
                helpful.append(change)
                best = min(
                    helpful, key=lambda other: (other.verdict.severity, not other.keeps_result, other.process_mib)
                )
                self.trials.best_so_far = f"{best.title}, {best.process_mib:,.0f} MiB"
        helpful.sort(key=_gentlest_first)
        one_is_enough = any(change.verdict is Verdict.FITS and change.keeps_result for change in helpful)
        return Advice(changes=helpful, combined=None if one_is_enough else self._combined(answer))

    def _accumulating(self, batch_size: int, title: str) -> Lever:
        grad_accum = self.job.grad_accum * self.job.batch_size // batch_size
        return Lever(title, {"batch_size": batch_size, "grad_accum": grad_accum}, "a less busy GPU", True)

    def _try(self, lever: Lever, before: Estimate) -> Change | None:
        after = self.trials.attempt(lever.options, lever.title)
        return self._change(lever, before, after) if after else None

    def _smaller_batch(self, before: Estimate) -> Change | None:
        """The largest divisor of the batch that fits, else 1, so that the effective batch stays the same."""
        batch_size = self.job.batch_size
        divisors = [size for size in range(1, batch_size) if batch_size % size == 0]
        levers = {size: self._accumulating(size, _SMALLER_BATCH) for size in divisors}
        if not levers or not self.trials.attempt(levers[1].options, _SMALLER_BATCH):
            return None
        found = sizes.largest(lambda size: self.trials.ask(levers[size].options, _SMALLER_BATCH), 1, divisors)
        return self._try(levers[found.job.batch_size if found else 1], before)

    def _shorter(self, before: Estimate) -> Change | None:
        if before.predicted.after_load_allocated_mib > before.gpu.capacity_mib:
            return None
        try:
            found = self.trials.largest({}, _SHORTER, "seq_len", sizes.lengths_up_to(self.job.seq_len))
        except FitcheckError:  # The model takes no shorter input.
            return None
        if found is None:
            return None
        return self._try(Lever(_SHORTER, {"seq_len": found.job.seq_len}, "longer samples are cut", False), before)

    def _combined(self, answer: Estimate) -> Change | None:
        """Several changes that fit together, none of which can be left out."""
        chosen = self._add_until_it_fits(answer)
        for lever in reversed(chosen[:-1]):  # The last one made it fit, so it stays.
            others = [other for other in chosen if other is not lever]
            if self.trials.fitting(_options(others), _title(others)):
                chosen = others
        if len(chosen) < 2:
            return None
        costs = "; ".join(lever.cost for lever in chosen if lever.cost != "none")
        together = Lever(_title(chosen), _options(chosen), costs, all(lever.keeps_result for lever in chosen))
        return self._change(together, answer, self.trials.ask(together.options, together.title))

    def _add_until_it_fits(self, answer: Estimate) -> list[Lever]:
        """Takes the gentlest changes first. Empty if all of them together are not enough."""
        chosen: list[Lever] = []
        tried: set[str] = set()
        while answer.verdict is not Verdict.FITS:
            offered = self.trials.levers(_options(chosen), answer)
            if answer.job.batch_size > 1:
                offered.insert(0, self._accumulating(1, "batch 1 with accumulation"))
            lever = next((lever for lever in offered if lever.title not in tried), None)
            if lever is None:
                return []
            tried.add(lever.title)
            if after := self.trials.attempt(_options([*chosen, lever]), _title([*chosen, lever])):
                chosen.append(lever)
                answer = after
        return chosen

    def _change(self, lever: Lever, before: Estimate, after: Estimate) -> Change:
        options = self.trials.needed(lever.options)
        return Change(
            title=lever.title,
            options=options,
            cost=lever.cost,
            keeps_result=lever.keeps_result,
            verdict=after.verdict,
            process_mib=after.predicted.process_mib,
            saving_mib=before.predicted.process_mib - after.predicted.process_mib,
            step_seconds=after.predicted.step_seconds,
            recipe_lines=self.trials.recipe_lines(options),
            code_lines=code_lines(options),
        )


def _gentlest_first(change: Change) -> tuple[bool, bool, bool]:
    return not change.keeps_result, change.verdict is not Verdict.FITS, change.title == _SHORTER


def _options(chosen: list[Lever]) -> Changes:
    return {name: value for lever in chosen for name, value in lever.options.items()}


def _title(chosen: list[Lever]) -> str:
    return " + ".join(lever.title for lever in chosen)
