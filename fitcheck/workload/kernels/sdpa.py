"""Pins SDPA to one backend."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.nn.attention import SDPBackend, sdpa_kernel

from fitcheck.workload.kernels.library import KernelLibrary
from fitcheck.workload.patches import patch

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


class Library(KernelLibrary):
    @contextmanager
    def during_step(self) -> Iterator[None]:
        name = self.job.sdpa_backend
        with ExitStack() as stack:
            if name != "auto":
                stack.enter_context(sdpa_kernel(BACKENDS[name]))
            if name == "efficient":  # That kernel wants as many key heads as query heads.
                switch = "transformers.integrations.sdpa_attention.use_gqa_in_sdpa"
                stack.enter_context(patch(switch, lambda *_, **__: False))
            yield
