"""transformers finds FlashAttention-2 installed. It has the shapes of SDPA's flash kernel."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fitcheck.spec.errors import Unsupported
from fitcheck.trace.kernels.attention import FusedAttention, Kernel
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.workload.patches import ANY_MODEL, current, patch

_CHECK = "transformers.PreTrainedModel._check_and_adjust_attn_implementation"


@contextmanager
def installed(machine: MetaMachine, model_modules: list[Any]) -> Iterator[None]:
    recorder, check = machine.recorder, current(_CHECK)

    def accept(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation != "flash_attention_2":
            return str(check(model, attn_implementation, *args, **kwargs))
        if not (model._supports_flash_attn or getattr(model, "_supports_flash_attn_2", False)):
            raise Unsupported(f"{type(model).__name__} does not support FlashAttention-2. Use --attn-impl sdpa.")
        return attn_implementation

    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: object, **settings: Any) -> Tensor:
        inputs = [tensor.to(settings.get("target_dtype") or tensor.dtype) for tensor in (query, key, value)]
        if inputs[0].dtype == torch.float32:
            raise Unsupported("FlashAttention-2 needs 16-bit inputs. Add --autocast bf16, or change --precision.")
        if query.shape[-1] > 256:
            raise Unsupported("FlashAttention-2 takes head sizes up to 256. Use --attn-impl sdpa.")
        if mask is not None:  # Padding is gathered out before the kernel, and scattered back in after it.
            inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        heads_first = [tensor.transpose(1, 2) for tensor in inputs]
        kernel = Kernel("flash", settings.get("is_causal", True))
        output = FusedAttention.apply(recorder, kernel, *heads_first, None).transpose(1, 2)
        return output if mask is None else output.clone()

    with ExitStack() as stack:
        stack.enter_context(patch(_CHECK, accept))
        stack.enter_context(patch("transformers.integrations.flash_attention._flash_attention_forward", forward))
        for module in model_modules:
            if hasattr(module, "_flash_attention_forward"):  # A few models import it and call it themselves.
                stack.enter_context(patch(f"{ANY_MODEL}._flash_attention_forward", forward, module))
        yield
