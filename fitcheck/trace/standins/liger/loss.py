"""Liger's fused linear cross entropy."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fitcheck.spec.arithmetic import ceil_div
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.standins.losses import compute_dtype, matmul_flops, pieces
from fitcheck.workload.kernels.head_loss import HeadLoss


def head_loss(machine: MetaMachine) -> HeadLoss:
    machine.ledger.facts.chunks = True
    return partial(_Liger.apply, machine.recorder)


class _Liger(torch.autograd.Function):
    """Works out the gradients during the forward pass, from chunks of logits about as large as the hidden states."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        (tokens, width), vocabulary, dtype = hidden.shape, len(weight), compute_dtype(hidden)
        chunk = min(tokens, 1 << (ceil_div(tokens, ceil_div(vocabulary, width)) - 1).bit_length())
        trains, trains_head = hidden.requires_grad, hidden.requires_grad and weight.requires_grad
        with recorder.kernel(
            "liger loss", dtype, (1 + trains + trains_head) * matmul_flops(hidden, weight), weight.nbytes
        ):
            ctx.save_for_backward(torch.empty_like(hidden), torch.empty_like(weight) if trains_head else None)
            losses = hidden.new_empty(tokens, dtype=torch.float32)
            # With nothing to cast, all chunks share one buffer. Otherwise autocast casts the head for each matmul.
            buffer = hidden.new_empty(chunk, vocabulary) if hidden.dtype == weight.dtype == dtype else None
            for rows in pieces(hidden, chunk):
                logits = rows @ weight.t() if buffer is None else torch.mm(rows, weight.t(), out=buffer[: len(rows)])
                if trains and buffer is None:
                    torch.matmul(logits, weight)
                accumulates_in_place = recorder.target.capability >= (8, 0) and dtype != torch.float32
                if trains_head and accumulates_in_place:
                    rows.to(dtype)
                elif trains_head:
                    torch.mm(logits.t(), rows).float()
                del logits
            return losses.sum()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.saved_tensors, None
