"""The optional kernels of state-space and linear-attention layers: mamba-ssm, causal-conv1d and fla.

transformers declares each as a function with a PyTorch fallback. Without --fused-kernels the fallback is traced,
whatever is installed here; with it, the stand-in for that kernel.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.integrations import hub_kernels

from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.trace.standins.state_space import chunk_loop, token_loop
from fitcheck.trace.standins.state_space.kernels import STAND_INS
from fitcheck.workload.patches import ANY_MODEL, moved, patch

_DECORATOR = "use_kernel_func_from_hub_with_fallback"
_FOLDS = {"selective_scan_fn": token_loop.run_folded, "chunk_gated_delta_rule": chunk_loop.run_folded}
"""For the kernels whose fallback is a loop in Python, as long as the sequence."""


@contextmanager
def installed(machine: MetaMachine, model_modules: list[Any]) -> Iterator[None]:
    """The functions are found by their decorator, so one that transformers renames is still found."""
    if not hasattr(hub_kernels, _DECORATOR):
        raise moved("transformers", f"{hub_kernels.__name__}.{_DECORATOR}")
    with ExitStack() as stack:
        for module in model_modules:
            if _DECORATOR not in vars(module):
                continue
            declared = {name: found for name, value in vars(module).items() if (found := _declaration(value))}
            if not declared:
                raise moved("transformers", f"function under {_DECORATOR} in {module.__name__}")
            for name, (kernel, fallback) in declared.items():
                stack.enter_context(patch(f"{ANY_MODEL}.{name}", _instead(machine, kernel, fallback), module))
        yield


def _instead(machine: MetaMachine, kernel: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        facts, fused = machine.ledger.facts, machine.job.fused_kernels
        facts.state_space = facts.chunks = True
        if fused and kernel not in STAND_INS:
            raise moved("transformers", f"kernel that fitcheck knows in the place of {kernel}")
        if fused and (stand_in := STAND_INS[kernel]):
            facts.unmeasured = True
            return stand_in(machine.recorder, *args, **kwargs)
        if machine.takes_shortcuts and kernel in _FOLDS:
            return _FOLDS[kernel](machine.ledger, fallback, *args, **kwargs)
        return fallback(*args, **kwargs)

    return run


def _declaration(value: Any) -> tuple[str, Callable[..., Any]] | None:
    """The kernel's name and its PyTorch fallback, under transformers' and the kernels library's wrappers."""
    if isinstance(value, torch.nn.Module):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    while inspect.isfunction(value) and hasattr(value, "__wrapped__"):
        if "func_name" in value.__code__.co_freevars:
            return inspect.getclosurevars(value).nonlocals["func_name"], inspect.unwrap(value)
        value = value.__wrapped__
    return None
