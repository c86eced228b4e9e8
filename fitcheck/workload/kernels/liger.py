"""Liger's fused loss, and its kernels for the layers."""

from functools import partial
from typing import Any

from fitcheck.workload.kernels.head_loss import HeadLoss, fuse_head
from fitcheck.workload.kernels.library import KernelLibrary
from fitcheck.workload.machine import Machine, has_stand_in


class Library(KernelLibrary):
    def apply(self, model: Any) -> None:
        if self.job.liger_kernels:
            patch_layers(self.machine, model)
        if self.job.loss == "liger":
            fuse_head(model, head_loss(self.machine))


@has_stand_in
def patch_layers(machine: Machine, model: Any) -> None:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model=model, fused_linear_cross_entropy=False)


@has_stand_in
def head_loss(machine: Machine) -> HeadLoss:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return partial(liger_fused_linear_cross_entropy, reduction="sum")
