"""Cut Cross Entropy."""

from typing import Any

import torch

from fitcheck.workload.kernels.head_loss import HeadLoss, fuse_head
from fitcheck.workload.kernels.library import KernelLibrary
from fitcheck.workload.machine import Machine, has_stand_in


class Library(KernelLibrary):
    def apply(self, model: Any) -> None:
        kernel = head_loss(self.machine)

        def in_16_bits(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            dtype = torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype
            return kernel(hidden.to(dtype), weight.to(dtype), targets)

        fuse_head(model, in_16_bits)


@has_stand_in
def head_loss(machine: Machine) -> HeadLoss:
    from cut_cross_entropy import linear_cross_entropy

    return lambda hidden, weight, targets: linear_cross_entropy(hidden, weight, targets, reduction="sum")
