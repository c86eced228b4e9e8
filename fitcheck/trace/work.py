"""How much an operator computes, and how many bytes it moves."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

_WRITES_NOTHING = ("aten.empty", "aten.new_empty")
_READS_NO_INPUT = ("aten.new_", "aten.zeros_like", "aten.ones_like", "aten.full_like", "aten.fill_", "aten.zero_")
_READS_WHAT_IT_WRITES = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather", "aten.nll_loss_forward")


def flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """By torch's own formulas, which count matmuls, convolutions and attention."""
    packet = op.overloadpacket
    if "flash_attention_for_cpu" in str(packet):  # Two matmuls forward and five backward; torch has no formula.
        backward = str(packet).endswith("backward")
        query, key = args[backward : backward + 2]
        return int((10 if backward else 4) * query.numel() * key.shape[-2])
    formula = flop_registry.get(packet)
    return int(formula(*args, **{k: v for k, v in kwargs.items() if k != "out"}, out_val=result)) if formula else 0


def traffic(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    if name.startswith(_WRITES_NOTHING):
        return 0
    written = sum(map(_bytes, outputs))
    if name.startswith(_READS_NO_INPUT):
        return written
    return written + (written if name in _READS_WHAT_IT_WRITES else sum(map(_bytes, inputs)))


def _bytes(tensor: torch.Tensor) -> int:
    """A broadcast tensor is read once."""
    return int(min(tensor.nbytes, tensor.untyped_storage().nbytes()))
