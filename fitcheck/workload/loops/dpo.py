"""DPOTrainer: chosen and rejected share a batch, and the reference runs while the policy's graph is alive."""

from contextlib import nullcontext
from typing import Any

import torch

from fitcheck.workload import batches
from fitcheck.workload.blueprint import DTYPES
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

    def prepare_adapters(self, model: Any) -> None:
        if self.job.dpo_logits != "log-softmax":  # LLaMA-Factory passes over TRL's set-up.
            super().prepare_adapters(model)

    def prepare_reference(self, model: Any) -> None:
        """LLaMA-Factory upcasts only what it trains."""
        if self.job.dpo_logits == "log-softmax" and self.job.autocast != "off":
            model.to(DTYPES[self.job.autocast])

    def compute_loss(self, batch: batches.Batch) -> torch.Tensor:
        policy, _logits_kept_for_metrics = self._score(batch, None)
        reference: Any = self.workload.reference
        with torch.no_grad(), nullcontext() if reference else self.workload.adapted.disable_adapter():
            baseline, _reference_logits = self._score(batch, reference)
        chosen, rejected = (policy - baseline).chunk(2)
        return -torch.nn.functional.logsigmoid(_BETA * (chosen - rejected)).mean()

    def _score(self, batch: batches.Batch, model: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each row's log-probability, and the logits if any are made."""
        if self.job.dpo_logits == "none":
            return self.forward(batch, model).logits, None
        logits = self.forward({name: value for name, value in batch.items() if name != "labels"}, model).logits
        targets = batch["labels"][:, 1:].unsqueeze(-1)
        if self.job.dpo_logits == "selective":
            return _selective_log_softmax(logits[:, :-1], targets).sum(1), logits
        logits = logits.float()
        return logits[:, :-1].log_softmax(-1).gather(-1, targets).squeeze(-1).sum(1), logits

    def predict(self, batch: batches.Batch) -> None:
        self.compute_loss(batch)


def _selective_log_softmax(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Row by row, as the TRL that Axolotl pins: by logsumexp in fp32, and by log_softmax in 16 bits."""
    if logits.dtype == torch.float32:
        return logits.gather(-1, targets).squeeze(-1) - torch.stack([row.logsumexp(-1) for row in logits])
    rows = [row.log_softmax(-1).gather(-1, wanted) for row, wanted in zip(logits, targets, strict=True)]
    return torch.stack(rows).squeeze(-1)
