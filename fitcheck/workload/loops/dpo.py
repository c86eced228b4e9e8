"""DPOTrainer: chosen and rejected share a batch, and the reference runs while the policy's graph is alive."""

from contextlib import nullcontext
from typing import Any

import torch

from fitcheck.workload import batches
from fitcheck.workload.blueprint import DTYPES
from fitcheck.workload.loops import sft

_BETA = 0.1
"""DPOConfig's default. It changes no size."""
_PARTS = 64
"""Axolotl's kernel needs no temporary. torch's logsumexp does, so it is given a small part of the rows at a time."""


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
            by_token = _SelectiveLogSoftmax.apply(logits[:, :-1].flatten(0, 1), targets.flatten(0, 1))
            return by_token.view(targets.shape).sum((1, 2)), logits
        logits = logits.float()
        return logits[:, :-1].log_softmax(-1).gather(-1, targets).squeeze(-1).sum(1), logits

    def predict(self, batch: batches.Batch) -> None:
        self.compute_loss(batch)


class _SelectiveLogSoftmax(torch.autograd.Function):
    """As Axolotl's kernel: it keeps the flattened logits, and its backward pass makes their gradient and no more."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(logits, targets)
        normalizers = torch.cat([part.logsumexp(-1, keepdim=True) for part in logits.tensor_split(_PARTS)])
        return logits.gather(-1, targets) - normalizers

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, targets = context.saved_tensors
        return logits.softmax(-1).mul_(-grad).scatter_add_(-1, targets, grad), None
