"""Sums down the columns of a tall tensor, as for the gradient of a bias or of a norm's weight.

There are too few columns to occupy the GPU, so CUDA cuts each into pieces and stages their sums in a buffer. The buffer
can be several times as large as the tensor. torch's `Reduce.cuh` decides the cut.
"""

import math
from typing import Any

from torch import Tensor

from fitcheck.spec.arithmetic import ceil_div
from fitcheck.trace.kernels.chips import Chip, chip_of
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.rules import body

_BLOCK_THREADS, _WARP_THREADS, _WIDEST_LOAD = 512, 32, 4
_FEWEST_ROWS_A_THREAD, _MOST_ROWS_A_THREAD = 16, 256
_MOST_BYTES_A_LAUNCH = 1 << 31


@body("aten.sum", "aten.mean")
def reduction(recorder: Recorder, values: Tensor, dims: Any = None, *rest: Any, **settings: Any) -> Tensor:
    """A sum along the contiguous dimension stages one float for each piece, which is next to nothing."""
    if not dims or not values.is_meta or not values.is_floating_point() or values.ndim < 2:
        return NotImplemented
    summed = {dim % values.ndim for dim in dims}
    inner_first = sorted((dim for dim in range(values.ndim) if values.shape[dim] > 1), key=values.stride)
    if not values.numel() or not inner_first or inner_first[0] in summed:
        return NotImplemented
    inner, *outer = inner_first
    rows = math.prod(values.shape[dim] for dim in summed)
    columns, launches = values.numel() // rows, 1
    while rows * columns * values.itemsize > _MOST_BYTES_A_LAUNCH:  # The kernel's offsets have 32 bits.
        launches *= 2
        if inner_first[-1] in summed and rows > 1:
            rows = ceil_div(rows, 2)
        else:
            columns = ceil_div(columns, 2)
    load = math.gcd(_WIDEST_LOAD, values.shape[inner], *map(values.stride, outer)) if values.stride(inner) == 1 else 1
    floats = _staged_floats(rows, columns, load, chip_of(recorder.target))
    result = recorder.run(recorder.op, (values, dims, *rest), settings)
    for _ in range(launches):
        recorder.hold_briefly("reduction staging", [floats * max(4, values.itemsize)])
    return result


def _staged_floats(rows: int, columns: int, load: int, chip: Chip) -> int:
    """A thread loads `load` adjacent columns. A block of threads is `across` such loads wide and `down` rows high."""
    threads = _BLOCK_THREADS // load
    loads = max(1, columns // load)
    down = min(_power_of_two_within(rows), threads // min(_power_of_two_within(loads), _WARP_THREADS))
    across = min(_power_of_two_within(loads), threads // down)
    rows_a_thread, blocks = ceil_div(rows, down), ceil_div(loads, across)
    resident_blocks = chip.multiprocessors * (chip.threads_each // (across * down))
    if rows_a_thread < _MOST_ROWS_A_THREAD or blocks > resident_blocks:
        return 0
    pieces = min(ceil_div(resident_blocks, blocks), ceil_div(rows_a_thread, _FEWEST_ROWS_A_THREAD))
    pieces = max(pieces, ceil_div(rows_a_thread, _MOST_ROWS_A_THREAD))
    return 0 if pieces == 1 else columns * pieces * across * load


def _power_of_two_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)
