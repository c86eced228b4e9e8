"""The real DeepSpeed, with settings that need no extension to be built."""

from typing import Any

import torch
from torch import nn

from fitcheck.spec.job import Job
from fitcheck.workload import zero
from fitcheck.workload.optimizers import OPTIMIZERS


def initialize(model: nn.Module, job: Job, device: torch.device) -> Any:
    """A model with nothing to train, such as DPO's reference, gets no optimizer and is partitioned only by stage 3."""
    import deepspeed

    groups = [{"params": group} for group in zero.parameter_groups(model)]
    config = configuration(job, trains=bool(groups))
    if job.zero_stage == 3:
        _partition(model, job, config, device)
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
    dtype = zero.dtype_of(job)
    return {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "gradient_accumulation_steps": job.grad_accum,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},  # It cannot overflow, so no step is skipped.
        "zero_optimization": settings,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _partition(model: nn.Module, job: Job, config: dict[str, Any], device: torch.device) -> None:
    """One parameter at a time, as Trainer has from_pretrained do it. The engine would move the whole model first."""
    import deepspeed

    for parameter in zero.converted_parameters(model, job):
        parameter.data = parameter.data.to(zero.dtype_of(job))
    deepspeed.zero.Init(module=model, config_dict_or_path=config)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
