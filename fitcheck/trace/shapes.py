"""Runs an operator on meta tensors, and remembers the shapes that it gave. Most meta kernels are slow Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

_META = torch.device("meta")
# Every argument of every operator is tested against these, the cheapest test first.
_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})
_SEQUENCES, _OPAQUE = (list, tuple), (torch.ScriptObject, torch.UntypedStorage)
Remake = Callable[[list[torch.Tensor]], Any]


def signature(values: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """A hashable account of the arguments. The tensors among them are appended to `tensors`."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            parts.append((kind, value))
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, _SEQUENCES):
            parts.append(signature(value, tensors))
        elif isinstance(value, _OPAQUE):
            parts.append(None)
        else:
            parts.append((kind, value))
    return tuple(parts)


def outputs_of(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    if type(result) in _SEQUENCES and all(type(item) is torch.Tensor for item in result):
        return list(result)
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def remaker(result: Any, inputs: list[torch.Tensor]) -> Remake | None:
    """A function that makes the same result again, or None if the result shares or oddly sizes its storage."""
    leaves, structure = tree_flatten(result)
    seen = {id(tensor.untyped_storage()) for tensor in inputs}
    makers: list[Remake] = []
    for leaf in leaves:
        position = next((index for index, tensor in enumerate(inputs) if tensor is leaf), None)
        if position is not None:
            makers.append(_the_input(position))
        elif leaf is None:
            makers.append(lambda _: None)
        elif isinstance(leaf, torch.Tensor) and leaf.is_meta and id(leaf.untyped_storage()) not in seen:
            seen.add(id(leaf.untyped_storage()))
            makers.append(_one_like(leaf))
            if (
                leaf.storage_offset()
                or makers[-1](inputs).untyped_storage().nbytes() != leaf.untyped_storage().nbytes()
            ):
                return None
        else:
            return None
    if structure.is_leaf():
        return makers[0]
    return lambda tensors: tree_unflatten([make(tensors) for make in makers], structure)


def _the_input(position: int) -> Remake:
    return lambda tensors: tensors[position]


def _one_like(tensor: torch.Tensor) -> Remake:
    shape, stride, dtype = tensor.shape, tensor.stride(), tensor.dtype
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device=_META)
