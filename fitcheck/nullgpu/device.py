"""Gives values to the results of CUDA kernels: computed where they are small, and stated where that matters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import library, reads, stated, values
from .calls import Call, operators_with_kernel, tensors_in, wrap
from .values import Kind

_MOST_PLACEHOLDERS = 1 << 16
"""Integers and flags are computed from hollow inputs up to this size, so that `isfinite(loss)` holds."""
_LEAVES_VALUES_ALONE = (
    *("empty", "resize", "_resize_output", "set_", "is_set_to", "record_stream", "_assert_async", "_fused_sdp_choice"),
    *("as_strided", "view", "_reshape_alias", "unfold"),
)
_NEEDS_CUSOLVER = (
    *("linalg_cholesky_ex", "cholesky", "_cholesky_solve_helper", "linalg_qr", "geqrf", "linalg_householder_product"),
    *("linalg_eig", "_linalg_eig", "_linalg_svd", "linalg_lu", "linalg_inv_ex", "_linalg_solve_ex", "_linalg_det"),
    "_linalg_slogdet",
)
_SMALLEST_NAMED_BYTES = 1 << 20
"""A smaller tensor is never among a report's largest, so its shape is not noted."""
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}

shapes: dict[tuple[str, int], tuple[torch.Size, str]] = {}
"""The shape and dtype of each operator's large results, by their size. The allocator's history has only the size."""


def install(wrappers: torch.library.Library) -> None:
    aten = torch.ops.aten
    # 2 ** x passes this overload a number on the device, which Python cannot receive.
    left_out = {aten.pow.Tensor_Tensor_out}
    for op in (*operators_with_kernel("aten", "CUDA"), aten.copy_.default):
        name = op.overloadpacket.__name__
        if op not in left_out and (name == "unfold_backward" or not name.startswith(_LEAVES_VALUES_ALONE)):
            wrap(wrappers, op, "CUDA", _factorize if name.startswith(_NEEDS_CUSOLVER) else _HANDLERS.get(name, _run))


def _run(call: Call, launch: Callable[[Call], Any] = Call.launch) -> Any:
    inputs = call.inputs()
    kinds = [values.kind_of(tensor) for tensor in inputs]
    before = None
    if call.operator.written and _is_computed(call, inputs, kinds, call.written()):
        before = call.converted(lambda tensor: values.value_of(tensor).clone(), "cpu")
    result = launch(call)
    outputs = call.written() or tensors_in(result)
    for output in outputs:
        if output.nbytes >= _SMALLEST_NAMED_BYTES:
            shapes[call.operator.name, output.nbytes] = (output.shape, _DTYPE_NAMES[output.dtype])
    if Kind.HOLLOW in kinds[:1] and stated.give(call, inputs[0], outputs):
        return result
    computed = None
    if (before or not call.operator.written) and _is_computed(call, inputs, kinds, outputs):
        computed = _compute(call, *(before or call.converted(values.value_of, "cpu")))
    if computed is None or [value.shape for value in computed] != [output.shape for output in outputs]:
        for output in outputs:  # The kernel may have zeroed it through another operator, and then done its work.
            values.make_hollow(output)
        return result
    kind = max((Kind.NUMBER if kind is Kind.HOLLOW else kind for kind in kinds), default=Kind.REAL)
    for output, value in zip(outputs, computed, strict=True):
        values.give(output, value, kind)
    return result


def _is_computed(call: Call, inputs: list[Tensor], kinds: list[Kind], outputs: list[Tensor]) -> bool:
    """Floats are never computed from hollow inputs: read as a constant, they cannot become NaN."""
    if Kind.HOLLOW in kinds:
        if all(map(values.is_inexact, outputs)):
            return False
        hollow = (tensor for tensor, kind in zip(inputs, kinds, strict=True) if kind is Kind.HOLLOW)
        if any(tensor.numel() > _MOST_PLACEHOLDERS for tensor in hollow):
            return False
    if not outputs or not all(map(values.is_small, (*inputs, *outputs))):
        return False
    if not inputs and outputs[0].dtype in (torch.uint8, torch.int8) and outputs[0].numel() > values.MOST_FLOATS:
        return False  # The zeros of quantized state.
    return not torch._C._cuda_isCurrentStreamCapturing()  # A graph's kernels run later, on other values.


def _compute(call: Call, args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
    """None if the CPU has no such kernel, or refuses stated values."""
    try:
        result = call.operator.op(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError):
        return None
    return Call(call.operator, call.keys, args, kwargs).written() or tensors_in(result)


def _factorize(call: Call) -> Any:
    """cuSOLVER cannot run here, so its results are allocated without it."""
    library.add_doubt("cuSOLVER's workspaces")
    return _run(call, lambda call: call.by_shapes(call.args[0].device))


def _read(tensor: Tensor) -> Tensor:
    kind, value = values.kind_of(tensor), values.value_of(tensor)
    reads.note(kind)
    if kind is not Kind.REAL and tensor.dtype.is_floating_point:
        return value.double().nan_to_num(1.0, 1.0, 1.0)
    return value


def _item(call: Call) -> Any:
    return _read(call.args[0]).item()


def _copy(call: Call) -> Tensor:
    target, source = call.args[:2]
    if not target.is_cpu:
        return _run(call)
    if not values.is_small(source) or (values.kind_of(source) is Kind.HOLLOW and source.numel() > _MOST_PLACEHOLDERS):
        call.launch()
        values.make_hollow(target)
        return target
    value = _read(source).clone()
    call.launch()
    return target.copy_(value)


def _nonzero(call: Call) -> Tensor:
    """An unknown mask selects everything, which is the largest case."""
    mask, out = call.args[0], call.kwargs.get("out")
    kind = values.kind_of(mask)
    kind = Kind.SELECTION if kind is Kind.HOLLOW else kind
    reads.note(kind, decides_sizes=True)
    positions = None
    if kind is not Kind.SELECTION:
        positions = values.on_host(mask).nonzero()
    elif mask.numel() <= _MOST_PLACEHOLDERS:
        positions = torch.ones(mask.shape, dtype=torch.bool, device="cpu").nonzero()
    count = mask.numel() if positions is None else len(positions)
    result = mask.new_empty((mask.ndim, count), dtype=torch.long).t() if out is None else out.resize_(count, mask.ndim)
    if positions is not None:
        values.give(result, positions, kind)
    return result


def _unique(call: Call) -> Any:
    """The kernel would read its count from the device. Unknown values are all different, which is the largest case."""
    source = call.args[0]
    kind = values.kind_of(source)
    reads.note(kind, decides_sizes=True)

    def on_device(value: Tensor) -> Tensor:
        result = source.new_empty(value.shape, dtype=value.dtype)
        values.give(result, value, Kind.NUMBER if kind is Kind.HOLLOW else kind)
        return result

    args, kwargs = call.converted(values.value_of, "cpu")
    if kind is Kind.HOLLOW:
        args = (torch.arange(source.numel(), device="cpu").to(source.dtype).view(source.shape), *args[1:])
    return tree_map_only(Tensor, on_device, call.operator.op(*args, **kwargs))


def _equal(call: Call) -> bool:
    """The kernel compares past the dispatcher. Tensors that are too large to compare are taken to be equal."""
    left, right = call.args
    if Kind.HOLLOW in (values.kind_of(left), values.kind_of(right)):
        return bool(call.launch())
    left.new_empty(left.shape, dtype=torch.bool)  # The kernel's temporary.
    return bool(torch.equal(_read(left), _read(right)))


def _check_gradients(call: Call) -> None:
    """The gradient scaler's flag stays as it is."""
    gradients, found_overflow = call.args[:2]
    before = values.value_of(found_overflow).clone()
    call.launch()
    for gradient in gradients:
        values.make_hollow(gradient)
    values.give(found_overflow, before, Kind.NO_OVERFLOW)


_HANDLERS: dict[str, Callable[[Call], Any]] = {
    "_local_scalar_dense": _item,
    "copy_": _copy,
    "nonzero": _nonzero,
    "equal": _equal,
    "_amp_foreach_non_finite_check_and_unscale_": _check_gradients,
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"), _unique),
}
