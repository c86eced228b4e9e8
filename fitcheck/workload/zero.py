"""ZeRO as Trainer sets it up: what DeepSpeed's engine and its stand-in are both given."""

import torch
from torch import nn

from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.workload.blueprint import DTYPES


def refuse_optimizer(job: Job) -> None:
    if job.zero_stage and job.optimizer in ("adafactor", "muon"):
        raise Unsupported(f"ZeRO flattens parameters, which {job.optimizer} cannot work on. Use --optimizer adamw.")


def dtype_of(job: Job) -> torch.dtype:
    """DeepSpeed does not autocast: it converts the whole model, adapters too."""
    return DTYPES[job.precision if job.autocast == "off" else job.autocast]


def parameter_groups(model: nn.Module) -> list[list[nn.Parameter]]:
    """Trainer's two: what gets weight decay, and the norms and biases. ZeRO partitions each group by itself."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[it for it in trained if it.ndim > 1], [it for it in trained if it.ndim <= 1]]
    return [group for group in groups if group]
