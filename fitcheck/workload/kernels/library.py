"""Where a kernel library can act on a job. By default it does nothing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fitcheck.spec.job import Job
from fitcheck.workload.machine import Machine


class KernelLibrary:
    def __init__(self, job: Job, machine: Machine) -> None:
        self.job = job
        self.machine = machine

    def load_arguments(self) -> dict[str, Any]:
        """For a real from_pretrained."""
        return {}

    def apply(self, model: Any) -> None:
        """Change a model that has just been loaded for training."""

    def during_step(self) -> AbstractContextManager[None]:
        return nullcontext()
