"""ZeRO as Trainer sets it up: what DeepSpeed's engine and its stand-in are both given."""

import torch
from torch import nn

from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.workload import quantization
from fitcheck.workload.blueprint import DTYPES


def refuse_optimizer(job: Job) -> None:
    if job.zero_stage and job.optimizer in ("adafactor", "muon"):
        raise Unsupported(f"ZeRO flattens parameters, which {job.optimizer} cannot work on. Use --optimizer adamw.")


def dtype_of(job: Job) -> torch.dtype:
    """DeepSpeed does not autocast: it converts the model."""
    return DTYPES[job.precision if job.autocast == "off" else job.autocast]


def converted_parameters(model: nn.Module, job: Job) -> list[nn.Parameter]:
    """Stage 3 converts an unquantized model as it loads, so peft's adapters come later and stay in fp32.

    TRL asks peft for 16-bit ones there, and offloaded parameters share one 16-bit buffer.
    """
    quantized = any(map(quantization.is_packed, model.parameters()))
    keeps_adapters = job.zero_stage == 3 and not quantized and job.loop in ("plain", "trainer") and job.offload != "all"
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point()
        and parameter.dtype != dtype_of(job)
        and not quantization.is_packed(parameter)
        and not (keeps_adapters and "lora_" in name)
    ]


def parameter_groups(model: nn.Module) -> list[list[nn.Parameter]]:
    """Trainer's two: what gets weight decay, and the norms and biases. ZeRO partitions each group by itself."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[it for it in trained if it.ndim > 1], [it for it in trained if it.ndim <= 1]]
    return [group for group in groups if group]
