"""bitsandbytes' CUDA kernels, in the order in which they allocate."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fitcheck.replay.tape import PAGED
from fitcheck.spec.arithmetic import ceil_div
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.rules import body, check_namespace
from fitcheck.workload.patches import current, patch_all, swap

_ALWAYS_FUSED_ROWS = 4
OUTLIER_SHARE = 0.01
"""Of the columns of int8's inputs. LLM.int8() reports about 0.1%."""


def _scales(values: Tensor, blocksize: int) -> Tensor:
    return values.new_empty(ceil_div(values.numel(), blocksize), dtype=torch.float32)


@body("bitsandbytes.quantize_4bit", cpu=True)
def quantize_4bit(recorder: Recorder, weight: Tensor, blocksize: int, _: str, storage: torch.dtype) -> Any:
    with recorder:
        scales = _scales(weight, blocksize)
        return weight.new_empty((weight.numel() + 1) // (2 * storage.itemsize), 1, dtype=storage), scales


@body("bitsandbytes.quantize_blockwise", cpu=True)
def quantize_blockwise(recorder: Recorder, values: Tensor, _: Tensor, blocksize: int) -> Any:
    with recorder:
        scales = _scales(values, blocksize)
        return torch.empty_like(values, dtype=torch.uint8), scales


@body("bitsandbytes.gemm_4bit", cpu=True)
def matmul_4bit(
    recorder: Recorder,
    rows: Tensor,
    packed: Tensor,
    shape: list[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    """The whole weight is dequantized for the call. Only a few rows at a time are sure to get the fused kernel."""
    with recorder:
        if rows.numel() <= _ALWAYS_FUSED_ROWS * rows.shape[-1]:
            with recorder.kernel("gemm_4bit", rows.dtype, 2 * rows.numel() * shape[0], packed.nbytes):
                return rows.new_empty(*rows.shape[:-1], shape[0])
        with recorder.kernel(
            "dequantize_4bit", rows.dtype, traffic=packed.nbytes + shape[0] * shape[1] * rows.itemsize
        ):
            scales = [] if absmax_8bit is None else [torch.empty_like(absmax_8bit, dtype=torch.float32) for _ in "ab"]
            weight = rows.new_empty(shape)
        result = torch.nn.functional.linear(rows, weight, bias)
        del scales
        return result


@body("bitsandbytes.int8_vectorwise_quant", cpu=True)
def quantize_rows(recorder: Recorder, rows: Tensor, threshold: float = 0.0) -> Any:
    """With a threshold it also finds the outlier columns, through the absolute values and a mask."""
    with recorder:
        scales = rows.new_empty(rows.numel() // rows.shape[-1], dtype=torch.float32)
        packed = torch.empty_like(rows, dtype=torch.int8)
        if not threshold:
            return packed, scales, None
        recorder.ledger.assumptions.append(f"{OUTLIER_SHARE:.0%} of the columns of int8's inputs are outliers.")
        recorder.ledger.facts.reads_data = True
        outliers = rows.abs() >= threshold
        return packed, scales, outliers.new_empty(int(rows.shape[-1] * OUTLIER_SHARE) + 1, dtype=torch.long)


@body("bitsandbytes.int8_scaled_mm", cpu=True)
def matmul_int8(
    recorder: Recorder,
    rows: Tensor,
    weight: Tensor,
    _: Tensor,
    __: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The product is int32, is scaled into fp16, and only then converted."""
    with recorder, recorder.kernel("int8_matmul", torch.half, 2 * rows.numel() * len(weight), weight.nbytes):
        product = rows.new_empty(*rows.shape[:-1], len(weight), dtype=torch.int32)
        return torch.empty_like(product, dtype=torch.half).to(dtype or torch.half)


@body("bitsandbytes.int8_mixed_scaled_mm", cpu=True)
def matmul_int8_with_outliers(
    recorder: Recorder,
    rows: Tensor,
    packed: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    scales: Tensor,
    columns: Tensor,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outlier columns are multiplied in 16 bits and added, out of place."""
    with recorder:
        outliers = rows.new_empty(len(rows), len(columns))
        their_weights = (weight.new_empty(len(weight), len(columns)) * scales.view(-1, 1) / 127).to(rows.dtype).t()
    product = matmul_int8(recorder, packed, weight, row_scales, scales, bias, rows.dtype)
    with recorder:
        return product.addmm(outliers, their_weights), outliers


@body("bitsandbytes.optimizer_update_32bit", "bitsandbytes.optimizer_update_8bit_blockwise", cpu=True)
def optimizer_update(
    recorder: Recorder, _: str, gradient: Tensor, parameter: Tensor, state: Tensor, *__: object, **___: object
) -> None:
    """In place."""
    recorder.locate(recorder.ledger.entry(parameter))
    recorder.ledger.note_op("optimizer_update", gradient.dtype, 0, 3 * gradient.nbytes + 4 * state.nbytes)


@contextmanager
def without_a_driver(recorder: Recorder) -> Iterator[None]:
    """Paged state is CUDA managed memory, which lies outside torch's allocator."""
    if "bitsandbytes" not in sys.modules:  # It is not installed.
        yield
        return
    check_namespace("bitsandbytes")

    def get_paged(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        with swap(recorder.ledger, "stream", PAGED):
            return torch.empty(shape, dtype=dtype, device=device)

    copy = current("bitsandbytes.nn.Params4bit.__deepcopy__")

    def copy_on_meta(weight: Tensor, memo: dict[int, Any]) -> Tensor:
        with weight.device:  # It starts from an empty tensor on the default device.
            return copy(weight, memo)

    replacements = {
        "bitsandbytes.nn.Params4bit.__deepcopy__": copy_on_meta,
        "bitsandbytes.functional.get_paged": get_paged,
        "bitsandbytes.functional.name2qmap": {},  # Its cache must not be left holding meta tensors.
        "bitsandbytes.functional.GlobalPageManager._instance": None,
        "bitsandbytes.functional.fill": lambda *_, **__: True,
        "bitsandbytes.functional.is_on_gpu": lambda *_, **__: True,
    }
    with patch_all(replacements):
        yield
