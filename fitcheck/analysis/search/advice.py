"""What else would fit, or what to change so that this does. Every figure is a trace's."""

from collections.abc import Callable
from typing import Any

from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.analysis.request import Request
from fitcheck.analysis.search import sizes as search
from fitcheck.analysis.search.levers import Lever, levers
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Advice, Change, Estimate, Verdict
from fitcheck.spec.job import Job


class Advisor:
    def __init__(self, estimator: Estimator, request: Request, engine: str, progress: Callable[[str], None]) -> None:
        self.request, self.engine, self.progress = request, engine, progress
        self.estimator, self.model = estimator, estimator.model
        self._answers: dict[str, Estimate] = {}

    def ask(self, job: Job) -> Estimate:
        key = job.model_dump_json()
        if key not in self._answers:
            self._answers[key] = self.estimator.estimate(job, self.engine, detail=False)
        return self._answers[key]

    def attempt(self, job: Job, options: dict[str, Any]) -> Estimate | None:
        """None where the model or the card refuses the change."""
        try:
            return self.ask(job.but(**options))
        except FitcheckError:
            return None

    def levers(self, job: Job, answer: Estimate) -> list[Lever]:
        return list(levers(self.model, job, answer, self.estimator.device(job).gpu.half))

    def advise(self, answer: Estimate) -> Advice:
        job = self.request.job
        self._answers[job.model_dump_json()] = answer
        if answer.verdict is Verdict.FITS:
            batch = search.largest_batch(self.ask, job)
            length = search.longest_sequence(self.ask, job, self.model.context_length)
            return Advice(max_batch_size=batch and batch.job.batch_size, max_seq_len=length and length.job.seq_len)
        candidates = [*self._smaller_batch(job), *self.levers(job, answer), *self._shorter(job, answer)]
        tried = [(lever, self.attempt(job, lever.options)) for lever in candidates]
        changes = [_change(lever, answer, after) for lever, after in tried if after]
        helpful = [change for change in changes if change.saving_mib >= 1 or change.verdict is Verdict.FITS]
        helpful.sort(key=lambda change: (not change.keeps_result, change.verdict is not Verdict.FITS))
        enough = any(change.verdict is Verdict.FITS and change.keeps_result for change in helpful)
        return Advice(changes=helpful, combined=None if enough else self._combined(job, answer))

    def _smaller_batch(self, job: Job) -> list[Lever]:
        """The largest divisor that fits, so that the effective batch stays the same."""
        divisors = [size for size in range(job.batch_size // 2, 0, -1) if job.batch_size % size == 0]
        for size in divisors:
            options = {"batch_size": size, "grad_accum": job.grad_accum * job.batch_size // size}
            after = self.attempt(job, options)
            if size == 1 or (after and after.verdict is Verdict.FITS):
                return [Lever("a smaller batch with accumulation", options, "a less busy GPU", True)]
        return []

    def _shorter(self, job: Job, answer: Estimate) -> list[Lever]:
        if answer.predicted.after_load_allocated_mib > answer.gpu.capacity_mib:
            return []
        found = search.largest(self.ask, job, "seq_len", search.lengths(job.seq_len))
        return (
            [Lever("shorter sequences", {"seq_len": found.job.seq_len}, "longer samples are cut", False)]
            if found
            else []
        )

    def _combined(self, job: Job, answer: Estimate) -> Change | None:
        """Adds the gentlest changes one by one until the job fits, then drops those that it can do without."""
        chosen: list[Lever] = []
        passed: set[str] = set()
        now = answer
        while now.verdict is not Verdict.FITS:
            current = job.but(**_merged(chosen))
            smallest = Lever(
                "batch 1 with accumulation",
                {"batch_size": 1, "grad_accum": job.grad_accum * job.batch_size},
                "a less busy GPU",
                True,
            )
            offered = [smallest] * (current.batch_size > 1) + self.levers(current, now)
            lever = next((it for it in offered if it.title not in passed), None)
            if lever is None:
                return None
            passed.add(lever.title)
            if after := self.attempt(current, lever.options):
                chosen, now = [*chosen, lever], after
        for lever in chosen[-2::-1]:
            rest = [it for it in chosen if it is not lever]
            after = self.attempt(job, _merged(rest))
            if after and after.verdict is Verdict.FITS:
                chosen, now = rest, after
        if len(chosen) == 1:
            return None
        costs = "; ".join(it.cost for it in chosen if it.cost != "none")
        together = Lever(
            " + ".join(it.title for it in chosen), _merged(chosen), costs, all(it.keeps_result for it in chosen)
        )
        return _change(together, answer, now)


def _merged(chosen: list[Lever]) -> dict[str, Any]:
    return {name: value for lever in chosen for name, value in lever.options.items()}


def _change(lever: Lever, before: Estimate, after: Estimate) -> Change:
    return Change(
        **lever._asdict(),
        verdict=after.verdict,
        process_mib=after.predicted.process_mib,
        saving_mib=before.predicted.process_mib - after.predicted.process_mib,
        step_seconds=after.predicted.step_seconds,
    )
