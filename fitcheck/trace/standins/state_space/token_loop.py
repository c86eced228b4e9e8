"""Folds a scan that loops over tokens in Python and stacks its outputs, as Mamba's fallback does.

A few iterations really run. What one of them leaves allocated is measured, and one block stands for the rest.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fitcheck.replay.allocator import MIN_BLOCK, round_up
from fitcheck.trace.fused import raw
from fitcheck.trace.ledger import Ledger
from fitcheck.workload.patches import ANY_MODEL, patch

_BEFORE, _AFTER = 3, 3
"""The iterations that really run. The first two and the last allocate unlike the rest."""
_SHORTEST_FOLDED = 32
"""A shorter loop is traced whole in no time."""


class _Keep(torch.autograd.Function):
    """Saves the block. Made in mid-loop, it lets go when the backward pass is half-way through the loop."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, block: Tensor) -> Tensor:
        ctx.save_for_backward(block[:0])  # Of one shape, whatever a checkpoint's recomputation measures.
        return block.new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        return None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, _: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_empty(0, dtype=torch.float32)


def run_folded(ledger: Ledger, scan: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    source = next((arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad), args[0])
    held: list[Tensor] = []
    skipped = 0
    stack = torch.stack

    def folded_range(*bounds: int) -> Iterator[int]:
        nonlocal skipped
        indices = range(*bounds)
        if len(indices) < _SHORTEST_FOLDED:
            yield from indices
            return
        ledger.facts.folded_scan = True
        yield from indices[: _BEFORE - 1]
        start = len(ledger.events)
        yield indices[_BEFORE - 1]
        sizes = ((event, ledger.recorded[max(event, ~event)].nbytes) for event in ledger.events[start:])
        growth = sum(round_up(nbytes, MIN_BLOCK) * (1 if event >= 0 else -1) for event, nbytes in sizes)
        skipped = len(indices) - _BEFORE - _AFTER
        held.append(raw(max(0, growth) * skipped))
        held.append(_Keep.apply(source, held[0]))
        yield from indices[-_AFTER:]

    def stack_all(outputs: list[Tensor], dim: int = 0) -> Tensor:
        if not held:
            return stack(outputs, dim)
        # The iterations' outputs were measured with the rest, but last only until the scan returns.
        listed = skipped * round_up(outputs[-1].untyped_storage().nbytes(), MIN_BLOCK)
        if (block := ledger.entry(held[0])) and block.nbytes >= listed:
            block.nbytes -= listed
            block.shape = (block.nbytes,)
            held.append(raw(listed))
        filler = outputs[-1].detach().unsqueeze(dim).movedim(dim, 0).expand(skipped, *outputs[-1].shape).movedim(0, dim)
        return _Join.apply(torch.cat([filler, *(output.unsqueeze(dim) for output in outputs)], dim), held[1])

    with patch(f"{ANY_MODEL}.range", folded_range, sys.modules[scan.__module__]), patch("torch.stack", stack_all):
        return scan(*args, **kwargs)
