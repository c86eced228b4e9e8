"""Folds a scan that loops over chunks in Python and writes into one output, as the gated delta rule's fallback does.

Five iterations really run. For each of the others, the tape gets the tensors that a typical one leaves for the backward
pass, and none of its temporaries. The live bytes peak as in the whole loop; the allocator's layout may differ.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fitcheck.trace.ledger import Entry, Ledger
from fitcheck.workload.patches import ANY_MODEL, patch, swap

_AT_THE_END = 3
"""The backward pass starts with these, and has made all its buffers only by the third."""
_RUN = 2 + _AT_THE_END
"""The first iteration starts from a state without a gradient, so the second is the typical one."""
_SHORTEST_FOLDED = 2 * _RUN


class _Marker(torch.autograd.Function):
    """Calls back when the backward pass reaches the place where it was made, and keeps `token` alive until then."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, token: Tensor, reached: Callable[[], None]) -> Tensor:
        ctx.save_for_backward(token)
        ctx.reached = reached
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None, None]:
        ctx.reached()
        return None, None, None


class _Join(torch.autograd.Function):
    """Ties the markers to the scan's output, so that the backward pass visits them."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *markers: Tensor) -> Tensor:
        ctx.markers = len(markers)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(grad.new_empty(0, dtype=torch.float32) for _ in range(ctx.markers))


def run_folded(ledger: Ledger, scan: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    source = next((tensor for tensor in tensors if tensor.requires_grad), tensors[0])
    markers: list[Tensor] = []

    def mark(repeats_before: int) -> Tensor:
        """In the backward pass, what came before this place counts so many times."""
        token = source.new_empty(0, dtype=torch.float32)
        markers.append(_Marker.apply(source, token, lambda: setattr(ledger, "repeats", repeats_before)))
        return token

    def folded_range(*bounds: int) -> Iterator[int]:
        indices = range(*bounds)
        if indices.start != 0 or len(indices) < _SHORTEST_FOLDED:  # A loop within a chunk starts at 1.
            yield from indices
            return
        ledger.facts.folded_scan = True
        skipped = len(indices) - _RUN
        yield indices[0]
        mark(repeats_before=1)
        first_entry = len(ledger.recorded)
        with swap(ledger, "repeats", 1 + skipped):
            yield indices[1]
        typical = ledger.recorded[first_entry:]
        token = mark(repeats_before=1 + skipped)
        yield indices[-_AT_THE_END]
        # Only now have the loop's own variables let go of the typical iteration's tensors.
        kept = [entry for entry in typical if entry.index is not None]
        copies = [ledger.allocate_like(entry) for _ in range(skipped) for entry in kept]
        weakref.finalize(token.untyped_storage(), _free, ledger, copies)
        yield from indices[1 - _AT_THE_END :]

    with patch(f"{ANY_MODEL}.range", folded_range, sys.modules[scan.__module__]):
        output, state = scan(*args, **kwargs)
    return _Join.apply(output, *markers) if markers else output, state


def _free(ledger: Ledger, copies: list[Entry]) -> None:
    for entry in reversed(copies):
        ledger.free(entry)
