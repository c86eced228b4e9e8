"""Finds the parts of a model by what they are, whatever the architecture calls them."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|base_model\.model|module)(\.|$)")
_TOWER = re.compile(r"(?<![^.])(\w*vision\w*|visual|audio_\w+|embed_audio|\w*modal_projector|connector)(\.|$)")


def plain_name(name: str) -> str:
    """A module's name without what peft, DDP and FSDP put around it."""
    return _WRAPPERS.sub("", name).rstrip(".")


def in_tower(name: str) -> bool:
    """Whether a module serves images or sound in a multimodal model."""
    return _TOWER.search(name) is not None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def expert_weights(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Experts fused into one three-dimensional parameter."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3 and "expert" in name.rpartition(".")[0].lower():
            yield name, parameter


def layer_stack(model: nn.Module) -> tuple[str, nn.Module] | None:
    """The list of layers that holds the most parameters."""
    stacks = []
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        if isinstance(module, nn.ModuleList) and len(module) > 1:
            stacks.append((name, module))
        else:
            pending += [(f"{name}.{child}".lstrip("."), sub) for child, sub in module.named_children()]
    return max(stacks, key=lambda stack: sum(map(true_numel, stack[1].parameters())), default=None)


def true_numel(parameter: Any) -> int:
    """A 4-bit parameter packs several values into each element."""
    state = getattr(parameter, "quant_state", None)
    return int(parameter.numel() if state is None else math.prod(state.shape))


class ParameterSize(NamedTuple):
    name: str
    elements: int
    trained: bool


def unsplittable_classes(model: nn.Module) -> set[str]:
    """The names of the blocks that the model wants kept on one card."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def parameter_sizes(model: nn.Module) -> list[ParameterSize]:
    return [
        ParameterSize(plain_name(name), true_numel(value), value.requires_grad)
        for name, value in model.named_parameters()
    ]


def quantization_scales(module: nn.Module) -> Iterator[torch.Tensor]:
    """The tensors that bitsandbytes keeps beside a module's packed weight."""
    weight = module._parameters.get("weight")
    state = getattr(weight, "quant_state", None) or vars(module).get("quant_state")
    holders = [weight, vars(module).get("state"), state, getattr(state, "state2", None)]
    found = (getattr(holder, name, None) for holder in holders for name in ("SCB", "absmax", "code", "offset"))
    return (tensor for tensor in found if isinstance(tensor, torch.Tensor))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a distributed tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def dtype_name(dtype: torch.dtype) -> str:
    short = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
    return short.get(dtype) or str(dtype).removeprefix("torch.")
