"""A sharded model waits on the host. Its tensors are meta tensors there too, but they are not on the tape."""

import torch
from torch import Tensor, nn

from fitcheck.trace.ledger import Ledger
from fitcheck.workload.patches import swap


def is_on_device(tensor: Tensor, ledger: Ledger) -> bool:
    entry = ledger.entry(tensor)
    return entry is not None and entry.index is not None


def bring_to_device(tensor: Tensor, ledger: Ledger) -> None:
    if not is_on_device(tensor, ledger):
        _replace(tensor, tensor.dtype, ledger, on_device=True)


def take_off_device(tensor: Tensor, ledger: Ledger) -> None:
    if is_on_device(tensor, ledger):
        _replace(tensor, tensor.dtype, ledger, on_device=False)


def move_from_host(module: nn.Module, ledger: Ledger) -> None:
    """`module.to(device)`: its children, then its parameters, then its buffers."""
    for child in module.children():
        move_from_host(child, ledger)
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        bring_to_device(tensor, ledger)


def convert(tensor: Tensor, dtype: torch.dtype, ledger: Ledger) -> None:
    """It stays where it is."""
    _replace(tensor, dtype, ledger, is_on_device(tensor, ledger))


def _replace(tensor: Tensor, dtype: torch.dtype, ledger: Ledger, on_device: bool) -> None:
    old = ledger.entry(tensor)
    with swap(ledger, "recording", on_device):
        moved = torch.empty(tensor.shape, dtype=dtype, device="meta")
    if old is not None:
        ledger.label(moved, old.kind, old.module)
    tensor.data = moved
