"""The optional kernels of state-space and linear-attention layers: mamba-ssm, causal-conv1d and fla.

transformers declares each as a function with a PyTorch fallback. Without --fused-kernels the fallback is traced,
whatever is installed here; with it, the stand-in of the same name.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fitcheck.trace.recorder import Recorder
from fitcheck.trace.standins.fused import Fused
from fitcheck.trace.standins.token_loop import run_folded
from fitcheck.workload.libraries import swap

_SCAN_CHUNK, _DELTA_CHUNK = 2048, 64


def _convolution(
    recorder: Recorder, hidden: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    """The activation is fused in, and nothing is padded."""
    return Fused("causal_conv1d", partial(torch.empty_like, hidden))(recorder, hidden, weight, bias)


def _selective_scan(
    recorder: Recorder,
    hidden: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    """Mamba: the state stays on chip. It keeps the ungated output, and two floats of state for each chunk."""
    batch, width, length = hidden.shape
    kept = hidden.nbytes * (z is not None) + 8 * batch * a.numel() * -(-length // _SCAN_CHUNK)
    kernel = Fused(
        "selective_scan", partial(torch.empty_like, hidden), kept, backward_bytes=hidden.nbytes + 8 * b.numel()
    )
    output = kernel(recorder, hidden, dt, a, b, c, D, z, delta_bias)
    return (output, a.new_empty(batch, width, a.shape[-1])) if return_last_state else output


def _chunk_scan(
    recorder: Recorder,
    hidden: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    """Mamba-2: fp32 states and C·B products for each chunk, made again, with their gradients, in the backward pass."""
    batch, length, heads, width = hidden.shape
    chunks, (groups, size) = -(-length // chunk_size), b.shape[2:]
    passing = 4 * batch * chunks * (2 * heads * width * size + groups * chunk_size**2)
    kernel = Fused("chunk_scan", partial(hidden.new_empty, hidden.shape), hidden.nbytes, passing, 2 * passing)
    output = kernel(recorder, hidden, dt, a, b, c, D, dt_bias)
    return (output, hidden.new_empty(batch, heads, width, size)) if return_final_states else output


def _delta_rule(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    output_final_state: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet: keeps normalized q and k and a 64-wide solve; a state for each chunk is made in both passes."""
    batch, length, heads, width = value.shape
    state = batch * heads * key.shape[-1] * width
    passing = state * -(-length // _DELTA_CHUNK) * value.itemsize + 3 * value.nbytes
    kept = query.nbytes + key.nbytes + batch * length * heads * _DELTA_CHUNK * value.itemsize
    kernel = Fused("delta_rule", partial(value.new_empty, value.shape), kept, passing, 2 * passing)
    output = kernel(recorder, query, key, value, g, beta)
    return output, value.new_empty(
        batch, heads, key.shape[-1], width, dtype=torch.float32
    ) if output_final_state else None


_STAND_INS: dict[str, Callable[..., Any] | None] = {
    "causal_conv1d_fn": _convolution,
    "mamba_selective_scan": _selective_scan,
    "mamba2_chunk_scan": _chunk_scan,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    # These fuse a whole block and save a little more; the kernels above stand in for their parts.
    "mamba_inner_fn": None,
    "mamba2_split_conv1d_scan_combined": None,
}


@contextmanager
def scans(recorder: Recorder, model_modules: list[Any], fused: bool, fold_tokens: bool) -> Iterator[None]:
    def choose(fallback: Callable[..., Any], stand_in: Callable[..., Any] | None) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            recorder.ledger.facts["state_space"] = recorder.ledger.facts["chunks"] = True
            if fused and stand_in:
                recorder.ledger.facts["unmeasured"] = True
                return stand_in(recorder, *args, **kwargs)
            if fold_tokens and stand_in is _selective_scan:
                return run_folded(recorder.ledger, fallback, *args, **kwargs)
            return fallback(*args, **kwargs)

        return run

    with ExitStack() as stack:
        for module in model_modules:
            for name in _STAND_INS.keys() & vars(module).keys():
                declared = getattr(module, name)
                if callable(declared):
                    stack.enter_context(swap(module, name, choose(_fallback(declared), _STAND_INS[name])))
        yield


def _fallback(declared: Any) -> Callable[..., Any]:
    """The PyTorch function under transformers' and the kernels library's wrappers."""
    if isinstance(declared, torch.nn.Module):
        declared = inspect.getclosurevars(type(declared).forward).nonlocals.get("func", declared)
    return inspect.unwrap(declared)
