"""DeepSpeed's ZeRO as Trainer sets it up, with settings that need no extension to be built."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fitcheck.spec.job import Job
from fitcheck.workload import quantization
from fitcheck.workload.blueprint import DTYPES
from fitcheck.workload.machine import Machine, has_stand_in
from fitcheck.workload.optimizers import OPTIMIZERS, state_of
from fitcheck.workload.parallel.mode import MAX_GRAD_NORM, ParallelMode


class Mode(ParallelMode):
    autocasts = False

    def distribute(self, model: nn.Module) -> nn.Module:
        return initialize(self.machine, model, self.job)

    def updater(self, model: nn.Module) -> "ZeroUpdater":
        return ZeroUpdater(model)

    @contextmanager
    def gradient_sync(self, model: Any, enabled: bool) -> Iterator[None]:
        """DeepSpeed decides by its stage what to reduce."""
        model.set_gradient_accumulation_boundary(enabled)
        yield

    def backward(self, model: Any, loss: torch.Tensor, scaler: Any) -> None:
        model.backward(loss)


class ZeroUpdater:
    """DeepSpeed's engine scales, clips and drops the gradients itself, and keeps its own fp32 partitions."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.masters: list[tuple[torch.Tensor, torch.Tensor]] = []

    def zero_grad(self) -> None:
        """The engine's step has done it."""

    def step(self, *_: object) -> None:
        self.engine.step()

    def state(self) -> Iterator[torch.Tensor]:
        return state_of(self.engine.basic_optimizer)


def dtype_of(job: Job) -> torch.dtype:
    """DeepSpeed does not autocast: it converts the model."""
    return DTYPES[job.precision if job.autocast == "off" else job.autocast]


def converted_parameters(model: nn.Module, job: Job) -> list[nn.Parameter]:
    """Stage 3 converts an unquantized model as it loads, so peft's adapters come later and stay in fp32.

    TRL asks peft for 16-bit ones there, and offloaded parameters share one 16-bit buffer.
    """
    quantized = any(map(quantization.is_packed, model.parameters()))
    keeps_adapters = job.zero_stage == 3 and not quantized and not job.loop_entry.under_trl and job.offload != "all"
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
    groups = [
        [parameter for parameter in trained if parameter.ndim > 1],
        [parameter for parameter in trained if parameter.ndim <= 1],
    ]
    return [group for group in groups if group]


@has_stand_in
def initialize(machine: Machine, model: nn.Module, job: Job) -> Any:
    """A model with nothing to train, such as DPO's reference, gets no optimizer and is partitioned only by stage 3."""
    import deepspeed

    groups = [{"params": group} for group in parameter_groups(model)]
    config = configuration(job, trains=bool(groups))
    if job.zero_stage == 3:
        _partition(model, job, config, machine.device)
    # On the host, torch's fused AdamW takes the place of DeepSpeed's, which has to be compiled.
    make_optimizer = OPTIMIZERS[job.optimizer if job.offload == "none" else "adamw-fused"]
    optimizer = make_optimizer(groups) if groups else None
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def configuration(job: Job, trains: bool = True) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "stage": job.zero_stage if trains or job.zero_stage == 3 else 0,
        "overlap_comm": job.zero_overlap,
        "reduce_bucket_size": job.zero_reduce_bucket,
        "stage3_prefetch_bucket_size": job.zero_prefetch_bucket,
        "stage3_max_live_parameters": job.zero_max_live,
        "stage3_max_reuse_distance": job.zero_max_reuse,
        "stage3_param_persistence_threshold": job.zero_persist,
    }
    if job.offload != "none" and trains:
        settings["offload_optimizer"] = {"device": "cpu"}
    if job.offload == "all":
        settings["offload_param"] = {"device": "cpu"}
    dtype = dtype_of(job)
    return {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "gradient_accumulation_steps": job.grad_accum,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},  # It cannot overflow, so no step is skipped.
        "zero_optimization": settings,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _partition(model: nn.Module, job: Job, config: dict[str, Any], device: torch.device) -> None:
    """One parameter at a time, as Trainer has from_pretrained do it. The engine would move the whole model first."""
    import deepspeed

    for parameter in converted_parameters(model, job):
        parameter.data = parameter.data.to(dtype_of(job))
    deepspeed.zero.Init(module=model, config_dict_or_path=config)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
