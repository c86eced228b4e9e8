"""Times layers and whole models on the local device, forward and backward."""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fitcheck.measure.probes import Probe
from fitcheck.profiling import subject, timing, tracing
from fitcheck.spec.calibration import Rates
from fitcheck.spec.errors import FitcheckError, did_you_mean
from fitcheck.spec.profiling import Benchmark, BenchSettings, Timing
from fitcheck.spec.target import CPU
from fitcheck.workload.blueprint import DTYPES
from fitcheck.workload.libraries import quiet


class Case(NamedTuple):
    size: str
    layer: Callable[[], Callable[..., Tensor]]
    shapes: list[tuple[int, ...]]


def _transformer(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(2))
    )


# For a width: the case. The first dimension of the first input counts the examples.
CASES: dict[str, Callable[[int], Case]] = {
    "linear": lambda n: Case(f"{2 * n}×{n} to {4 * n}", lambda: nn.Linear(n, 4 * n), [(2 * n, n)]),
    "matmul": lambda n: Case(f"{2 * n}×{2 * n}×{2 * n}", lambda: torch.matmul, [(2 * n, 2 * n)] * 2),
    "attention": lambda n: Case(
        f"2×8 heads×{n}×64", lambda: nn.functional.scaled_dot_product_attention, [(2, 8, n, 64)] * 3
    ),
    "conv": lambda n: Case(
        f"8×{n // 4}×28×28, 3×3", lambda: nn.Conv2d(n // 4, n // 4, 3, padding=1), [(8, n // 4, 28, 28)]
    ),
    "rnn": lambda n: Case(f"16×32 steps×{n}", lambda: nn.RNN(n, n, batch_first=True), [(16, 32, n)]),
    "lstm": lambda n: Case(f"16×32 steps×{n}", lambda: nn.LSTM(n, n, batch_first=True), [(16, 32, n)]),
    "elementwise": lambda n: Case(f"{n}×8192", lambda: torch.mul, [(n, 8192)] * 2),
    "model": lambda n: Case(f"2 transformer layers, 4×128×{n}", lambda: _transformer(n), [(4, 128, n)]),
}


def run_bench(settings: BenchSettings, probe: Probe) -> Benchmark:
    device, gpu = probe.device, probe.gpu()
    widths: tuple[int, ...] = (1024, 2048, 4096) if gpu else (256, 512, 1024)
    if settings.quick:
        widths = widths[1:2] if gpu else widths[:2]
    usual = "fp32,fp16" if gpu else "fp32"
    runs_bf16 = gpu.half == "bf16" if gpu else torch.cpu._is_avx512_bf16_supported()
    if runs_bf16:
        usual += ",bf16"
    names, dtypes = (
        _choices("--ops", settings.ops or ",".join(CASES), CASES),
        _choices("--dtypes", settings.dtypes or usual, DTYPES),
    )
    clock = _Clock(device, 0.05 if settings.quick else 0.3)
    timings = []
    with quiet():
        for name in names:
            for width in widths:
                timings += [row for dtype in dtypes for row in _time_case(name, CASES[name](width), dtype, clock)]
        rates = _rates(timings, clock)
    if settings.entry:
        timings.append(_time_entry(Path(settings.entry), probe))
    return Benchmark(device=gpu.name if gpu else "cpu", empty_seconds=clock.empty, timings=timings, rates=rates)


def _choices(option: str, given: str, known: dict[str, object] | dict[str, Callable[[int], Case]]) -> list[str]:
    names = [name.strip() for name in given.lower().split(",")]
    for name in names:
        if name not in known:
            raise FitcheckError(f'{option} has no "{name}".{did_you_mean(name, known)} Choose from {", ".join(known)}.')
    return names


class _Clock:
    def __init__(self, device: torch.device, round_seconds: float) -> None:
        self.device, self.round_seconds = device, round_seconds
        self.empty = timing.time_calls(lambda: None, device, round_seconds)[0]

    def __call__(self, function: Callable[[], object]) -> float:
        return max(1e-9, timing.time_calls(function, self.device, self.round_seconds, most_rounds=5)[0] - self.empty)


def _passes(
    case: Case, dtype: str, device: torch.device
) -> tuple[Callable[[], Tensor], Callable[[Tensor], object], list[Tensor]]:
    layer = case.layer()
    inputs = [torch.randn(shape, dtype=DTYPES[dtype], device=device, requires_grad=True) for shape in case.shapes]
    leaves = inputs + (list(layer.to(device, DTYPES[dtype]).parameters()) if isinstance(layer, nn.Module) else [])

    def forward() -> Tensor:
        result = layer(*inputs)
        return result[0] if isinstance(result, tuple) else result

    return forward, lambda result: torch.autograd.grad(result, leaves, result.detach(), retain_graph=True), leaves


def _time_case(name: str, case: Case, dtype: str, clock: _Clock) -> Iterator[Timing]:
    """FLOPs are counted on meta, where every kernel is visible. Bytes are those of inputs, weights and result."""
    forward, _, _ = _passes(case, dtype, torch.device("meta"))
    with FlopCounterMode(display=False) as counter:
        result = forward()
        forward_flops = counter.get_total_flops()
        result.sum().backward()
    work = {"forward": forward_flops, "backward": counter.get_total_flops() - forward_flops}
    forward, backward, leaves = _passes(case, dtype, clock.device)
    result = forward()
    nbytes = sum(leaf.nbytes for leaf in leaves) + result.nbytes
    yield _row(name, case.size, dtype, "forward", clock(forward), work["forward"], nbytes, case.shapes[0][0])
    yield _row(
        name,
        case.size,
        dtype,
        "backward",
        clock(lambda: backward(result)),
        work["backward"],
        2 * nbytes,
        case.shapes[0][0],
    )


def _row(
    op: str, size: str, dtype: str, direction: str, seconds: float, flops: float, nbytes: float, examples: int
) -> Timing:
    figures = {
        "tflops": flops / seconds / 1e12,
        "flops_per_byte": flops / max(nbytes, 1),
        "bandwidth_gb_s": nbytes / seconds / 1e9,
    }
    named = {"op": op, "size": size, "dtype": dtype, "direction": direction}
    return Timing.model_validate(named | figures | {"seconds": seconds, "examples_per_second": examples / seconds})


def _time_entry(path: Path, probe: Probe) -> Timing:
    entry = subject.from_file(path)
    tape = tracing.trace_subject(entry, None, CPU)
    flops, nbytes = (sum(getattr(op, field) * op.calls for op in tape.ops) for field in ("flops", "nbytes"))
    size = tape.facts.batch_size
    return _row(
        "model",
        f"{path.name}, batch {size}",
        "own",
        "step",
        timing.run_subject(entry, None, probe).step_seconds,
        flops,
        nbytes,
        size,
    )


def _launch_seconds(clock: _Clock) -> float:
    """What an operator costs when it has nothing to do: a tiny MLP's step, by the operators in it."""
    layers = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(8, 8), nn.ReLU()))).to(clock.device)
    inputs = torch.ones(1, 8, device=clock.device)
    operators_for_each_layer = 7  # addmm and relu; then the mask, two matmuls, a sum and an accumulation
    return clock(lambda: layers(inputs).sum().backward()) / (8 * operators_for_each_layer)


def _bandwidth_gb_s(clock: _Clock) -> float:
    """On tensors too large for any cache, and into memory that is mapped already, as a caching allocator's is."""
    left, right, result = (torch.ones(1 << 25, device=clock.device) for _ in range(3))
    return float(3 * result.nbytes / clock(lambda: torch.mul(left, right, out=result)) / 1e9)


def _rates(timings: list[Timing], clock: _Clock) -> Rates | None:
    matmuls = [timing for timing in timings if timing.op in ("linear", "matmul")]
    tflops = {
        dtype: median(timing.tflops for timing in matmuls if timing.dtype == dtype)
        for dtype in {timing.dtype for timing in matmuls}
    }
    if "fp32" not in tflops:
        return None
    return Rates(tflops=tflops, bandwidth_gb_s=_bandwidth_gb_s(clock), launch_us=_launch_seconds(clock) * 1e6)
