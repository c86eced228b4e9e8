"""DistributedDataParallel. On one card it wraps nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from fitcheck.workload.machine import Machine, has_stand_in
from fitcheck.workload.parallel.mode import ParallelMode


class Mode(ParallelMode):
    def distribute(self, model: nn.Module) -> nn.Module:
        job = self.job
        if job.num_gpus > 1 and any(parameter.requires_grad for parameter in model.parameters()):
            # Trainer has DDP search for unused parameters, except when it checkpoints a model that has no adapters.
            finds_unused = job.loop_entry.under_trainer and not (job.no_lora and job.grad_checkpoint)
            model = replicate(self.machine, model, finds_unused)
        self.machine.adopt(model)
        return model

    @contextmanager
    def gradient_sync(self, model: Any, enabled: bool) -> Iterator[None]:
        skips = not enabled and isinstance(model, nn.parallel.DistributedDataParallel)
        with model.no_sync() if skips else nullcontext():
            yield


@has_stand_in
def replicate(machine: Machine, model: nn.Module, finds_unused: bool) -> nn.Module:
    # gloo's threads would free the broadcast's copies unseen by the CPU probe. All ranks load the same weights.
    syncs = machine.target.on_gpu
    return nn.parallel.DistributedDataParallel(
        model, init_sync=syncs, broadcast_buffers=syncs, find_unused_parameters=finds_unused
    )
