"""DDP, FSDP, FSDP2 and ZeRO, set up as accelerate sets them up for Trainer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from fitcheck.spec.job import Job
from fitcheck.workload import anatomy
from fitcheck.workload.blueprint import DTYPES, Blueprint
from fitcheck.workload.machine import Machine


def distribute(model: nn.Module, job: Job, machine: Machine) -> nn.Module:
    if job.zero_stage:
        return machine.zero_engine(model, job)
    if job.fsdp:
        model = (_fsdp if job.parallel == "fsdp" else _fsdp2)(model, job, machine.device)
    elif job.parallel == "ddp" and job.num_gpus > 1 and any(it.requires_grad for it in model.parameters()):
        model = machine.replicate(model, _finds_unused(job))
    machine.adopt(model)
    return model


def place_reference(model: nn.Module, job: Job, machine: Machine) -> nn.Module:
    """DPO's frozen second model. Under FSDP2, TRL makes all of it one unit, which is gathered whole."""
    machine.adopt(model)
    if job.parallel != "fsdp2":
        return distribute(model, job, machine)
    from torch.distributed import fsdp

    fsdp.fully_shard(model, reshard_after_forward=job.sharding != "grad-op", **_fsdp2_settings(job, machine.device))
    machine.adopt(model)
    return model


def upcast_before_sharding(model: nn.Module, blueprint: Blueprint) -> None:
    """Under FSDP2 with mixed precision accelerate keeps what is trained in fp32, unless the model is quantized."""
    job = blueprint.job
    if job.parallel == "fsdp2" and job.autocast != "off" and blueprint.bnb_config is None:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()


@contextmanager
def gradient_sync(model: Any, enabled: bool) -> Iterator[None]:
    """While it accumulates, Trainer skips the reduction; FSDP then keeps whole, unsharded gradients."""
    if hasattr(model, "set_gradient_accumulation_boundary"):  # DeepSpeed decides by its stage what to reduce.
        model.set_gradient_accumulation_boundary(enabled)
        yield
        return
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(enabled)
    with model.no_sync() if not enabled and hasattr(model, "no_sync") else nullcontext():
        yield


def _finds_unused(job: Job) -> bool:
    """Trainer has DDP search for unused parameters, except when it checkpoints a model that has no adapters."""
    return job.loop != "plain" and not (job.no_lora and job.grad_checkpoint)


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


def _upcast_shards(model: Any) -> None:
    """Under FSDP with mixed precision accelerate converts the trained shards to fp32, after sharding."""
    for unit in model.fsdp_modules(model):
        shard = unit._flat_param
        if shard is not None and shard.requires_grad and shard.dtype != torch.float32:
            shard.data = shard.data.float()
            unit._handle._orig_param_dtype = torch.float32


def _fsdp(model: nn.Module, job: Job, device: torch.device) -> nn.Module:
    from torch.distributed import fsdp

    layers, mesh = set(_layers(model)), _mesh(job, device)

    def is_unit(module: nn.Module, recurse: bool, **_: object) -> bool:
        """As peft's policy: a flat parameter is frozen or trainable as a whole, so each adapter is its own unit."""
        weight = module._parameters.get("weight")
        adapter = not job.no_lora and weight is not None and weight.requires_grad
        return recurse or module in layers or adapter

    strategy = "HYBRID_SHARD" if mesh.ndim == 2 else "SHARD_GRAD_OP" if job.sharding == "grad-op" else "FULL_SHARD"
    dtype = DTYPES.get(job.autocast)
    sharded = fsdp.FullyShardedDataParallel(
        model,
        device_mesh=mesh,
        device_id=device,
        auto_wrap_policy=is_unit,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        mixed_precision=fsdp.MixedPrecision(dtype, dtype, dtype) if dtype else None,
        # A meta tensor cannot change places with a host tensor, so in a trace the Machine does the offloading.
        cpu_offload=fsdp.CPUOffload(job.offload == "all" and device.type != "meta"),
        use_orig_params=job.no_lora and len({parameter.requires_grad for parameter in model.parameters()}) > 1,
    )
    if dtype:
        _upcast_shards(sharded)
    return sharded


def _fsdp2_settings(job: Job, device: torch.device) -> dict[str, Any]:
    from torch.distributed import fsdp

    dtype, pins = DTYPES.get(job.autocast), device.type == "cuda"
    return {
        "mesh": _mesh(job, device),
        "mp_policy": fsdp.MixedPrecisionPolicy(dtype, dtype),
        "offload_policy": fsdp.CPUOffloadPolicy(pins) if job.offload == "all" else fsdp.OffloadPolicy(),
    }


def _fsdp2(model: Any, job: Job, device: torch.device) -> nn.Module:
    """Each layer is a unit, and so is the embedding. The last norm and the head are one, which stays gathered."""
    from torch.distributed import fsdp

    settings, reshard = _fsdp2_settings(job, device), job.sharding != "grad-op"
    layers = _inner_first(model, set(_layers(model)))
    first, last = _ends(model, layers)
    holders = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    candidates = [*([layer] for layer in layers), first, last]
    for unit in [unit for unit in candidates if unit and _holds_alone(unit, holders)]:
        fsdp.fully_shard(unit, reshard_after_forward=reshard and unit is not last, **settings)
    return fsdp.fully_shard(model, **settings)


def _ends(model: Any, layers: list[nn.Module]) -> tuple[list[nn.Module], list[nn.Module]]:
    """The units before and after the layers. An embedding that is tied to the head joins the head's."""
    embedding, head = _input_embedding(model), model.get_output_embeddings()
    if head is not None and getattr(embedding, "weight", None) is head.weight:
        first, last = [], [_last_norm(model), embedding, head]
    else:
        first, last = [embedding], [_last_norm(model), head]
    in_layers = {module for layer in layers for module in layer.modules()}

    def outside_layers(modules: list[Any]) -> list[nn.Module]:
        return [module for module in modules if module is not None and module not in in_layers]

    return outside_layers(first), outside_layers(last)


def _holds_alone(unit: list[nn.Module], holders: Counter[int]) -> bool:
    """FSDP2 refuses a parameter that is tied to one in another unit, so such modules are left to the root."""
    modules = {module for part in unit for module in part.modules()}
    inside = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
    return all(holders[key] == count for key, count in inside.items())


def _inner_first(module: nn.Module, wanted: set[nn.Module]) -> list[nn.Module]:
    found = [it for child in module.children() for it in _inner_first(child, wanted)]
    return list(dict.fromkeys([*found, module] if module in wanted else found))


def _input_embedding(model: Any) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:  # A convolutional model has none.
        return None


def _last_norm(model: Any) -> nn.Module | None:
    """accelerate looks one level down only, so under peft it finds none."""
    body = getattr(model, model.base_model_prefix, None)
    norms = [child for child in body.children() if "Norm" in type(child).__name__] if body is not None else []
    return norms[-1] if norms else None
