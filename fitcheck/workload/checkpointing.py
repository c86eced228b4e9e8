"""Activation checkpointing, and keeping saved activations on the host."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from fitcheck.spec.errors import Unsupported
from fitcheck.workload import anatomy
from fitcheck.workload.machine import Machine

_SMALLEST_OFFLOADED_BYTES = 1024
"""The default of TRL's and torchtune's OffloadActivations."""


def enable_checkpointing(model: Any, first_layers: int | None) -> None:
    if not model.supports_gradient_checkpointing:
        raise Unsupported(f"{type(model).__name__} does not support checkpointing. Add --no-grad-checkpoint.")
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if first_layers is not None and (stack := anatomy.layer_stack(model)):
        for layer in stack[1][first_layers:]:
            layer.gradient_checkpointing = False


def offloading_activations(machine: Machine) -> AbstractContextManager[Any]:
    """What autograd saves moves to the host at once, and comes back when the backward pass needs it."""

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        base = tensor if tensor._base is None else tensor._base
        stays = isinstance(base, torch.nn.Parameter) or tensor.nbytes < _SMALLEST_OFFLOADED_BYTES
        return (tensor.detach(), False) if stays else (machine.to_host(tensor), True)

    def unpack(packed: tuple[torch.Tensor, bool]) -> torch.Tensor:
        tensor, moved = packed
        return tensor.to(machine.device, copy=True) if moved else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
