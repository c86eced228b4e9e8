"""The seam between a Workload and where it runs: a real device, or the tracer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

import torch

from fitcheck.spec.job import Job
from fitcheck.spec.target import Target

if TYPE_CHECKING:
    from fitcheck.workload.blueprint import Blueprint

HeadLoss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From hidden states, the head's weight and targets, to losses whose sum is the batch's."""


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

    def head_loss(self, name: str) -> HeadLoss:
        """A loss that never holds all the logits: liger, cce or chunked."""

    def apply_liger(self, model: torch.nn.Module) -> None: ...

    def replicate(self, model: torch.nn.Module, finds_unused: bool) -> torch.nn.Module:
        """Wrap the model in DistributedDataParallel, with or without find_unused_parameters."""

    def zero_engine(self, model: torch.nn.Module, job: Job) -> torch.nn.Module:
        """Wrap the model in DeepSpeed's engine, which runs the backward pass and the optimizer too."""
