"""DistributedDataParallel's gradient buckets. Its C++ reducer cannot run on meta."""

import sys

import torch
import torch.distributed as dist
from torch import nn

from fitcheck.trace.ledger import Entry, Ledger

_REBUILT_LIMITS = [1 << 20, 25 << 20]


def replicate(model: nn.Module, ledger: Ledger) -> nn.Module:
    """A second copy of every gradient: at first one flat bucket, from the second pass on buckets in backward order."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad][::-1]
    buckets: list[Entry] = []
    passes = 0

    def build(limits: list[int]) -> None:
        while buckets:
            ledger.free(buckets.pop())
        for indices in dist._compute_bucket_assignment_by_size(trainable, limits)[0]:
            buckets.append(ledger.allocate(sum(trainable[at].nbytes for at in indices), "DDP bucket", "gradient"))

    def before_forward(*_: object) -> None:
        nonlocal passes
        passes += torch.is_grad_enabled()
        if passes == 2 and torch.is_grad_enabled():
            build(_REBUILT_LIMITS)
        if ledger.phase == "forward" and not any(op.name.startswith("collective") for op in ledger.ops):
            ledger.note_op("collective allreduce", torch.uint8, 0, 2 * sum(bucket.nbytes for bucket in buckets))

    build([sys.maxsize])
    model.register_forward_pre_hook(before_forward)
    return model
