"""The questions that every technique answers. One that has nothing to say inherits an empty answer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fitcheck.spec.estimate import Estimate
    from fitcheck.spec.facts import Facts
    from fitcheck.spec.gpu import Gpu
    from fitcheck.spec.job import Job
    from fitcheck.spec.model import Model


class Lever(NamedTuple):
    """A change of options that saves memory. None withdraws an option."""

    title: str
    options: dict[str, Any]
    cost: str
    keeps_result: bool


class Doubt(NamedTuple):
    """How far a real run may lie from the replay, as a share of the reserved memory that is not weights.

    A doubt widens the band and never moves a prediction. docs/accuracy.md gives the grounds of each.
    """

    share: float
    upwards_only: bool = False


class Need(NamedTuple):
    """What an option takes in order to be measured."""

    option: str
    package: str = "torch"
    gpu: bool = True


class Technique:
    name = ""
    """The value that selects it on the command line."""
    module = ""
    """Its file in `workload/` and in `trace/standins/`."""

    def implies(self, given: dict[str, Any]) -> dict[str, Any]:
        """Defaults that follow from choosing it. An option that is given wins."""
        return {}

    def contradictions(self, job: Job) -> Iterable[str]:
        """Why the job's options cannot go together, and the way out."""
        return ()

    def refusals(self, job: Job, gpu: Gpu | None) -> Iterable[str]:
        """Why the libraries or the card would reject the job, and the way out. No GPU stands for the CPU."""
        return ()

    def needs(self, job: Job) -> Iterable[Need]:
        return ()

    def assumptions(self, job: Job, facts: Facts) -> Iterable[str]:
        return ()

    def doubts(self, job: Job, facts: Facts) -> Iterable[Doubt]:
        return ()

    def savings(self, model: Model, job: Job, answer: Estimate) -> Iterable[Lever]:
        """What it could save this job. It is asked whether or not the job uses it."""
        return ()

    def code_lines(self, changes: dict[str, Any]) -> Iterable[str]:
        """The Python that makes a change of its options for which no tool has a switch."""
        return ()
