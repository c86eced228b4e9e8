"""What else would fit, or what to change so that this does. Every figure is a trace's."""

from collections.abc import Callable

from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.analysis.request import Request
from fitcheck.analysis.search import sizes
from fitcheck.analysis.search.levers import code_lines
from fitcheck.analysis.search.trials import Changes, Trials
from fitcheck.spec.estimate import Advice, Change, Estimate, Verdict
from fitcheck.spec.techniques.entry import Lever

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
        advice = Advice()
        if batch := self.trials.largest({}, "a larger batch", "batch_size", sizes.batches(self.job)):
            advice.max_batch_size = batch.job.batch_size
            self.trials.best_so_far = f"batch {advice.max_batch_size:,}"
        lengths = sizes.lengths(self.job, self.request.model.context_length)
        if length := self.trials.largest({}, "longer sequences", "seq_len", lengths):
            advice.max_seq_len = length.job.seq_len
        return advice

    def _remedies(self, answer: Estimate) -> Advice:
        helpful: list[Change] = []
        for lever in [*self._smaller_batch(), *self.trials.levers({}, answer), *self._shorter(answer)]:
            after = self.trials.attempt(lever.options, lever.title)
            if after is None:
                continue
            change = self._change(lever, answer, after)
            if change.saving_mib >= _LEAST_SAVING_MIB or change.verdict is Verdict.FITS:
                helpful.append(change)
                best = min(helpful, key=lambda other: (other.verdict.severity, other.process_mib))
                self.trials.best_so_far = f"{best.title}, {best.process_mib:,.0f} MiB"
        helpful.sort(key=lambda change: (not change.keeps_result, change.verdict is not Verdict.FITS))
        one_is_enough = any(change.verdict is Verdict.FITS and change.keeps_result for change in helpful)
        return Advice(changes=helpful, combined=None if one_is_enough else self._combined(answer))

    def _accumulating(self, batch_size: int, title: str) -> Lever:
        grad_accum = self.job.grad_accum * self.job.batch_size // batch_size
        return Lever(title, {"batch_size": batch_size, "grad_accum": grad_accum}, "a less busy GPU", True)

    def _smaller_batch(self) -> list[Lever]:
        """The largest divisor of the batch that fits, else 1, so that the effective batch stays the same."""
        title, batch_size = "a smaller batch with accumulation", self.job.batch_size
        divisors = [size for size in range(1, batch_size) if batch_size % size == 0]
        if not divisors or not self.trials.attempt(self._accumulating(1, title).options, title):
            return []
        found = sizes.largest(lambda size: self.trials.ask(self._accumulating(size, title).options, title), 1, divisors)
        return [self._accumulating(found.job.batch_size if found else 1, title)]

    def _shorter(self, answer: Estimate) -> list[Lever]:
        title = "shorter sequences"
        if answer.predicted.after_load_allocated_mib > answer.gpu.capacity_mib:
            return []
        found = self.trials.largest({}, title, "seq_len", sizes.lengths_up_to(self.job.seq_len))
        if found is None:
            return []
        return [Lever(title, {"seq_len": found.job.seq_len}, "longer samples are cut", False)]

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


def _options(chosen: list[Lever]) -> Changes:
    return {name: value for lever in chosen for name, value in lever.options.items()}


def _title(chosen: list[Lever]) -> str:
    return " + ".join(lever.title for lever in chosen)
