"""transformers' Trainer: only the loss outlives the forward pass, and gradients are clipped."""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fitcheck.workload import batches
from fitcheck.workload.loops.loop import TrainingLoop


class Loop(TrainingLoop):
    def start(self) -> None:
        super().start()
        self.collated = self.host_batch(self.job.batch_size)

    def step(self) -> None:
        # Trainer fetches all the batches of a step first, and drops the last step's only then.
        fetched = [self.to_device(self.collated) for _ in self.micro_batches()]
        waiting = self.job.grad_accum - len(fetched)
        self.fetched = fetched, [value.new_empty(waiting, *value.shape) for value in fetched[0].values()]
        for batch, last in zip(fetched, self.micro_batches(), strict=True):
            with self.mode.gradient_sync(self.model, last):
                self.machine.mark("forward")
                self.backward(self.compute_loss(batch))
        self.machine.mark("optimizer")
        self.updater.step(self.scaler, partial(self.mode.clip, self.model))
        self.updater.zero_grad()

    def forward(self, batch: batches.Batch, model: Any = None) -> Any:
        outputs = super().forward(batch, model)
        if not self.autocast:
            return outputs
        return tree_map_only(torch.Tensor, _in_fp32, outputs)  # accelerate converts whatever the model returns.

    def compute_loss(self, batch: batches.Batch) -> torch.Tensor:
        return self.forward(batch).loss


def _in_fp32(value: torch.Tensor) -> torch.Tensor:
    return value.float() if value.is_floating_point() else value
