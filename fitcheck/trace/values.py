"""Real values beside the small tensors (ids, positions, masks), so that code which reads data gets true answers."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from fitcheck.trace.ledger import Ledger
from fitcheck.trace.shapes import outputs_of

MOST_FLOATS = 1 << 16
_UNDEFINED = ("aten.empty", "aten.new_empty", "aten.rand", "aten.normal", "aten.uniform", "aten.bernoulli")


class Values:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.most_integers = 1 << 18

    def is_small(self, tensor: torch.Tensor) -> bool:
        # A broadcast view is small however many elements it shows, but what is computed from it is not.
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        return bool(count <= (MOST_FLOATS if tensor.is_floating_point() else self.most_integers))

    def of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor's real value, on the CPU, if it is known."""
        if not tensor.is_meta:
            return tensor if self.is_small(tensor) else None
        entry = self.ledger.entry(tensor)
        if entry is None or entry.shadow is None:
            return None
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(entry.shadow, tensor.storage_offset(), tensor.shape, tensor.stride())

    def give(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if entry := self.ledger.entry(tensor):
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            entry.shadow = twin.copy_(value).untyped_storage()

    def follow(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Repeat an operator on the real values of its inputs, all of which are known. Says whether it could."""
        outputs = outputs_of(result)
        if name.startswith(_UNDEFINED) or not all(map(self.is_small, outputs)):
            return False
        try:
            real_args, real_kwargs = tree_map(self._real, (args, kwargs))
            real = outputs_of(op(*real_args, **real_kwargs))
            if not op._schema.is_mutable:
                for output, value in zip(outputs, real, strict=True):
                    self.give(output, value)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
        return True

    def _real(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.of(value)
        return torch.device("cpu") if isinstance(value, torch.device) else value
