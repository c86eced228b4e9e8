"""Pins SDPA to one backend."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import sdpa_attention

from fitcheck.workload.libraries import swap

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


@contextmanager
def sdpa_backend(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        if name != "auto":
            stack.enter_context(sdpa_kernel(_BACKENDS[name]))
        if name == "efficient":  # That kernel wants as many key heads as query heads.
            stack.enter_context(swap(sdpa_attention, "use_gqa_in_sdpa", lambda *_, **__: False))
        yield
