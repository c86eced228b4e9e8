"""TRL's DPOTrainer: chosen and rejected share a batch, and the reference runs while the policy's graph is alive."""

from contextlib import nullcontext
from typing import Any

import torch

from fitcheck.workload import batches
from fitcheck.workload.loops import sft

_BETA = 0.1
"""DPOConfig's default. It changes no size."""


class Loop(sft.Loop):
    rows_for_each_sample = 2
    keeps_dropout = False

    @property
    def needs_reference(self) -> bool:
        """With adapters, the reference is the model with its adapters off."""
        return self.job.no_lora

    def compute_loss(self, batch: batches.Batch) -> torch.Tensor:
        policy = self.forward(batch).logits
        reference: Any = self.workload.reference
        with torch.no_grad(), nullcontext() if reference else self.workload.adapted.disable_adapter():
            baseline = self.forward(batch, reference).logits
        chosen, rejected = (policy - baseline).chunk(2)
        return -torch.nn.functional.logsigmoid(_BETA * (chosen - rejected)).mean()

    def predict(self, batch: batches.Batch) -> None:
        self.compute_loss(batch)
