"""Where a parallel mode can act on a job. The defaults are those of one card."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fitcheck.spec.job import Job
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.machine import Machine
from fitcheck.workload.optimizers import Updater

MAX_GRAD_NORM = 1.0
"""Trainer's default."""


class ParallelMode:
    autocasts = True
    """False where the mode converts the model itself."""

    def __init__(self, job: Job, machine: Machine) -> None:
        self.job = job
        self.machine = machine

    def before_distributing(self, model: nn.Module, blueprint: Blueprint) -> None:
        """The model has its adapters, and is still where it was loaded."""

    def distribute(self, model: nn.Module) -> nn.Module:
        return model

    def distribute_frozen(self, model: nn.Module) -> nn.Module:
        """For a second model that is never trained, such as DPO's reference."""
        return self.distribute(model)

    def updater(self, model: nn.Module) -> Any:
        return Updater(model, self.job)

    @contextmanager
    def gradient_sync(self, model: Any, enabled: bool) -> Iterator[None]:
        """Around each batch. While it accumulates, Trainer skips the reduction."""
        yield

    def backward(self, model: Any, loss: torch.Tensor, scaler: Any) -> None:
        scaler.scale(loss).backward()

    def clip(self, model: Any, parameters: list[torch.Tensor]) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
