"""Which module, and which line of the user's code, the work at hand belongs to."""

import sys
from bisect import bisect_right
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fitcheck.workload.anatomy import plain_name
from fitcheck.workload.patches import current, patch

_next_node_number = torch.autograd._get_sequence_nr
_ACCUMULATOR_NUMBER = (1 << 64) - 1


class Scopes:
    """Autograd numbers its nodes as the forward pass makes them, so a node's number tells its module."""

    def __init__(self, locate: Callable[[FrameType | None], str] | None = None) -> None:
        self.names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self.stack: list[str] = []
        self._locate = locate
        self._numbers, self._places = [0], [("", "")]
        self._latest = ("", "")

    def name(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            self.names[module] = plain_name(name)

    def current(self) -> tuple[str, str] | None:
        """The module and line, or None outside the model."""
        if self.stack:
            if self._locate is None:
                return self.stack[-1], ""
            place = self.stack[-1], self._locate(sys._getframe(1))
            self._remember(place, _next_node_number() - 1)  # This operator's node exists already.
            return place
        node = torch._C._current_autograd_node()
        if node is None:
            if self._locate and torch.is_grad_enabled():
                self._remember(("", self._locate(sys._getframe(1))), _next_node_number() - 1)
            return None
        if (number := node._sequence_nr()) != _ACCUMULATOR_NUMBER:
            self._latest = self._places[bisect_right(self._numbers, number) - 1]
        return self._latest

    def line(self) -> str:
        return self._locate(sys._getframe(1)) if self._locate else ""

    def following_calls(self) -> AbstractContextManager[None]:
        call = current("torch.nn.Module._call_impl")

        def traced_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            name = self.names.get(module)
            if name is None:
                return call(module, *args, **kwargs)
            self.stack.append(name)
            self._remember((name, ""), _next_node_number())
            try:
                return call(module, *args, **kwargs)
            except Exception as error:
                vars(error).setdefault("fitcheck_module", name)
                raise
            finally:
                self.stack.pop()
                self._remember((self.stack[-1] if self.stack else "", ""), _next_node_number())

        return patch("torch.nn.Module._call_impl", traced_call)

    def _remember(self, place: tuple[str, str], number: int) -> None:
        if number >= self._numbers[-1] and place != self._places[-1]:
            self._numbers.append(number)
            self._places.append(place)
