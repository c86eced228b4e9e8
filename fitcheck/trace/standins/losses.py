"""Losses that never hold all the logits: Liger's, Cut Cross Entropy, and TRL's chunked log-probabilities."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fitcheck.trace.recorder import Recorder
from fitcheck.trace.standins.fused import Fused
from fitcheck.workload.machine import HeadLoss

_TRL_TILE = (4096, 32768)
_TRL_RUNNING_STATISTICS = 11


def head_loss(recorder: Recorder, name: str) -> HeadLoss:
    recorder.ledger.facts["chunks"] = True
    return partial({"liger": _Liger.apply, "cce": _cut_cross_entropy, "chunked": _Chunked.apply}[name], recorder)


def _compute_dtype(hidden: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else hidden.dtype


def _flops(hidden: Tensor, weight: Tensor) -> int:
    return int(2 * hidden.numel() * len(weight))


class _Liger(torch.autograd.Function):
    """Works out the gradients during the forward pass, from chunks of logits about as large as the hidden states."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        (tokens, width), vocabulary, dtype = hidden.shape, len(weight), _compute_dtype(hidden)
        chunk = min(tokens, 1 << (-(-tokens // -(-vocabulary // width)) - 1).bit_length())
        trains_head = ctx.needs_input_grad[2]
        with recorder.kernel("liger loss", dtype, (2 + trains_head) * _flops(hidden, weight), weight.nbytes):
            ctx.save_for_backward(torch.empty_like(hidden), torch.empty_like(weight) if trains_head else None)
            held = [
                hidden.new_empty(tokens, dtype=torch.float32),
                weight.to(dtype),
                hidden.new_empty(chunk, vocabulary, dtype=dtype),
            ]
            if trains_head and recorder.target.capability < (
                8,
                0,
            ):  # No accumulating matmul: a product and its fp32 copy.
                torch.empty_like(weight, dtype=dtype).float()
            return held[0].sum()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.saved_tensors, None


def _cut_cross_entropy(recorder: Recorder, hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    """Logits exist only in on-chip tiles. It keeps a float for each token, and one for each word, which it sorts."""
    dtype = torch.bfloat16 if _compute_dtype(hidden) == torch.float32 else _compute_dtype(hidden)
    kept = 4 * (len(hidden) + len(weight))
    loss = partial(torch.empty, (), device="meta")
    kernel = Fused("cut cross entropy", loss, kept, backward_bytes=12 * len(weight), flops=_flops(hidden, weight))
    return kernel(recorder, hidden.to(dtype), weight.to(dtype))


class _Chunked(torch.autograd.Function):
    """One tile of logits, made again in the backward pass, whose gradients accumulate in fp32."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        ctx.recorder, ctx.dtype = recorder, _compute_dtype(hidden)
        with recorder.kernel("chunked loss", ctx.dtype, _flops(hidden, weight), weight.nbytes):
            statistics = [hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(_TRL_RUNNING_STATISTICS)]
            _tile(hidden, weight, ctx.dtype, 1)
            ctx.save_for_backward(hidden, weight, targets, *statistics[:3])
            return statistics[3]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors[:2], ctx.needs_input_grad[1:3]
        with ctx.recorder.kernel(
            "chunked loss backward", ctx.dtype, (1 + sum(needed)) * _flops(*inputs), inputs[1].nbytes
        ):
            sums = [
                it.new_empty(it.shape, dtype=torch.float32) if need else None
                for it, need in zip(inputs, needed, strict=True)
            ]
            held = _tile(inputs[0], inputs[1], ctx.dtype, 2)
            del held[2:-1]
            grads = [None if total is None else total.to(it.dtype) for total, it in zip(sums, inputs, strict=True)]
        return None, *grads, None


def _tile(hidden: Tensor, weight: Tensor, dtype: torch.dtype, weight_slices: int) -> list[Tensor]:
    """The tile, and the slices that are cast for it. In the backward pass, two slices overlap."""
    rows, columns = _TRL_TILE
    starts = range(0, len(weight), columns)[:weight_slices]
    tile = hidden.new_empty(min(len(hidden), rows), columns, dtype=dtype)
    return [tile, hidden[:rows].to(dtype), *(weight[start : start + columns].to(dtype) for start in starts)]
