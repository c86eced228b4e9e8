"""What `profile` works on: an entry file, a module in memory, or a transformers job."""

import copy
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from fitcheck.spec.errors import FitcheckError, first_line
from fitcheck.workload.patches import patch

_PROVIDERS = ("model_provider", "input_provider", "iteration_provider")
NOT_THE_USERS = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    str(Path(__file__).parent.parent),
    "<frozen",
)


class Providers(NamedTuple):
    """The three functions of an entry file."""

    model: Callable[[], nn.Module]
    inputs: Callable[..., Any]
    iteration: Callable[[nn.Module], Callable[..., Any]]


class Subject(NamedTuple):
    name: str
    providers: Callable[[], Providers]
    """Called for each run, as an entry file may make tensors as it is imported."""

    def build(
        self, device: torch.device, batch_size: int | None, checkpointed: Sequence[str] = ()
    ) -> tuple[nn.Module, Callable[[], Any], int]:
        """The model on the device, a function that runs one step, and the batch size."""
        providers = self.providers()
        model = providers.model()
        if not isinstance(model, nn.Module):
            raise FitcheckError(f"model_provider() returned {type(model).__name__}. Return an nn.Module.")
        model.to(device)
        apply_checkpoints(model, checkpointed)
        default = getattr(providers.inputs, "__defaults__", None)
        size = batch_size or (default[0] if default and isinstance(default[0], int) else 1)
        made = providers.inputs(size)
        inputs = tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device), made if isinstance(made, tuple | list) else (made,)
        )
        return model, partial(providers.iteration(model), *inputs), size


def apply_checkpoints(model: nn.Module, names: Sequence[str]) -> None:
    for name in names:
        block = model.get_submodule(name)
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def from_file(path: Path) -> Subject:
    if not path.is_file():
        raise FitcheckError(f"cannot read {path}: no such file. Check the path.")

    def providers() -> Providers:
        folder = str(path.resolve().parent)
        if folder not in sys.path:
            sys.path.insert(0, folder)
        with patch("sys.argv", [str(path)]):
            defined = runpy.run_path(str(path), run_name="fitcheck_entry")
        found = [
            defined.get(name) or defined.get(f"skyline_{name}") or defined.get(f"deepview_{name}")
            for name in _PROVIDERS
        ]
        for name, function in zip(_PROVIDERS, found, strict=True):
            if not callable(function):
                raise FitcheckError(f"{path} does not define {name}(). An entry file needs {', '.join(_PROVIDERS)}.")
        return Providers(*found)  # type: ignore[arg-type]

    return Subject(str(path), providers)


def from_module(model: nn.Module, inputs: Any, iteration: Callable[[nn.Module], Callable[..., Any]] | None) -> Subject:
    """Works on copies. `inputs` is a tensor, a tuple or a dict of keywords, with the batch as the first dimension."""
    sizes = [len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    given = sizes[0] if sizes else 1

    def hollow_copy() -> nn.Module:
        """The parameters are made anew on the CPU, so that none of the user's is read, or copied on a GPU."""
        fresh = {
            id(parameter): nn.Parameter(
                torch.empty(parameter.shape, dtype=parameter.dtype).normal_(0, 0.02), parameter.requires_grad
            )
            for parameter in model.parameters()
            if parameter.is_floating_point()
        }
        return copy.deepcopy(model, fresh)

    def resized(batch_size: int = given) -> Any:
        rows = torch.arange(batch_size) % given
        found = tree_map_only(
            torch.Tensor,
            lambda tensor: (
                tensor.detach().cpu()[rows] if tensor.ndim and len(tensor) == given else tensor.detach().cpu()
            ),
            inputs,
        )
        return found if isinstance(found, tuple | list) else (found,)

    return Subject(type(model).__name__, lambda: Providers(hollow_copy, resized, iteration or _adamw_step))


def _adamw_step(model: nn.Module) -> Callable[..., None]:
    optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)

    def step(*inputs: Any) -> None:
        optimizer.zero_grad()
        outputs = model(**inputs[0]) if isinstance(inputs[0], dict) else model(*inputs)
        next(leaf for leaf in tree_leaves(outputs) if getattr(leaf, "requires_grad", False)).sum().backward()
        optimizer.step()

    return step


def users_line(frame: FrameType | None, inside: str | None = None) -> str:
    """The innermost line of the user's code, or of files whose path has `inside`."""
    while frame:
        file = frame.f_code.co_filename
        if (inside in file) if inside else not file.startswith(NOT_THE_USERS):
            return f"{file.replace(chr(92), '/').rpartition('/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@contextmanager
def showing_the_users_lines(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(NOT_THE_USERS)
        ]
        lines = [f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in frames[-10:]]
        if isinstance(error, SyntaxError):
            lines.append(f"{error.filename}:{error.lineno}: {(error.text or '').strip()}")
        failure = (
            error
            if isinstance(error, FitcheckError)
            else FitcheckError(f"{name} raised {type(error).__name__}: {first_line(error)}")
        )
        failure.details = tuple(lines)
        raise failure from (None if failure is error else error)
