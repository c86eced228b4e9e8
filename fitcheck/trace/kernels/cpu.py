"""What torch's CPU kernels allocate for themselves. The CPU twin needs these to check the tracer against real runs."""

from typing import Any

import torch
from torch import Tensor

from fitcheck.trace.rules import scratch


@scratch("aten.add", "aten.sub", "aten.mul", "aten.div", "aten.addcdiv_", gpu=False, cpu=True)
def mixed_dtypes(first: Any, *others: Any, **_: object) -> list[int]:
    """The CPU converts operands to their common dtype first; CUDA converts as it reads."""
    common = torch.result_type(first, others[0])
    return [it.numel() * common.itemsize for it in (first, *others) if isinstance(it, Tensor) and it.dtype != common]
