"""Sets a Recorder up, makes meta pass for a GPU, and puts everything back afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils._device
from torch._C import DispatchKey
from torch.utils._pytree import tree_map_only

import fitcheck.trace.kernels  # noqa: F401 - registers the rules
from fitcheck.spec.errors import FitcheckError, Unsupported, first_line
from fitcheck.trace import rules
from fitcheck.trace.autocast import autocast_on_meta, operator_named
from fitcheck.trace.recorder import Recorder
from fitcheck.workload.libraries import without_collector
from fitcheck.workload.patches import current, patch


@contextmanager
def recording(recorder: Recorder, model_modules: list[Any]) -> Iterator[None]:
    """`model_modules` are the Python modules that define the model."""
    with ExitStack() as stack:
        for context in (
            without_collector(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            patch("torch.cuda.is_available", lambda: False),  # So that a machine with a GPU gets the same answer.
            patch("torch.cuda._initialized", False),
            patch("torch.accelerator.is_available", lambda: False),
            patch("torch.distributions.Distribution._validate_args", False),  # There are no values to validate.
            _composites(recorder),
            _literals(),
            _storage_resizes(recorder),
            autocast_on_meta(recorder.target, model_modules),
            recorder.scopes.following_calls(),
        ):
            stack.enter_context(context)
        _offer_fast_optimizers(stack, recorder.target.on_gpu)
        torch.default_generator.manual_seed(0)
        with recorder:
            yield


@contextmanager
def naming_failures(what: str, way_out: str = "") -> Iterator[None]:
    """Whatever goes wrong inside the libraries becomes one line that names the operator or the module."""
    try:
        yield
    except FitcheckError:
        raise
    except Exception as error:
        operator, module = vars(error).get("fitcheck_operator"), vars(error).get("fitcheck_module")
        where = (f" at {operator}" if operator else "") + (f" in {module}" if module else "")
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Unsupported(f"cannot trace {what}{where}: {f'{way_out} ({cause})' if way_out else cause}") from error


@contextmanager
def _composites(recorder: Recorder) -> Iterator[None]:
    def kernel(op: Any, rule: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = rule(recorder, *args, **kwargs)
            if result is NotImplemented:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return result

        return run

    library = torch.library.Library("aten", "IMPL", "AutogradMeta")
    try:
        for (on_gpu, name), rule in rules.COMPOSITES.items():
            if on_gpu == recorder.target.on_gpu:
                library.impl(name, kernel(operator_named(name), rule))
        yield
    finally:
        library._destroy()


@contextmanager
def _literals() -> Iterator[None]:
    """torch.tensor([...], device="meta") drops its data before any mode sees it, so it goes by way of the CPU."""

    def by_way_of_cpu(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def run(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
            if device is None or torch.device(device).type != "meta" or isinstance(data, torch.Tensor):
                return make(data, *args, device=device, **kwargs)
            wants_grad = kwargs.pop("requires_grad", False)
            if isinstance(data, list | tuple) and data and isinstance(data[0], torch.Tensor | list | tuple):
                data = tree_map_only(torch.Tensor, torch.Tensor.cpu, data)  # It reads these past the modes too.
            return make(data, *args, device="cpu", **kwargs).to(device).requires_grad_(wants_grad)

        return run

    torch.utils._device._device_constructors()  # It caches torch's functions at first use, and must not cache ours.
    with patch("torch.tensor", by_way_of_cpu(torch.tensor)), patch("torch.as_tensor", by_way_of_cpu(torch.as_tensor)):
        yield


def _storage_resizes(recorder: Recorder) -> Any:
    resize = torch.UntypedStorage.resize_

    def traced(storage: torch.UntypedStorage, nbytes: int) -> Any:
        recorder.ledger.resize(storage, nbytes)
        return resize(storage, nbytes)

    return patch("torch.UntypedStorage.resize_", traced)


def _offer_fast_optimizers(stack: ExitStack, on_gpu: bool) -> None:
    """Optimizers and clipping default to their foreach kernels on a GPU. Fused ones exist for the CPU too."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        for kind in ("fused", "foreach") if on_gpu else ("fused",):
            name = f"{module}._get_{kind}_kernels_supported_devices"
            devices = [*current(name)(), "meta"]
            stack.enter_context(patch(name, devices.copy))
