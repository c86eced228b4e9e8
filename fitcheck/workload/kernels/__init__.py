"""One file a kernel library, named by its entry in `spec/techniques/kernels.py`. Each defines a class `Library`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from fitcheck.spec.job import Job
from fitcheck.workload.kernels.library import KernelLibrary
from fitcheck.workload.machine import Machine


def libraries_of(job: Job, machine: Machine) -> list[KernelLibrary]:
    return [import_module(f"{__name__}.{entry.module}").Library(job, machine) for entry in job.kernel_entries]


@contextmanager
def during_step(libraries: list[KernelLibrary]) -> Iterator[None]:
    with ExitStack() as stack:
        for library in libraries:
            stack.enter_context(library.during_step())
        yield
