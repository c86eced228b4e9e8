"""The seam between a step and where it runs: a real device, or the tracer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from fitcheck.spec.target import Target

if TYPE_CHECKING:
    from fitcheck.workload.blueprint import Blueprint

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class Machine(Protocol):
    device: torch.device
    target: Target

    def load(self, blueprint: Blueprint) -> torch.nn.Module:
        """The base model, on the device, or on the host where the blueprint says that it is sharded from there."""

    def on_host(self) -> AbstractContextManager[None]:
        """For work on a model that is still on the host."""

    def adopt(self, model: torch.nn.Module) -> None:
        """The model has gained or changed parameters."""

    def mark(self, label: str) -> None:
        """A step or a phase begins."""

    def empty_cache(self) -> None: ...

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor: ...

    def instead_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What runs here for a function that is marked `has_stand_in`."""


def has_stand_in(
    function: Callable[Concatenate[Machine, Arguments], Returned],
) -> Callable[Concatenate[Machine, Arguments], Returned]:
    """Marks code that cannot run without data. A trace calls the namesake in the same file of `trace/standins/`."""

    @wraps(function)
    def call(machine: Machine, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        return machine.instead_of(function)(machine, *args, **kwargs)

    return call
