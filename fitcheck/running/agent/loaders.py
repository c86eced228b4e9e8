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
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...nullgpu.calls import uncompiled
from . import batches, channel, steps
from .evaluation import Evaluation
from .patches import around

_PREFETCHED_STEPS = 1
"""accelerate and Lightning fetch one batch ahead, so a batch may be used a step after it is given."""


@dataclass
class _Source:
    """What is known of a loader, and of those that accelerate or Lightning build over it."""

    dataset: Any
    """Held, so that no other can take its id."""
    backward_passes: int | None = None
    """When it last gave a batch. None if it has given none."""
    trains: bool = False
    survey: batches.Survey | None = None
    given: list[batches.Size] = field(default_factory=list)
    """The sizes that it has given since the optimizer's state appeared."""
    turn: int = 0
    most: batches.Size = batches.NOTHING
    """The largest that it has given."""
    used: batches.Size = batches.NOTHING
    """The largest that the steps can have used."""
    used_shapes: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class _State:
    sources: dict[tuple[Any, ...], _Source] = field(default_factory=dict)
    loaders: "weakref.WeakSet[DataLoader]" = field(default_factory=weakref.WeakSet)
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
        iterator.fitcheck_loader, iterator.fitcheck_evaluation = loader, None

    around(_BaseDataLoaderIter, "__next__")(uncompiled(_next_batch))


def _source_of(loader: DataLoader) -> _Source:
    """Training and evaluation may share a data set, and differ in their samples or their batch size."""
    batching = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    subset = getattr(getattr(batching, "sampler", None), "indices", None)
    key = (id(loader.dataset), getattr(batching, "batch_size", None), id(subset))
    return _state.sources.setdefault(key, _Source(loader.dataset))


def _next_batch(fetch: Any, iterator: Any) -> Any:
    loader = iterator.fitcheck_loader
    source = _source_of(loader)
    if _state.repeating:
        largest = _surveyed(loader).largest
        return copy.deepcopy(largest[0]) if largest else fetch(iterator)
    if not iterator._num_yielded:
        iterator.fitcheck_evaluation = Evaluation(_surveyed(loader)) if _is_evaluation(source) else None
    if iterator.fitcheck_evaluation is not None:
        source.backward_passes = steps.backward_passes()
        return iterator.fitcheck_evaluation.next_batch(lambda: fetch(iterator))
    return _for_training(fetch, iterator, source)


def _is_evaluation(source: _Source) -> bool:
    """Another loader than training's, once the epoch was cut for it, or where it is read without gradients."""
    beside_training = any(
        other is not source and other.backward_passes is not None for other in _state.sources.values()
    )
    without_gradients = beside_training and steps.backward_passes() > 0 and not torch.is_grad_enabled()
    return not source.trains and (_state.epoch_cut or without_gradients)


def _for_training(fetch: Any, iterator: Any, source: _Source) -> Any:
    steps.end_evaluation()
    # With no other loader, a new iterator counts too: some loops call next(iter(loader)) at every step.
    if source.backward_passes not in (None, steps.backward_passes()):
        source.trains |= bool(iterator._num_yielded) or not _others_than(source)
    source.backward_passes = steps.backward_passes()
    has_enough = steps.done() >= steps.wanted()
    if source.trains and has_enough and not _state.managed and not _state.epoch_cut and _others_than(source):
        _state.epoch_cut = True
        steps.cut_short("epoch")
        raise StopIteration
    try:
        batch = fetch(iterator)
    except StopIteration:
        if not _was_drained(iterator.fitcheck_loader, source) or has_enough:
            raise
        batch = None
    if source.trains and steps.done():
        batch = _largest_in_place_of(batch, _surveyed(iterator.fitcheck_loader).largest, source)
    size = batches.size_of(batch)
    source.most = max(source.most, size)
    if size > source.used and (source.trains or iterator._num_yielded <= steps.wanted()):
        source.used, source.used_shapes = size, batches.shapes_of(batch)
    return batch


def _was_drained(loader: DataLoader, source: _Source) -> bool:
    """A stream may be readable only once, and then looking through it has used it up."""
    return isinstance(loader.dataset, IterableDataset) and source.survey is not None and bool(source.survey.largest)


def _surveyed(loader: DataLoader) -> batches.Survey:
    source = _source_of(loader)
    if source.survey is None:
        channel.tell("progress", "looking through the data")
        source.survey = batches.survey(loader, channel.settings().look_ahead_seconds)
    return source.survey


def _largest_in_place_of(own: Any, largest: list[Any], source: _Source) -> Any:
    if all(batches.size_of(own).covers(batches.size_of(batch)) for batch in largest):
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
    others = (_source_of(loader) for loader in list(_state.loaders))
    return any(other is not source and not other.trains for other in others)


def leave_evaluation_to_trainer() -> None:
    _state.managed = True


@contextmanager
def repeating_the_largest() -> Iterator[None]:
    _state.repeating = True
    try:
        yield
    finally:
        _state.repeating = False


def summary(was_stopped: bool) -> dict[str, Any]:
    surveys = [source.survey for source in _state.sources.values() if source.trains and source.survey]
    data = [(survey.seen, survey.total, survey.complete, survey.sizes_vary, survey.failure) for survey in surveys]
    return {"largest_batch": _fullest().used_shapes, "data": data, "unread": _unread() if was_stopped else None}


def _fullest() -> _Source:
    """Of training's loaders, or of all if none is known to be training's."""
    sources = _state.sources.values()
    return max(sources, key=lambda source: (source.trains, source.used), default=_Source(None))


def _unread() -> float | None:
    """How many times as costly as training's largest batch are those that it never came to. None if there are none.

    They are in loaders that were never read, or only before training began, as by a first evaluation or `list(loader)`.
    """
    trained, sources = _fullest().used, list(_state.sources.values())
    if _state.managed or not trained.elements:
        return None
    has_training_loader = any(source.trains for source in sources)
    not_reached = (None, 0) if has_training_loader else (None,)
    unread = [loader for loader in list(_state.loaders) if _source_of(loader).backward_passes in not_reached]
    sizes = [batches.size_of(batch) for loader in unread for batch in _surveyed(loader).largest]
    if not has_training_loader:
        sizes += [source.most for source in sources if not trained.covers(source.most)]
    costs = (size.elements / trained.elements * max(1, size.length / trained.length) for size in sizes)
    return max(costs, default=1 if unread else None)
