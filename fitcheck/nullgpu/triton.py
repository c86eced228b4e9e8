"""Triton's kernels are launched past torch's dispatcher. What they would have written must stop counting as real."""

import math
from collections.abc import Iterable
from functools import wraps
from typing import Any

from torch import Tensor

from . import values
from .calls import tensors_in
from .values import Kind


def adapt_jit(jit: Any) -> None:
    """A kernel does not say which arguments it writes. Floats are taken to be written, and integers if all are 0."""
    run = jit.JITFunction.run

    @wraps(run)
    def launched(*args: Any, **kwargs: Any) -> Any:
        for tensor in _known([*args, *kwargs.values()]):
            if values.is_inexact(tensor) or not values.on_host(tensor).any():
                values.make_hollow(tensor)
        return run(*args, **kwargs)

    jit.JITFunction.run = launched


def adapt_autotuner(autotuner: Any) -> None:
    """With no clock, the first configuration that the card can run is as good as any, and the rest are not compiled."""
    prune, bench = autotuner.Autotuner.prune_configs, autotuner.Autotuner._bench

    def begin(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.has_found_one = False
        return prune(tuner, *args, **kwargs)

    def bench_until_one_runs(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if tuner.has_found_one:
            return [math.inf] * 3  # The median and two quantiles.
        times = bench(tuner, *args, **kwargs)
        tuner.has_found_one = times[0] < math.inf
        return times

    autotuner.Autotuner.prune_configs, autotuner.Autotuner._bench = begin, bench_until_one_runs


def adapt_inductor(heuristics: Any) -> None:
    """The kernels that torch.compile writes name their outputs."""
    run = heuristics.CachingAutotuner.run

    @wraps(run)
    def launched(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        names = tuner.triton_meta["signature"]
        for tensor in _known([value for name, value in zip(names, args, strict=False) if "out_ptr" in str(name)]):
            values.make_hollow(tensor)
        return run(tuner, *args, **kwargs)

    heuristics.CachingAutotuner.run = launched


def _known(arguments: list[Any]) -> Iterable[Tensor]:
    on_device = (tensor for tensor in tensors_in(arguments) if tensor.is_cuda and type(tensor) is Tensor)
    return (tensor for tensor in on_device if values.kind_of(tensor) is not Kind.HOLLOW)
