"""Counts optimizer steps, marks the phases of each, and says when there have been enough.

An optimizer's step counts once for each run of backward passes before it. So accumulation counts as one step, and so
do DeepSpeed's sub-groups, while a step that a gradient scaler skips counts as none.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ...nullgpu.calls import uncompiled
from . import afterwards, channel, history
from .patches import around

_PATIENCE_STEPS = 10
"""How many more steps one optimizer may take while another, such as a GAN's generator, has yet to take its own."""
_MOST_STEPS_WITHOUT_BACKWARD = 200
"""Older DeepSpeed steps once for each sub-group as it starts. Past this, the loop is not going to train."""


@dataclass
class _Count:
    steps: int = 0
    backward_passes: int = 0
    """At its last step."""


@dataclass
class _State:
    counts: "weakref.WeakKeyDictionary[Optimizer, _Count]" = field(default_factory=weakref.WeakKeyDictionary)
    all_counts: list[_Count] = field(default_factory=list)
    """Those of the optimizers that are gone, too."""
    backward_passes: int = 0
    depth: int = 0
    """Reentrant checkpointing runs one backward pass inside another."""
    marks: list[tuple[list[int], str, str]] = field(default_factory=list)
    """The position on each card, the phase that begins there, and the user's line that began it."""
    step_times: list[float] = field(default_factory=list)
    least_steps: int = 0
    is_cut: bool = False
    steps_without_backward: int = 0
    when_enough: Callable[[], None] = lambda: None


_state = _State()


def watch(when_enough: Callable[[], None]) -> None:
    _state.when_enough = when_enough

    @around(Optimizer, "__init__")
    def create(initialize: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        _count_of(optimizer)

    @around(torch.autograd, "_engine_run_backward")
    @uncompiled
    def backward(run: Any, *args: Any, **kwargs: Any) -> Any:
        # torch.autograd.grad counts only where it is all that an optimizer has, and not while torch.compile traces.
        is_training = kwargs.get("accumulate_grad") or (
            _state.steps_without_backward and not torch.compiler.is_compiling()
        )
        if _state.depth or not is_training or not torch.cuda.is_initialized():
            return run(*args, **kwargs)
        # What follows the last step, such as an average of the weights, has run by the time of the next backward pass.
        if _has_enough():
            stop()
        _begin_backward()
        try:
            return run(*args, **kwargs)
        finally:
            _end_backward()

    register_optimizer_step_post_hook(uncompiled(_stepped))


def _count_of(optimizer: Optimizer) -> _Count:
    if optimizer not in _state.counts:
        _state.counts[optimizer] = _Count()
        _state.all_counts.append(_state.counts[optimizer])
    return _state.counts[optimizer]


@uncompiled
def _mark(label: str, line: str = "") -> None:
    _state.marks.append((history.positions(), label, line))


@uncompiled
def _begin_backward() -> None:
    history.drain_if_long()
    _state.backward_passes += 1
    _state.depth += 1
    _mark("backward", history.site_of_caller().line)
    channel.tell("progress", f"step {done() + 1}")


@uncompiled
def _end_backward() -> None:
    """The phase that follows is a forward pass, unless an optimizer turns out to step in it."""
    _state.depth -= 1
    stepped_inside = any(count.backward_passes == _state.backward_passes for count in _state.all_counts)
    if stepped_inside or not _state.all_counts:
        _mark("step")
    _mark("forward")


def _stepped(optimizer: Optimizer, *_: Any) -> None:
    count, before = _count_of(optimizer), done()
    if not _state.backward_passes and torch.cuda.is_initialized():
        _state.steps_without_backward += 1
        if _state.steps_without_backward > _MOST_STEPS_WITHOUT_BACKWARD:
            stop()
    if count.backward_passes < _state.backward_passes:
        count.steps, count.backward_passes = count.steps + 1, _state.backward_passes
    if done() > before and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if done() == 1 and dist.is_initialized() and dist.get_backend() == "nccl":
            # NCCL would hold DDP's first bucket until its watchdog happens to wake.
            dist.group.WORLD._wait_for_pending_works()
        _state.step_times.append(time.perf_counter())
    labels = [label for _, label, _ in _state.marks[-3:]]
    if labels[-2:] == ["backward", "forward"]:
        _state.marks[-1] = (_state.marks[-1][0], "optimizer", "")
    elif labels == ["optimizer", "step", "forward"]:  # A further optimizer or sub-group of the same step.
        del _state.marks[-2:]
    else:
        return
    _mark("step")
    _mark("forward")


def done() -> int:
    """A loop with no optimizer updates its weights by hand, after each backward pass."""
    return max((count.steps for count in _state.all_counts), default=_state.backward_passes)


def stop() -> None:
    _state.when_enough()


def cut_short(what: str) -> None:
    """An epoch, an evaluation or training is ended early. What the command does next may fail."""
    channel.tell("cut", what)
    if what != "evaluation" and not _state.is_cut:
        _state.is_cut = True
        afterwards.limit(stop)


def is_cut() -> bool:
    """Whether training was ended early, and the command let go on."""
    return _state.is_cut


def wanted() -> int:
    return max(channel.settings().steps, _state.least_steps)


def require(more_steps: int) -> None:
    _state.least_steps = max(_state.least_steps, done() + more_steps)


@uncompiled
def _has_enough() -> bool:
    slowest = min((count.steps for count in _state.counts.values()), default=done())
    return slowest >= wanted() or done() >= wanted() + _PATIENCE_STEPS


def begin_evaluation() -> None:
    _mark("eval")
    channel.tell("progress", "evaluating")


def end_evaluation() -> None:
    if _state.marks and _state.marks[-1][1] == "eval":
        _mark("forward")


@contextmanager
def evaluation() -> Iterator[None]:
    begin_evaluation()
    try:
        yield
    finally:
        end_evaluation()


def backward_passes() -> int:
    return _state.backward_passes


def marks() -> list[tuple[list[int], str, str]]:
    return _state.marks


def optimizers() -> list[Optimizer]:
    return list(_state.counts)


def idle_parameters() -> int:
    """How many are in optimizers that have yet to step."""
    idle = (optimizer for optimizer, count in _state.counts.items() if not count.steps)
    return sum(
        parameter.numel() for optimizer in idle for group in optimizer.param_groups for parameter in group["params"]
    )


def optimizer_counts() -> list[int]:
    """The steps of each optimizer that is alive or has stepped. One that was made and dropped is of no interest."""
    alive = {id(count) for count in _state.counts.values()}
    counts = [count.steps for count in _state.all_counts if count.steps or id(count) in alive]
    if _state.all_counts and not counts:
        return [0]
    return counts


def last_step_seconds() -> float | None:
    """The shortest, since another may include the look through the data or an evaluation."""
    times = _state.step_times
    return min((later - earlier for earlier, later in pairwise(times)), default=None)
