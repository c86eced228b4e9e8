"""Tells stage 3's Fetcher when each module's forward and backward passes begin and end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fitcheck.trace.standins.zero.fetching import Fetcher, Unit
from fitcheck.workload.patches import patch

_FETCHED_WHOLE = ("MixtralSparseMoeBlock", "Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock")
"""DeepSpeed's default leaf modules: ranks route differently, and must still gather in the same order."""


def is_fetched_whole(module: nn.Module) -> bool:
    return type(module).__name__ in _FETCHED_WHOLE


def install(model: nn.Module, fetcher: Fetcher) -> None:
    running: list[Unit] = []

    def start_pass(*_: object) -> None:
        running.clear()  # A recomputation stops in the middle of a module.
        fetcher.start_pass()

    def on_read(parameter: nn.Parameter) -> None:
        """A parameter that is read outside its module is gathered at once, and belongs to the reader from then on."""
        if running and not _in_backward() and fetcher.gatherer.is_absent(parameter):
            if all(parameter is not known for known in running[-1].parameters):
                running[-1].own.append(parameter)
            fetcher.gatherer.gather_now(parameter)

    model.register_forward_pre_hook(start_pass)
    _hook_tree(model, fetcher, running, set())
    model.register_forward_hook(lambda *_: running.clear())
    for module in model.modules():
        module._parameters = _WatchedParameters(module._parameters, on_read)


def linear_that_saves_the_parameter() -> AbstractContextManager[None]:
    """torch's linear saves a transposed view, which would keep every gathered weight alive. DeepSpeed replaces it."""
    return patch("torch.nn.functional.linear", lambda input, weight, bias=None: _Linear.apply(input, weight, bias))


def _hook_tree(module: nn.Module, fetcher: Fetcher, running: list[Unit], hooked: set[nn.Module]) -> None:
    if module in hooked:
        return
    hooked.add(module)
    whole = is_fetched_whole(module)
    for child in () if whole else module.children():
        _hook_tree(child, fetcher, running, hooked)
    nested = dict.fromkeys(parameter for child in module.children() for parameter in child.parameters())
    unit = Unit(list(module.parameters(recurse=False)), list(nested), whole)
    awaited_gradients = 0

    def watch_input(tensor: Tensor) -> Tensor:
        nonlocal awaited_gradients
        awaited_gradients += tensor.requires_grad
        return _OnGradient.apply(tensor, after_input_gradient)

    def after_input_gradient() -> None:
        nonlocal awaited_gradients
        awaited_gradients -= 1
        if not awaited_gradients:
            fetcher.release(unit, backward=True)

    def watch_output(tensor: Tensor) -> Tensor:
        return _OnGradient.apply(tensor, lambda: fetcher.fetch(unit, backward=True))

    def before_forward(_: nn.Module, inputs: Any) -> Any:
        nonlocal awaited_gradients
        running.append(unit)
        fetcher.fetch(unit, recomputing=_in_backward())
        awaited_gradients = 0
        return _map_tensors(watch_input, inputs)

    def after_forward(_: nn.Module, __: Any, output: Any) -> Any:
        running.pop()
        fetcher.release(unit)
        return _map_tensors(watch_output, output)

    module.register_forward_pre_hook(before_forward)
    module.register_forward_hook(after_forward)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        items = [_map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        for key in value:
            value[key] = _map_tensors(change, value[key])
    return value


class _WatchedParameters(dict[str, Any]):
    def __init__(self, parameters: dict[str, Any], on_read: Callable[[nn.Parameter], None]) -> None:
        super().__init__(parameters)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if parameter is not None:
            self._on_read(parameter)
        return parameter


class _OnGradient(torch.autograd.Function):
    """The identity, which calls back when its gradient arrives."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, callback: Callable[[], None]) -> Tensor:
        ctx.callback = callback
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.callback()
        return gradient, None


class _Linear(torch.autograd.Function):
    """It saves its input even when the weight is frozen, which torch's own does not."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        result = features @ weight.T
        return result if bias is None else result.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        for_features, for_weight, for_bias = ctx.needs_input_grad
        width, inputs = weight.shape
        return (
            gradient @ weight if for_features else None,
            gradient.reshape(-1, width).T @ features.reshape(-1, inputs) if for_weight else None,
            gradient.reshape(-1, width).sum(0) if for_bias else None,
        )
