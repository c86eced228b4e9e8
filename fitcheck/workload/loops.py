"""The training loops. Each keeps alive exactly what the loop that it stands for does."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from fitcheck.spec.job import MOST_BATCHES_RUN
from fitcheck.workload import batches, checkpointing, parallel
from fitcheck.workload.blueprint import DTYPES

if TYPE_CHECKING:
    from fitcheck.workload.training import Workload

_EVAL_BATCHES_RUN = 4


class PlainLoop:
    """zero_grad, forward, backward, step, with the outputs alive until the step ends."""

    rows_for_each_sample = 1

    def __init__(self, workload: Workload) -> None:
        self.workload, self.job, self.machine = workload, workload.job, workload.machine
        self.model, self.updater = workload.model, workload.updater
        self.host_batch = workload.host_batch(self.job.batch_size * self.rows_for_each_sample)
        if self.job.loop == "plain":  # It moves its one batch once.
            self.batch, self.host_batch = self.to_device(self.host_batch), {}
        self.autocast = None if self.job.zero_stage else DTYPES.get(self.job.autocast)
        # A scale of 1 cannot overflow, so no step is skipped.
        self.scaler = torch.amp.GradScaler(
            self.machine.device.type, init_scale=1.0, enabled=self.autocast == torch.float16 and not self.job.sharded
        )
        self.outputs: Any = None

    def step(self) -> None:
        self.updater.zero_grad()
        for last in self.micro_batches():
            with parallel.gradient_sync(self.model, last):
                self.machine.mark("forward")
                self.outputs = self.forward(self.batch)
                self.backward(self.outputs.loss)
            if not last and not self.job.keep_outputs:
                self.outputs = None
        self.machine.mark("optimizer")
        self.updater.step(self.scaler, None)
        if not self.job.keep_outputs:
            self.outputs = None

    def micro_batches(self) -> list[bool]:
        """For each batch that runs, whether it is the last."""
        return [False] * (min(self.job.grad_accum, MOST_BATCHES_RUN) - 1) + [True]

    def to_device(self, batch: batches.Batch) -> batches.Batch:
        return batches.to_device(batch, self.machine.device, self.workload.blueprint.dtype, self.job.loop == "plain")

    def forward(self, batch: batches.Batch, model: Any = None) -> Any:
        offloads = self.job.offload_activations and torch.is_grad_enabled()
        with (
            torch.autocast(self.machine.device.type, self.autocast) if self.autocast else nullcontext(),
            checkpointing.offloading_activations(self.machine) if offloads else nullcontext(),
        ):
            return (model or self.model)(**batch)

    def backward(self, loss: torch.Tensor) -> None:
        self.machine.mark("backward")
        loss = loss.mean() if loss.ndim else loss
        if self.job.zero_stage:
            self.model.backward(loss)
        else:
            self.scaler.scale(loss).backward()

    def predict(self, batch: batches.Batch) -> torch.Tensor | None:
        """One evaluation batch; its logits if they are gathered."""
        outputs = self.forward(batch)
        if not self.job.eval_samples:
            return None
        if self.workload.loss != "standard":  # A fused loss yields no logits, so they take a pass of their own.
            outputs = self.forward({name: value for name, value in batch.items() if name != "labels"})
        return outputs.logits

    @torch.no_grad()
    def evaluate(self, rows: int) -> None:
        """As Trainer: with compute_metrics, each batch's logits are concatenated to all earlier ones, on the GPU."""
        self.model.eval()
        host_batch = self.workload.host_batch(rows * self.rows_for_each_sample)
        count = -(-(self.job.eval_samples or 1) // (rows * self.job.data_parallel))
        gathered = logits = None
        for index in range(min(count, _EVAL_BATCHES_RUN)):
            logits = self.predict(self.to_device(host_batch))
            if logits is None:
                continue
            if self.job.data_parallel > 1:
                logits = logits.repeat_interleave(self.job.data_parallel, dim=0)
            if index == 2 and count > _EVAL_BATCHES_RUN:  # Skip to the last two batches.
                gathered = None
                gathered = logits.new_zeros((count - 2) * len(logits), *logits.shape[1:])
            gathered = logits if gathered is None else torch.cat((gathered, logits))
        self.model.train()


class TrainerLoop(PlainLoop):
    """transformers' Trainer, and SFTTrainer: only the loss outlives the forward pass, and gradients are clipped."""

    def step(self) -> None:
        # Trainer fetches all the batches of a step first, and drops the last step's only then.
        fetched = [self.to_device(self.host_batch) for _ in self.micro_batches()]
        waiting = self.job.grad_accum - len(fetched)
        self.fetched = fetched, [value.new_empty(waiting, *value.shape) for value in fetched[0].values()]
        for batch, last in zip(fetched, self.micro_batches(), strict=True):
            with parallel.gradient_sync(self.model, last):
                self.machine.mark("forward")
                self.backward(self.compute_loss(batch))
        self.machine.mark("optimizer")
        self.updater.step(self.scaler, self._clip)
        self.updater.zero_grad()

    def forward(self, batch: batches.Batch, model: Any = None) -> Any:
        outputs = super().forward(batch, model)
        if self.autocast:  # accelerate converts whatever the model returns to fp32.
            return tree_map_only(
                torch.Tensor, lambda value: value.float() if value.is_floating_point() else value, outputs
            )
        return outputs

    def compute_loss(self, batch: batches.Batch) -> torch.Tensor:
        return self.forward(batch).loss

    def _clip(self, parameters: list[torch.Tensor]) -> None:
        if self.job.parallel == "fsdp":
            self.model.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)


class DpoLoop(TrainerLoop):
    """DPOTrainer: chosen and rejected share a batch, and the reference runs while the policy's graph is alive."""

    rows_for_each_sample = 2

    def compute_loss(self, batch: batches.Batch) -> torch.Tensor:
        policy = self.forward(batch).logits
        reference = self.workload.reference
        with torch.no_grad(), nullcontext() if reference else self.workload.adapted.disable_adapter():
            baseline = self.forward(batch, reference).logits
        chosen, rejected = (policy - baseline).chunk(2)
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    def predict(self, batch: batches.Batch) -> None:
        self.compute_loss(batch)


LOOPS = {"plain": PlainLoop, "trainer": TrainerLoop, "sft": TrainerLoop, "dpo": DpoLoop}
