"""Sets a caller's torch settings aside, since the job that is asked about runs in a process of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_ATTENTION_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.CUDNN_ATTENTION,
]
_AUTOCAST_DTYPES = {"cpu": torch.bfloat16, "cuda": torch.float16}


@contextmanager
def torch_defaults() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(_ATTENTION_KERNELS))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # Naming a default device slows every call of torch.
            stack.enter_context(torch.device("cpu"))
        for device, dtype in _AUTOCAST_DTYPES.items():
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, False)
            torch.set_autocast_dtype(device, dtype)
        yield
