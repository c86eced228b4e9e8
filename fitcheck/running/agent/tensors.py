"""Which of the live allocations are weights, adapters and optimizer state."""

import gc
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...nullgpu.calls import tensors_in
from . import steps


def summary() -> dict[str, Any]:
    kinds: dict[int, str] = {}
    sizes: dict[int, tuple[int, bool]] = {}
    for optimizer in steps.optimizers():
        updated = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        kinds.update(dict.fromkeys(_addresses(updated), "weight"))  # No module holds FSDP's shards just now.
        # DeepSpeed's optimizer updates fp32 copies, which are plain tensors.
        masters = [tensor for tensor in updated if "deepspeed" in sys.modules and not isinstance(tensor, nn.Parameter)]
        states = [list(state.values()) for state in optimizer.state.values() if isinstance(state, dict)]
        kinds.update(dict.fromkeys(_addresses(masters + tensors_in(states)), "optimizer"))
    modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module) and "_modules" in vars(found)]
    adapters = {
        id(parameter)
        for module in modules
        for name, child in module._modules.items()
        if child is not None and name.lower().startswith(("lora_", "modules_to_save"))
        for parameter in child.parameters()
    }
    for module in modules:
        for parameter in module._parameters.values():
            if parameter is not None and not parameter.is_meta:
                kinds.update(dict.fromkeys(_addresses([parameter]), "lora" if id(parameter) in adapters else "weight"))
                sizes[id(parameter)] = (_whole_size(parameter), parameter.requires_grad)
    return {
        "kinds": list(kinds.items()),
        "total_params": sum(size for size, _ in sizes.values()),
        "trainable_params": sum(size for size, trained in sizes.values() if trained),
    }


def _addresses(tensors: list[Tensor]) -> Iterator[int]:
    for tensor in tensors:
        shard = getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))  # FSDP2's, or ZeRO-3's.
        is_plain = type(shard).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(shard)
        if is_plain and shard.is_cuda and shard.layout == torch.strided:
            yield shard.untyped_storage().data_ptr()


def _whole_size(parameter: Any) -> int:
    """Before packing by bitsandbytes, and before sharding by ZeRO-3 or FSDP."""
    if nn.parameter.is_lazy(parameter):
        return 0
    packed = getattr(parameter, "quant_state", None)
    if packed is not None:
        return int(math.prod(packed.shape))
    whole_shape = getattr(parameter, "ds_shape", getattr(parameter, "_unpadded_unsharded_size", parameter.shape))
    return int(math.prod(whole_shape))
