"""TRL's chunked log-probabilities."""

from typing import Any

import torch

from fitcheck.workload.kernels.head_loss import HeadLoss, fuse_head
from fitcheck.workload.kernels.library import KernelLibrary
from fitcheck.workload.machine import Machine, has_stand_in


class Library(KernelLibrary):
    def apply(self, model: Any) -> None:
        if self.machine.target.on_gpu:
            fuse_head(model, head_loss(self.machine), gathers_rows=True)
        else:  # Without Triton it is plain PyTorch, which can be traced.
            fuse_head(model, _as_trl_calls_it)


@has_stand_in
def head_loss(machine: Machine) -> HeadLoss:
    return _as_trl_calls_it


def _as_trl_calls_it(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    outputs = ("log_probs", "entropy", "is_top1")
    settings = (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, outputs, None, None)
    return -ChunkedLogProbFunction.apply(hidden, weight, None, targets, *settings)[0]
