"""The registries of what a device does that the meta device does not. The recorder knows no operator by name."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Rule = TypeVar("Rule", bound=Callable[..., Any])
Table = dict[tuple[bool, str], Callable[..., Any]]
"""Keyed by (on a GPU, operator name)."""

SCRATCH: Table = {}
BODIES: Table = {}
COMPOSITES: Table = {}


def name_of(op: torch._ops.OpOverload) -> str:
    """`aten.add`, for every overload of it."""
    return str(op.overloadpacket)


def _registry(table: Table) -> Callable[..., Callable[[Rule], Rule]]:
    def register(*names: str, gpu: bool = True, cpu: bool = False) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            table.update(
                {(on_gpu, name): rule for name in names for on_gpu in (True, False) if (gpu if on_gpu else cpu)}
            )
            return rule

        return add

    return register


scratch = _registry(SCRATCH)
"""A kernel's own temporaries: a function of the operator's arguments that returns their sizes in bytes."""

body = _registry(BODIES)
"""An operator that allocates as some Python code does. The function gets the recorder, then the arguments, and may
return NotImplemented to let the operator run as usual."""

composite = _registry(COMPOSITES)
"""An operator that chooses other operators by device, above autograd. Named with its overload; called as a body is."""
