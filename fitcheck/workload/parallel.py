"""DDP, FSDP and FSDP2, set up as accelerate sets them up for Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from fitcheck.spec.job import Job
from fitcheck.workload import anatomy
from fitcheck.workload.blueprint import DTYPES
from fitcheck.workload.machine import Machine


def distribute(model: nn.Module, job: Job, machine: Machine) -> nn.Module:
    if job.fsdp:
        return (_fsdp if job.parallel == "fsdp" else _fsdp2)(model, job, machine.device)
    if job.parallel == "ddp" and job.num_gpus > 1 and any(parameter.requires_grad for parameter in model.parameters()):
        return machine.replicate(model)
    return model


@contextmanager
def gradient_sync(model: Any, enabled: bool) -> Iterator[None]:
    """While it accumulates, Trainer skips the reduction; FSDP then keeps whole, unsharded gradients."""
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(enabled)
    with model.no_sync() if not enabled and hasattr(model, "no_sync") else nullcontext():
        yield


def _layers(model: nn.Module) -> list[nn.Module]:
    """The units of sharding: the classes that the model says must not be split, else its layers."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    found = [module for module in model.modules() if type(module).__name__ in names]
    stack = anatomy.layer_stack(model)
    return found or (list(stack[1]) if stack else [])


def _mesh(job: Job, device: torch.device) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    if job.sharding == "hybrid" and job.num_gpus > job.gpus_per_node:
        shape = (job.num_gpus // job.gpus_per_node, job.gpus_per_node)
        return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(device.type, (job.num_gpus,))


def _offloads(job: Job, device: torch.device) -> bool:
    """A meta tensor cannot change places with a host tensor, so in a trace the Machine does the offloading."""
    return job.offload == "all" and device.type != "meta"


def _upcast_trainable(model: nn.Module, job: Job) -> None:
    """Under mixed precision accelerate keeps the trainable shards in fp32."""
    for parameter in model.parameters():
        if job.autocast != "off" and parameter.requires_grad:
            parameter.data = parameter.data.float()


def _fsdp(model: nn.Module, job: Job, device: torch.device) -> nn.Module:
    from torch.distributed import fsdp

    _upcast_trainable(model, job)
    layers, mesh = set(_layers(model)), _mesh(job, device)

    def is_unit(module: nn.Module, recurse: bool, **_: object) -> bool:
        """As peft's policy: a flat parameter is frozen or trainable as a whole, so each adapter is its own unit."""
        weight = module._parameters.get("weight")
        adapter = not job.no_lora and weight is not None and weight.requires_grad
        return recurse or module in layers or adapter

    strategy = "HYBRID_SHARD" if mesh.ndim == 2 else "SHARD_GRAD_OP" if job.sharding == "grad-op" else "FULL_SHARD"
    dtype = DTYPES.get(job.autocast)
    return fsdp.FullyShardedDataParallel(
        model,
        device_mesh=mesh,
        device_id=device,
        auto_wrap_policy=is_unit,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        mixed_precision=fsdp.MixedPrecision(dtype, dtype, dtype) if dtype else None,
        cpu_offload=fsdp.CPUOffload(_offloads(job, device)),
        use_orig_params=job.no_lora and any(not p.requires_grad for p in model.parameters()),
    )


def _fsdp2(model: nn.Module, job: Job, device: torch.device) -> nn.Module:
    from torch.distributed import fsdp

    _upcast_trainable(model, job)
    dtype = DTYPES.get(job.autocast)
    settings = {
        "mesh": _mesh(job, device),
        "mp_policy": fsdp.MixedPrecisionPolicy(dtype, dtype),
        "offload_policy": fsdp.CPUOffloadPolicy(device.type == "cuda")
        if _offloads(job, device)
        else fsdp.OffloadPolicy(),
    }
    for layer in reversed(_layers(model)):
        fsdp.fully_shard(layer, reshard_after_forward=job.sharding != "grad-op", **settings)
    return fsdp.fully_shard(model, **settings)
