"""Finds a technique's stand-in by its name. `standins/__init__.py` says what one may define."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fitcheck.spec.job import Job

_STAND_INS = "fitcheck.trace.standins"


def namesake(function: Callable[..., Any]) -> Callable[..., Any]:
    module = import_module(f"{_STAND_INS}.{function.__module__.rpartition('.')[2]}")
    return getattr(module, function.__name__)


def hooks(job: Job, name: str) -> list[Callable[..., Any]]:
    """The hooks of that name, of all the job's techniques."""
    paths = [f"{_STAND_INS}.{technique.module}" for technique in job.techniques if technique.module]
    modules = [import_module(path) for path in paths if find_spec(path)]
    return [getattr(module, name) for module in modules if hasattr(module, name)]
