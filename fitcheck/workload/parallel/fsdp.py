"""FSDP 1: each unit's parameters are flattened into one, which is sharded."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp

from fitcheck.workload.blueprint import DTYPES
from fitcheck.workload.parallel.mode import MAX_GRAD_NORM, ParallelMode
from fitcheck.workload.parallel.sharding import layers_of, mesh_of


class Mode(ParallelMode):
    def distribute(self, model: nn.Module) -> nn.Module:
        job, device = self.job, self.machine.device
        layers, mesh = set(layers_of(model)), mesh_of(job, device)

        def is_unit(module: nn.Module, recurse: bool, **_: object) -> bool:
            """As peft's policy: a flat parameter is frozen or trainable as a whole, so each adapter is its own unit."""
            weight = module._parameters.get("weight")
            adapter = not job.no_lora and weight is not None and weight.requires_grad
            return recurse or module in layers or adapter

        dtype = DTYPES.get(job.autocast)
        sharded = fsdp.FullyShardedDataParallel(
            model,
            device_mesh=mesh,
            device_id=device,
            auto_wrap_policy=is_unit,
            sharding_strategy=self._strategy(mesh),
            mixed_precision=fsdp.MixedPrecision(dtype, dtype, dtype) if dtype else None,
            # A meta tensor cannot change places with a host tensor, so in a trace the stand-in does the offloading.
            cpu_offload=fsdp.CPUOffload(job.offload == "all" and device.type != "meta"),
            use_orig_params=job.no_lora and len({parameter.requires_grad for parameter in model.parameters()}) > 1,
        )
        if dtype:
            _upcast_shards(sharded)
        self.machine.adopt(sharded)
        return sharded

    def _strategy(self, mesh: Any) -> Any:
        if mesh.ndim == 2:
            return fsdp.ShardingStrategy.HYBRID_SHARD
        if self.job.sharding == "grad-op":
            return fsdp.ShardingStrategy.SHARD_GRAD_OP
        return fsdp.ShardingStrategy.FULL_SHARD

    @contextmanager
    def gradient_sync(self, model: Any, enabled: bool) -> Iterator[None]:
        """Without the reduction, it keeps whole, unsharded gradients."""
        with nullcontext() if enabled else model.no_sync():
            yield

    def clip(self, model: Any, parameters: list[torch.Tensor]) -> None:
        model.clip_grad_norm_(MAX_GRAD_NORM)


def _upcast_shards(model: Any) -> None:
    """With mixed precision accelerate converts the trained shards to fp32, after sharding."""
    for unit in model.fsdp_modules(model):
        shard = unit._flat_param
        if shard is not None and shard.requires_grad and shard.dtype != torch.float32:
            shard.data = shard.data.float()
            unit._handle._orig_param_dtype = torch.float32
