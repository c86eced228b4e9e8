"""One file a kernel library, named by its entry in `spec/techniques/kernels.py`. Each defines a class `Library`."""

from importlib import import_module

from fitcheck.spec.job import Job
from fitcheck.workload.kernels.library import KernelLibrary
from fitcheck.workload.machine import Machine


def libraries_of(job: Job, machine: Machine) -> list[KernelLibrary]:
    return [import_module(f"{__name__}.{entry.module}").Library(job, machine) for entry in job.kernel_entries]
