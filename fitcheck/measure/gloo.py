"""Keeps gloo's threads from freeing tensors. The CPU probe sees one thread, and would count those for ever."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fitcheck.workload.patches import patch


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, with no claim on it."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


def _all_gather(output: torch.Tensor, shard: torch.Tensor, group: Any = None, async_op: bool = False) -> None:
    dist.all_gather(list(_borrowed(output).chunk(dist.get_world_size(group))), _borrowed(shard), group)


def _reduce_scatter(
    output: torch.Tensor, input: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> None:
    """gloo's own is the same all-reduce, on a copy that NCCL does not make."""
    dist.all_reduce(_borrowed(input), op, group)
    output.copy_(input.chunk(dist.get_world_size(group))[dist.get_rank(group)])


@contextmanager
def borrowing_buffers() -> Iterator[None]:
    """For FSDP2's two collectives, under the names of older and newer torch."""
    with ExitStack() as stack:
        for name in ("all_gather_single", "all_gather_into_tensor"):
            stack.enter_context(patch(f"torch.distributed.{name}", _all_gather))
        for name in ("reduce_scatter_single", "reduce_scatter_tensor"):
            stack.enter_context(patch(f"torch.distributed.{name}", _reduce_scatter))
        yield
