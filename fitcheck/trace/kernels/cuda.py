"""What torch's CUDA kernels allocate, and choose, unlike its meta ones."""

from typing import Any

import torch
from torch import Tensor

from fitcheck.trace.recorder import Recorder
from fitcheck.trace.rules import body, composite, scratch

aten = torch.ops.aten


def copy_if_strided(tensor: Tensor) -> int:
    return 0 if tensor.is_contiguous() else int(tensor.nbytes)


@scratch("aten._softmax_backward_data")
def softmax_backward(grad: Tensor, *_: object) -> list[int]:
    """CUDA forms grad * output before it reduces, so a second gradient is briefly alive."""
    return [grad.nbytes]


@scratch("aten._softmax", "aten._log_softmax", "aten._log_softmax_backward_data", "aten.native_layer_norm", cpu=True)
def row_kernels(rows: Tensor, *_: object) -> list[int]:
    """These read contiguous rows."""
    return [copy_if_strided(rows)]


@scratch("aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm")
def matmul(*arguments: Any, **_: object) -> list[int]:
    """BLAS reads row-major or column-major matrices; any other layout is copied first."""

    def is_blas(matrix: Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        return bool(1 in (rows, columns) or (across == 1 and down >= columns) or (down == 1 and across >= rows))

    matrices = [argument for argument in arguments if isinstance(argument, Tensor)][-2:]
    return [matrix.nbytes for matrix in matrices if not is_blas(matrix)]


@scratch("aten.embedding_dense_backward")
def embedding_backward(grad: Tensor, indices: Tensor, vocabulary: int, *_: object) -> list[int]:
    """Past 3072 tokens it sorts them, and sums runs of ten equal ones into fp32 rows."""
    count = indices.numel()
    if count <= 3072:
        return [copy_if_strided(grad)]
    positions = [8 * count] * 3  # The sorted tokens, where each came from, and where each run starts.
    return [copy_if_strided(grad), *positions, 4 * grad.shape[-1] * (count // 10 + min(count, vocabulary))]


@scratch("aten.sort")
def sort(keys: Tensor, dim: int = -1, *_: object, **__: object) -> list[int]:
    """Long rows go through a radix sort, which double-buffers keys and indices. Several rows are sorted as one."""
    if not keys.ndim or keys.shape[dim] <= 4096:
        return []
    indices = 8 * keys.numel()
    sorted_as_one = [indices, keys.nbytes] if keys.numel() > keys.shape[dim] else []
    return [indices, *sorted_as_one, keys.nbytes + indices]


@scratch("aten.masked_scatter")
def masked_scatter(target: Tensor, mask: Tensor, *_: object) -> list[int]:
    """It counts the selected elements before each one, in 64 bits, over a mask as large as the target."""
    is_whole = mask.shape == target.shape and mask.is_contiguous()
    return [8 * target.numel(), 0 if is_whole else target.numel()]


@body("aten.masked_scatter_backward")
def masked_scatter_backward(recorder: Recorder, grad: Tensor, _: Tensor, shape: list[int]) -> Tensor:
    """It gathers by a full index for each element of the source, all of which the mask is taken to have used."""
    with recorder, recorder.kernel("masked_select", grad.dtype, traffic=grad.nbytes):
        positions = grad.new_empty(*shape, grad.ndim, dtype=torch.long)
        return grad.new_empty(positions.shape[:-1])


@body("aten._safe_softmax", cpu=True)
def safe_softmax(recorder: Recorder, scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A softmax, a mask of the rows that are all -inf, and those rows zeroed: before torch 2.14, in a second result."""
    release = recorder.target.torch_version
    with recorder:
        weights = torch.softmax(scores, dim, dtype)
        masked = scores.isneginf()
        rows, zero = masked.all(dim, keepdim=True), weights.new_zeros(())
        return weights.masked_fill_(rows, 0) if release >= (2, 14) else torch.where(rows, zero, weights)


@body("aten._grouped_mm", cpu=True)
def grouped_matmul(recorder: Recorder, left: Tensor, right: Tensor, offs: Tensor, *_: object, **__: object) -> Tensor:
    """The meta kernel insists on bf16; the real one falls back to a matmul for each group."""
    shape = (len(offs), len(left), right.shape[-1]) if right.ndim == 2 else (len(left), right.shape[-1])
    work = 2 * left.numel() * right.shape[-1]
    with recorder, recorder.kernel("grouped_mm", left.dtype, work, left.nbytes + right.nbytes):
        result = left.new_empty(shape)
    packed = recorder.ledger.entry(right)
    has_own_kernel = left.dtype == torch.bfloat16 and recorder.target.capability[0] in (9, 10)
    recorder.hold_briefly("dequantize", [packed.nbytes] if packed and packed.unpacks else [], not has_own_kernel)
    return result


@body("aten.native_dropout")
def fused_dropout(recorder: Recorder, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """The mask is allocated first, which decides the blocks that the two land in."""
    if not values.is_meta:
        return NotImplemented
    with recorder, recorder.kernel("native_dropout", values.dtype, traffic=2 * values.nbytes + values.numel()):
        mask = torch.empty_like(values, dtype=torch.bool)
        return torch.empty_like(values), mask


@composite("softmax.int")
def softmax(_: Recorder, scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """From fp16 to fp32 is one kernel, with no fp32 copy of the input. There is none for bf16."""
    return aten._softmax(scores, dim, True) if (scores.dtype, dtype) == (torch.half, torch.float) else NotImplemented


@composite("log_softmax.int")
def log_softmax(_: Recorder, scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """As softmax."""
    return (
        aten._log_softmax(scores, dim, True) if (scores.dtype, dtype) == (torch.half, torch.float) else NotImplemented
    )


@composite("dropout")
def dropout(_: Recorder, values: Tensor, p: float, train: bool) -> Tensor:
    """The fused kernel keeps a mask of one byte an element, not noise of the input's dtype."""
    return aten.native_dropout(values, p, train)[0] if train and 0 < p < 1 and values.numel() else NotImplemented
