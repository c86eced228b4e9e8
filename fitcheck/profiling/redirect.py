"""Sends code that asks for "cuda" to another device, so that an entry file runs unchanged where there is no GPU."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fitcheck.profiling.subject import NOT_THE_USERS
from fitcheck.workload.patches import patch


class _Redirect(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0].to(self.device)
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            args = tuple(map(self._instead, args))
        if "device" in kwargs and function is not torch.device:
            kwargs = kwargs | {"device": self._instead(kwargs["device"])}
        return function(*args, **kwargs)

    def _instead(self, value: Any) -> Any:
        return self.device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


@contextmanager
def cuda_means(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        yield
        return

    def is_available() -> bool:
        """True for the user's code, so that it takes its GPU path; the libraries must not believe it."""
        return not sys._getframe(1).f_code.co_filename.startswith(NOT_THE_USERS)

    with ExitStack() as stack:
        stack.enter_context(patch("torch.cuda.is_available", is_available))
        for name in ("synchronize", "empty_cache", "set_device"):
            stack.enter_context(patch(f"torch.cuda.{name}", lambda *_, **__: None))
        # Moving to meta would otherwise make new parameters, and untie the tied ones.
        stack.callback(
            torch.__future__.set_swap_module_params_on_conversion,
            torch.__future__.get_swap_module_params_on_conversion(),
        )
        torch.__future__.set_swap_module_params_on_conversion(device.type == "meta")
        stack.enter_context(_Redirect(device))
        yield
