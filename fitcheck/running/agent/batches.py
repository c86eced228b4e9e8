"""Looks through a data loader for its largest batches, without disturbing it."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, _DatasetKind


class Size(NamedTuple):
    """Memory grows with all the elements of a batch, and attention's with the square of its length."""

    elements: int
    length: int

    def covers(self, other: "Size") -> bool:
        return self.elements >= other.elements and self.length >= other.length


NOTHING = Size(0, 0)
_DEEPEST = 6


@dataclass
class Survey:
    largest: list[Any] = field(default_factory=list)
    """The batch with the most elements, then the longest if that is another."""
    seen: int = 0
    samples: int = 0
    total: int | None = None
    complete: bool = False
    sizes_vary: bool = False
    failure: str = ""


def survey(loader: DataLoader, seconds: float) -> Survey:
    found, deadline = Survey(), time.monotonic() + seconds
    fullest = longest = None
    try:
        for batch in _all_batches(loader, found):
            size = size_of(batch)
            found.seen += 1
            found.sizes_vary |= fullest is not None and size.length != fullest[0].length
            if fullest is None or size > fullest[0]:
                fullest = (size, batch)
            if longest is None or size[::-1] > longest[0][::-1]:
                longest = (size, batch)
            if time.monotonic() > deadline:
                break
        else:
            found.complete = not _is_one_ranks_share(loader, found.samples)
            found.total = found.total if found.complete else None
    except Exception as error:  # A data set may work only in the loader's own workers.
        found.failure = f"{type(error).__name__}: {error}"[:200]
    if fullest and fullest[0] == NOTHING:
        found.failure = "its batches hold no tensor, text or list whose size could be told"
    elif fullest and longest:
        found.largest = [fullest[1]] if fullest[0].covers(longest[0]) else [fullest[1], longest[1]]
    return found


def _all_batches(loader: DataLoader, found: Survey) -> Iterator[Any]:
    """Those of every rank: any of them may get the longest row."""
    sampler = loader._index_sampler
    if type(sampler).__module__ == "accelerate.data_loader" and not getattr(sampler, "split_batches", True):
        sampler = sampler.batch_sampler
    if isinstance(getattr(sampler, "sampler", None), DistributedSampler) and isinstance(sampler, BatchSampler):
        sampler = BatchSampler(range(len(loader.dataset)), sampler.batch_size, sampler.drop_last)
    if loader._dataset_kind == _DatasetKind.Map and hasattr(sampler, "__len__"):
        found.total = len(sampler)
    fetcher = _DatasetKind.create_fetcher(
        loader._dataset_kind, loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last
    )
    for indices in sampler:
        found.samples += _count(indices)
        try:
            yield fetcher.fetch(indices)
        except StopIteration:
            return


def _count(indices: Any) -> int:
    """A sampler that packs rows gives lists of lists."""
    return sum(map(_count, indices)) if isinstance(indices, (list, tuple)) else 1


def _is_one_ranks_share(loader: DataLoader, samples: int) -> bool:
    """As it is under a sampler that shards in a way of its own."""
    has_ranks = dist.is_initialized() and dist.get_world_size() > 1
    return has_ranks and loader._dataset_kind == _DatasetKind.Map and samples < 0.75 * len(loader.dataset)


def size_of(batch: Any) -> Size:
    shapes = list(shapes_of(batch).values())
    elements = sum(math.prod(shape) for shape in shapes)
    return Size(elements, max((math.prod(shape[1:]) for shape in shapes), default=0))


def shapes_of(value: Any, name: str = "") -> dict[str, list[int]]:
    """Each tensor by its name. Text and lists of numbers, which are collated later, count by their length."""
    if isinstance(value, Tensor) or (hasattr(value, "__array_interface__") and hasattr(value, "shape")):
        return {name or "batch": list(value.shape)}
    if isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], (int, float))):
        return {name or "batch": [1, len(value)]}
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, (list, tuple)):
        parts = list(enumerate(value))
    else:  # A dataclass, or a graph of PyTorch Geometric.
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        parts = [(field_name, getattr(value, field_name, None)) for field_name in names]
    shapes = {}
    for key, part in parts if name.count(".") < _DEEPEST else ():
        shapes.update(shapes_of(part, f"{name}.{key}" if name else str(key)))
    return shapes
