"""Sends the hidden states straight into a loss that never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

HeadLoss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From hidden states, the head's weight and targets, to losses whose sum is the batch's."""


def fuse_head(model: Any, head_loss: HeadLoss, gathers_rows: bool = False) -> None:
    """With labels, the model's output then has the loss, and in place of the logits each row's log-probability.

    `gathers_rows` copies the labelled positions out first, as TRL does on a GPU.
    """
    with_logits: Callable[..., Any] = model.forward

    def forward(labels: torch.Tensor | None = None, **inputs: Any) -> Any:
        if labels is None:
            return with_logits(**inputs)
        hidden = model.base_model(**inputs)[0][:, :-1]
        targets = labels[:, 1:]
        weight = model.get_output_embeddings().weight
        if hasattr(weight, "full_tensor"):  # Under FSDP2 the head is still sharded, unless it shares the norm's unit.
            weight = weight.full_tensor()
        if gathers_rows:
            labelled = targets != -100
            losses = head_loss(hidden[labelled], weight, targets[labelled])
            losses = losses.new_zeros(labelled.shape).masked_scatter(labelled, losses)
        else:
            losses = head_loss(hidden.reshape(-1, hidden.shape[-1]), weight, targets.clamp(min=0).reshape(-1))
        by_row = -losses.view(targets.shape).sum(1) if losses.ndim else None
        return CausalLMOutput(loss=losses.sum() / targets.numel(), logits=by_row)

    model.forward = forward
