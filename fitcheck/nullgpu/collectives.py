"""Gives collectives their values, as if every other rank held what this one holds."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import library, values
from .calls import Call, operators_with_kernel, tensors_in, wrap
from .values import Kind

_ALL_REDUCES = ("allreduce_", "allreduce_coalesced_", "reduce_")
_SUM = 0
"""The number of ReduceOp.SUM. Equal values are left as they are by the others: the mean, the least and the most."""


def install(wrappers: torch.library.Library) -> None:
    for key in ("CUDA", "CPU"):
        for op in operators_with_kernel("c10d", key):
            name = op.overloadpacket.__name__
            if (
                name in _ALL_REDUCES
                or name == "recv_"
                or any(word in name for word in ("gather", "scatter", "alltoall"))
            ):
                wrap(wrappers, op, key, _run)


def _run(call: Call) -> Any:
    name = call.operator.name
    if name == "recv_":
        library.add_doubt("what other ranks send to this one")
        pairs = [(target, None) for target in call.args[0]]
    elif name in _ALL_REDUCES:
        pairs = [(tensor, tensor) for tensor in call.args[0]]
    else:
        pairs = _targets_and_sources(tensors_in(call.args[0]), tensors_in(call.args[1]))
    factor = _group_size(call) if _sums(call) else 1
    known = [None if source is None else _known(source) for _, source in pairs]
    result = call.launch()
    for (target, _), found in zip(pairs, known, strict=True):
        if found is None or not values.is_small(target):
            values.make_hollow(target)
        else:
            _fill(target, found[0] * factor if factor > 1 and target.dtype != torch.bool else found[0], found[1])
    return result


def _targets_and_sources(targets: list[Tensor], sources: list[Tensor]) -> list[tuple[Tensor, Any]]:
    """A gather has several targets for each source. A scatter has several sources, and rank 0 gets the first."""
    return [(target, sources[at * len(sources) // len(targets)]) for at, target in enumerate(targets)]


def _known(tensor: Tensor) -> tuple[Tensor, Kind] | None:
    kind = values.kind_of(tensor)
    if kind is Kind.HOLLOW or not values.is_small(tensor) or not tensor.numel():
        return None
    return values.on_host(tensor).flatten().clone(), kind


def _fill(target: Tensor, flat: Tensor, kind: Kind) -> None:
    """With as much of the source as fits, repeated as often as it takes."""
    repeats = target.numel() // len(flat) + 1
    value = flat.repeat(repeats)[: target.numel()].view(target.shape)
    if target.is_cpu:
        target.copy_(value)
    else:
        values.give(target, value, kind)


def _sums(call: Call) -> bool:
    operator = call.argument("reduce_op")
    return operator is not None and operator.op() == _SUM


def _group_size(call: Call) -> int:
    return int(dist.ProcessGroup.unbox(call.argument("process_group")).size())
