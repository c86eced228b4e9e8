"""Liger's fused experts, which gather, multiply and combine a layer's tokens in a few Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from fitcheck.spec.base import MIB
from fitcheck.trace.recorder import Recorder

_CACHE_FLUSH_BYTES = 256 * MIB


class Tuner:
    """At a kernel's first launch Triton times its variants, and flushes the GPU's cache with a buffer as it does."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._tuned: set[str] = set()

    def launch(self, kernel: str) -> None:
        if kernel not in self._tuned:
            self._tuned.add(kernel)
            self.recorder.hold_briefly("Triton autotuning", [_CACHE_FLUSH_BYTES])


def experts(tuner: Tuner, module: Any, hidden: Tensor, _: Tensor, scores: Tensor) -> Tensor:
    rows, scores = hidden.view(-1, hidden.shape[-1]), scores.view(-1, scores.shape[-1])
    return _Experts.apply(tuner, rows, module.gate_up_proj, module.down_proj, scores).view(hidden.shape)


class _Experts(torch.autograd.Function):
    """Keeps the gate and up projections of each pair of token and expert, and three indices for each."""

    @staticmethod
    def forward(ctx: Any, tuner: Tuner, rows: Tensor, gate_up: Tensor, down: Tensor, scores: Tensor) -> Tensor:
        pairs, (_, width, inner) = scores.numel(), down.shape
        ctx.tuner, ctx.flops = tuner, 6 * pairs * width * inner
        with tuner.recorder.kernel("liger experts", rows.dtype, ctx.flops, gate_up.nbytes + down.nbytes):
            indices = [rows.new_empty(pairs, dtype=torch.int32) for _ in range(3)]
            projected, held = rows.new_empty(pairs, 2 * inner), [rows.new_empty(pairs, inner)]
            tuner.launch("up")
            held.append(rows.new_empty(pairs, width))
            tuner.launch("down")
            output = torch.empty_like(rows)
            tuner.launch("combine")
        ctx.save_for_backward(rows, gate_up, down, projected, scores, *indices)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """It works out the gradients of all the experts' weights, even where they are frozen."""
        rows, gate_up, down, projected, scores, *_ = ctx.saved_tensors
        tuner, pairs = ctx.tuner, scores.numel()
        with tuner.recorder.kernel("liger experts backward", grad.dtype, 2 * ctx.flops, gate_up.nbytes + down.nbytes):
            held = [torch.empty_like(projected), grad.new_empty(pairs, down.shape[2])]
            of_scores = grad.new_empty(scores.shape)
            tuner.launch("down backward")
            of_down = torch.empty_like(down)
            tuner.launch("down weights")
            held.append(grad.new_empty(pairs, rows.shape[1]))
            tuner.launch("up backward")
            of_rows, of_gate_up = torch.empty_like(rows), torch.empty_like(gate_up)
            tuner.launch("up weights")
        return None, of_rows, of_gate_up, of_down, of_scores
