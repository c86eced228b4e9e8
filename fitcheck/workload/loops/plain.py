"""A hand-written loop: zero_grad, forward, backward, step, with the outputs alive until the step ends."""

from typing import Any

from fitcheck.workload import batches
from fitcheck.workload.loops.loop import TrainingLoop


class Loop(TrainingLoop):
    def start(self) -> None:
        super().start()
        self.batch = self.to_device(self.host_batch(self.job.batch_size))
        self.outputs: Any = None

    def to_device(self, batch: batches.Batch) -> batches.Batch:
        """The ids are also the labels, as one tensor."""
        return batches.to_device(batch, self.machine.device, self.workload.blueprint.dtype, share=True)

    def step(self) -> None:
        self.updater.zero_grad()
        for last in self.micro_batches():
            with self.mode.gradient_sync(self.model, last):
                self.machine.mark("forward")
                self.outputs = self.forward(self.batch)
                self.backward(self.outputs.loss)
            if not last and not self.job.keep_outputs:
                self.outputs = None
        self.machine.mark("optimizer")
        self.updater.step(self.scaler, None)
        if not self.job.keep_outputs:
            self.outputs = None
