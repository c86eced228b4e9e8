"""Losses that never hold all the logits: Liger's, Cut Cross Entropy, and TRL's chunked log-probabilities."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fitcheck.trace.kernels.chips import ceil_div
from fitcheck.trace.recorder import Recorder
from fitcheck.workload.machine import HeadLoss

_TRL_TOKENS, _TRL_WORDS = 4096, 32768
_TRL_RUNNING_STATISTICS = 11


def head_loss(recorder: Recorder, name: str) -> HeadLoss:
    recorder.ledger.facts["chunks"] = True
    return partial({"liger": _Liger.apply, "cce": _cut_cross_entropy, "chunked": _Chunked.apply}[name], recorder)


def _compute_dtype(hidden: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else hidden.dtype


def _flops(hidden: Tensor, weight: Tensor) -> int:
    return int(2 * hidden.numel() * len(weight))


def _pieces(tensor: Tensor, rows: int) -> list[Tensor]:
    """The first two and the last of a loop over pieces. The others allocate as the second does."""
    starts = range(0, len(tensor), rows)
    return [tensor[start : start + rows] for start in sorted({*starts[:2], *starts[-1:]})]


class _Liger(torch.autograd.Function):
    """Works out the gradients during the forward pass, from chunks of logits about as large as the hidden states."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
        (tokens, width), vocabulary, dtype = hidden.shape, len(weight), _compute_dtype(hidden)
        chunk = min(tokens, 1 << (ceil_div(tokens, ceil_div(vocabulary, width)) - 1).bit_length())
        trains, trains_head = hidden.requires_grad, hidden.requires_grad and weight.requires_grad
        with recorder.kernel("liger loss", dtype, (1 + trains + trains_head) * _flops(hidden, weight), weight.nbytes):
            ctx.save_for_backward(torch.empty_like(hidden), torch.empty_like(weight) if trains_head else None)
            losses = hidden.new_empty(tokens, dtype=torch.float32)
            # With nothing to cast, all chunks share one buffer. Otherwise autocast casts the head for each matmul.
            buffer = hidden.new_empty(chunk, vocabulary) if hidden.dtype == weight.dtype == dtype else None
            for rows in _pieces(hidden, chunk):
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


def _cut_cross_entropy(recorder: Recorder, hidden: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    dtype = torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype
    return _CutCrossEntropy.apply(recorder, hidden.to(dtype), weight.to(dtype))


class _CutCrossEntropy(torch.autograd.Function):
    """Logits exist only in on-chip tiles. It keeps a float for each token, and one for each word, which it sorts."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.recorder = recorder
        with recorder.kernel("cut cross entropy", hidden.dtype, _flops(hidden, weight), weight.nbytes):
            for_tokens, for_words = (it.new_empty(len(it), dtype=torch.float32) for it in (hidden, weight))
            ctx.save_for_backward(hidden, weight, for_tokens, for_words)
            return for_tokens.sum()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, _, for_words = ctx.saved_tensors
        with ctx.recorder.kernel("cut cross entropy backward", hidden.dtype, 2 * _flops(hidden, weight), weight.nbytes):
            order = for_words.argsort().int()
            grads = torch.empty_like(hidden), torch.empty_like(weight) if weight.requires_grad else None
            del order
        return None, *grads


class _Chunked(torch.autograd.Function):
    """One tile of logits, made again in the backward pass, whose gradients accumulate in fp32."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        ctx.recorder, ctx.dtype = recorder, _compute_dtype(hidden)
        with recorder.kernel("chunked loss", ctx.dtype, _flops(hidden, weight), weight.nbytes):
            statistics = [hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(_TRL_RUNNING_STATISTICS)]
            tile = hidden.new_empty(min(len(hidden), _TRL_TOKENS), _TRL_WORDS, dtype=ctx.dtype)
            for rows in _pieces(hidden, _TRL_TOKENS):
                cast_rows = rows.to(ctx.dtype)
                for words in _pieces(weight, _TRL_WORDS):
                    torch.mm(cast_rows, words.to(ctx.dtype).t(), out=tile[: len(rows), : len(words)])
            ctx.save_for_backward(hidden, weight, targets, *statistics[:3])
            return statistics[3]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = inputs = ctx.saved_tensors[:2]
        needed = ctx.needs_input_grad[1:3]
        flops = (1 + sum(needed)) * _flops(hidden, weight)
        with ctx.recorder.kernel("chunked loss backward", ctx.dtype, flops, weight.nbytes):
            sums = [
                it.new_empty(it.shape, dtype=torch.float32) if need else None
                for it, need in zip(inputs, needed, strict=True)
            ]
            tile = hidden.new_empty(min(len(hidden), _TRL_TOKENS), _TRL_WORDS, dtype=ctx.dtype)
            for rows in _pieces(hidden, _TRL_TOKENS):
                cast_rows = rows.to(ctx.dtype)  # Each cast is made while the one before it is still alive.
                for words in _pieces(weight, _TRL_WORDS):
                    cast_words = words.to(ctx.dtype)
                    torch.mm(cast_rows, cast_words.t(), out=tile[: len(rows), : len(words)])
            grads = [None if total is None else total.to(it.dtype) for total, it in zip(sums, inputs, strict=True)]
        return None, *grads, None
