"""The registries of what a device does that the meta device does not. The recorder knows no operator by name."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fitcheck.workload.patches import moved

Rule = TypeVar("Rule", bound=Callable[..., Any])
Table = dict[tuple[bool, str], Callable[..., Any]]
"""Keyed by (on a GPU, operator name)."""

SCRATCH: Table = {}
BODIES: Table = {}
COMPOSITES: Table = {}

FOREACH, COLLECTIVES = "aten._foreach", "c10d"
"""Names for a whole family of operators."""
_LOADED_LATER = {"bitsandbytes": "bitsandbytes", "fsdp": "torch"}
"""Namespaces whose operators exist only once something has been imported, and the library of each."""


def name_of(op: torch._ops.OpOverload) -> str:
    """`aten.add`, for every overload of it."""
    return str(op.overloadpacket)


def check_namespace(namespace: str) -> None:
    """For the rules that could not be checked when they were registered."""
    for _, name in (*SCRATCH, *BODIES):
        if name.startswith(f"{namespace}."):
            _check(name, _LOADED_LATER[namespace])


def _check(name: str, library: str) -> None:
    found: Any = torch.ops
    for part in name.split("."):
        if (found := getattr(found, part, None)) is None:
            raise moved(library, f"operator {name}")


def _registry(table: Table, prefix: str = "") -> Callable[..., Callable[[Rule], Rule]]:
    def register(*names: str, gpu: bool = True, cpu: bool = False) -> Callable[[Rule], Rule]:
        devices = [on_gpu for on_gpu, wanted in ((True, gpu), (False, cpu)) if wanted]

        def add(rule: Rule) -> Rule:
            for name in names:
                if name not in (FOREACH, COLLECTIVES) and name.partition(".")[0] not in _LOADED_LATER:
                    _check(prefix + name, "torch")
                for on_gpu in devices:
                    if (on_gpu, name) in table:
                        raise ValueError(f"{name} has a rule already: {table[on_gpu, name].__name__}.")
                    table[on_gpu, name] = rule
            return rule

        return add

    return register


scratch = _registry(SCRATCH)
"""A kernel's own temporaries: a function of the operator's arguments that returns their sizes in bytes."""

body = _registry(BODIES)
"""An operator that allocates as some Python code does. The function gets the recorder, then the arguments, and may
return NotImplemented to let the operator run as usual."""

composite = _registry(COMPOSITES, prefix="aten.")
"""An operator that chooses other operators by device, above autograd. Named with its overload; called as a body is."""
