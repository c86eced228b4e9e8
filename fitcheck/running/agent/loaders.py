"""Feeds the largest batches to a training loop, and leads a hand-written loop on to its evaluation.

A loader counts as training's once a backward pass has run between two of its batches. Until then it is left alone,
since a loader that prepares data must give every sample once.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...nullgpu.calls import uncompiled
from . import batches, channel, steps
from .patches import around

_PREFETCHED_STEPS = 1
"""accelerate and Lightning fetch one batch ahead, so a batch may be used a step after it is given."""


@dataclass
class _Source:
    """What is known of the loaders of one data set."""

    dataset: Any
    """Held, so that no other can take its id."""
    backward_passes: int | None = None
    """When it last gave a batch."""
    trains: bool = False
    survey: batches.Survey | None = None
    given: list[batches.Size] = field(default_factory=list)
    """The sizes that it has given since the optimizer's state appeared."""
    turn: int = 0


@dataclass
class _State:
    sources: dict[int, _Source] = field(default_factory=dict)
    loaders: "weakref.WeakSet[DataLoader]" = field(default_factory=weakref.WeakSet)
    largest: tuple[batches.Size, dict[str, list[int]]] = (batches.Size(0, 0), {})
    repeating: bool = False
    """Within Trainer's evaluation, where every batch is the largest."""
    managed: bool = False
    """A trainer evaluates when it is told to, so its epoch need not be cut short."""
    epoch_cut: bool = False


_state = _State()


def watch() -> None:
    @around(DataLoader, "__init__")
    def create(initialize: Any, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
        initialize(loader, *args, **kwargs)
        _state.loaders.add(loader)

    @around(_BaseDataLoaderIter, "__init__")
    def iterate(initialize: Any, iterator: Any, loader: DataLoader) -> None:
        initialize(iterator, loader)
        iterator.fitcheck_loader = loader

    around(_BaseDataLoaderIter, "__next__")(uncompiled(_next_batch))


def _source_of(loader: DataLoader) -> _Source:
    """By data set, since accelerate and Lightning build loaders of their own over the user's."""
    return _state.sources.setdefault(id(loader.dataset), _Source(loader.dataset))


def _next_batch(fetch: Any, iterator: Any) -> Any:
    loader = iterator.fitcheck_loader
    source = _source_of(loader)
    if _state.repeating:
        return _largest_or_next(fetch, iterator, source)
    if not iterator._num_yielded:
        iterator.fitcheck_evaluates = _is_evaluation(source)
    if getattr(iterator, "fitcheck_evaluates", False):
        return _only_the_largest(fetch, iterator, source)
    is_resumed = iterator._num_yielded or not _others_than(source)
    source.trains |= bool(is_resumed) and source.backward_passes not in (None, steps.backward_passes())
    source.backward_passes = steps.backward_passes()
    if source.trains and _should_cut_epoch(source):
        _state.epoch_cut = True
        steps.cut_short()
        raise StopIteration
    batch = fetch(iterator)
    if source.trains and steps.done():
        batch = _largest_for_training(loader, source, batch)
    size = batches.size_of(batch)
    if size > _state.largest[0] and (source.trains or not steps.backward_passes()):
        _state.largest = (size, batches.shapes_of(batch))
    return batch


def _is_evaluation(source: _Source) -> bool:
    """Another loader than training's, once the epoch was cut for it, or where it is read without gradients."""
    beside_training = any(
        other is not source and other.backward_passes is not None for other in _state.sources.values()
    )
    without_gradients = beside_training and steps.backward_passes() > 0 and not torch.is_grad_enabled()
    return not source.trains and (_state.epoch_cut or without_gradients)


def _surveyed(loader: DataLoader, source: _Source) -> batches.Survey:
    if source.survey is None:
        channel.tell("progress", "looking through the data")
        source.survey = batches.survey(loader, channel.settings().look_ahead_seconds)
    return source.survey


def _largest_for_training(loader: DataLoader, source: _Source, own: Any) -> Any:
    largest = _surveyed(loader, source).largest
    if not largest or all(batches.size_of(own).covers(batches.size_of(batch)) for batch in largest):
        largest = [own]
    batch = largest[source.turn % len(largest)]
    source.turn += 1
    size = batches.size_of(batch)
    if not any(earlier.covers(size) for earlier in source.given):
        source.given.append(size)
        steps.require(1 + _PREFETCHED_STEPS)
    return batch if batch is own else copy.deepcopy(batch)  # A loop may take things out of its batch.


def _others_than(source: _Source) -> bool:
    """Whether there is a loader that might be evaluation's."""
    return any(_source_of(loader) is not source and not _source_of(loader).trains for loader in list(_state.loaders))


def _should_cut_epoch(source: _Source) -> bool:
    return not _state.managed and not _state.epoch_cut and steps.done() >= steps.wanted() and _others_than(source)


def _largest_or_next(fetch: Any, iterator: Any, source: _Source) -> Any:
    largest = _surveyed(iterator.fitcheck_loader, source).largest
    return copy.deepcopy(largest[0]) if largest else fetch(iterator)


def _only_the_largest(fetch: Any, iterator: Any, source: _Source) -> Any:
    if iterator._num_yielded:
        if not _state.epoch_cut:  # A loop that fetches ahead has yet to run the batch.
            steps.end_evaluation()
        raise StopIteration
    steps.begin_evaluation()
    steps.cut_short()
    batch = _largest_or_next(fetch, iterator, source)
    iterator._num_yielded = 1
    return batch


def leave_evaluation_to_trainer() -> None:
    _state.managed = True


@contextmanager
def repeating_the_largest() -> Iterator[None]:
    _state.repeating = True
    try:
        yield
    finally:
        _state.repeating = False


def summary() -> dict[str, Any]:
    surveys = [source.survey for source in _state.sources.values() if source.trains and source.survey]
    data = [(it.seen, it.total, it.complete, it.sizes_vary, it.failure) for it in surveys]
    return {"largest_batch": _state.largest[1], "data": data, "has_other_loader": _state.epoch_cut}
