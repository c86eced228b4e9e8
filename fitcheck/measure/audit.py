"""Watches what really runs, and rejects a run that differs from its label: such a row would poison a calibration."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend

from fitcheck.spec.base import MIB
from fitcheck.spec.errors import FitcheckError
from fitcheck.workload import anatomy, quantization
from fitcheck.workload.blueprint import DTYPES, Blueprint
from fitcheck.workload.parallel import zero
from fitcheck.workload.patches import patch

_BACKENDS = {"Flash": "flash", "Efficient": "efficient", "Cudnn": "cudnn"}


class Observer:
    def __init__(self) -> None:
        self.backends: set[str] = set()
        self.activation_dtypes: set[torch.dtype] = set()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Allocates nothing, so it can watch the warm-up."""
        sdpa = nn.functional.scaled_dot_product_attention

        def watched_sdpa(*args: Any, **kwargs: Any) -> torch.Tensor:
            result = sdpa(*args, **kwargs)
            # The backward node names the kernel that ran. Without one, torch is asked what it chose.
            ran = (
                result.grad_fn.name()
                if result.grad_fn
                else SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name.title()
            )
            if result.grad_fn or not torch.is_autocast_enabled(result.device.type):
                self.backends.add(next((name for word, name in _BACKENDS.items() if word in ran), "math"))
            return result

        def note_dtype(_: nn.Module, __: Any, output: Any) -> None:
            self.activation_dtypes.add((output[0] if isinstance(output, tuple) else output).dtype)

        with ExitStack() as stack:
            stack.enter_context(patch("torch.nn.functional.scaled_dot_product_attention", watched_sdpa))
            if layers := anatomy.layer_stack(model):
                stack.callback(layers[1][-1].register_forward_hook(note_dtype).remove)
            yield


def dtype_names(dtypes: Iterable[torch.dtype]) -> str | None:
    return "+".join(sorted({str(dtype).removeprefix("torch.") for dtype in dtypes})) or None


def _own_part(parameter: nn.Parameter) -> torch.Tensor:
    """ZeRO-3 empties a parameter, and keeps this rank's partition beside it."""
    return anatomy.local(getattr(parameter, "ds_tensor", parameter))


def weight_breakdown(model: nn.Module) -> dict[str, float]:
    """In MiB, under the names of the older run files. Adapters count as fp32, as they do there."""
    sizes: Counter[str] = Counter(dict.fromkeys(("nf4_packed", "quant_scales", "unquantized_fp32", "other"), 0))
    for parameter in model.parameters():
        name = "unquantized_fp32" if parameter.dtype == torch.float32 else "other"
        if quantization.is_packed(parameter):
            name = "nf4_packed"
        sizes[name] += _own_part(parameter).nbytes
    scales = {id(scale): scale.nbytes for module in model.modules() for scale in anatomy.quantization_scales(module)}
    sizes["quant_scales"] = sum(scales.values())
    return {name: nbytes / MIB for name, nbytes in sizes.items()}


def audit(model: Any, blueprint: Blueprint, observer: Observer, state_dtypes: set[torch.dtype]) -> None:
    job, bnb = blueprint.job, blueprint.bnb_config
    sizes: Counter[torch.dtype] = Counter()
    for name, parameter in model.named_parameters():
        if "lora_" not in name and parameter.is_floating_point() and not quantization.is_packed(parameter):
            sizes[parameter.dtype] += _own_part(parameter).numel()
    allowed = {blueprint.dtype} | ({torch.float32} if bnb or (job.sharded and job.autocast != "off") else set())
    if job.zero_stage:
        allowed = {zero.dtype_of(job)}
    weights = [dtype for dtype, _ in sizes.most_common(1) if not blueprint.model.quantization]
    packed = any(type(module).__name__ in ("Linear4bit", "Linear8bitLt") for module in model.modules())
    attention = model.config.get_text_config()._attn_implementation
    mismatches = {
        f"the weights are {dtype_names(weights)}, not {job.precision}": not allowed.issuperset(weights),
        f"the weights are {'' if packed else 'not '}quantized": packed != (bnb is not None),
        f"attention is {attention}, not {job.attn_impl}": attention != job.attn_impl
        and (attention, job.attn_impl) != ("eager", "sdpa"),
        f"SDPA ran {' and '.join(sorted(observer.backends)) or 'nothing'}, not {job.sdpa_backend}": job.sdpa_backend
        != "auto"
        and observer.backends != {job.sdpa_backend},
        f"the optimizer's state is {dtype_names(state_dtypes)}, not {job.optimizer_dtype}": job.optimizer_dtype
        and state_dtypes
        and not job.loop_entry.under_trainer
        and not job.sharded
        and DTYPES[job.optimizer_dtype] not in state_dtypes,
    }
    for message, applies in mismatches.items():
        if applies:
            raise FitcheckError(
                f"the run is not what its label says: {message}. Change the options to match; nothing was saved."
            )
