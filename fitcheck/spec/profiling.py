"""A profile of a user's own model, and a benchmark of a device."""

from typing import Literal

from fitcheck.spec.base import Options, Spec, option
from fitcheck.spec.calibration import Rates
from fitcheck.spec.estimate import Estimate, Result

OWN_CODE = "your own code"
"""The origin of a model that no config describes."""
_RUN, _SOLVERS, _BENCH = "Running for real", "Solvers", "Benchmark"
_DEVICE = r"(?i)^(auto|cpu|cuda(:\d{1,3})?)$"


class ProfileSettings(Options):
    run: bool = option(False, _RUN, "Also run it on the local device, and time it.")
    device: str = option("auto", _RUN, "cuda, cuda:N or cpu; auto prefers a GPU.", pattern=_DEVICE)
    checkpoint_budget: float | None = option(
        None, _SOLVERS, "MiB of tensors: choose the blocks to checkpoint.", gt=0, le=1e12
    )
    stages: int | None = option(None, _SOLVERS, "Split the blocks into this many pipeline stages.", ge=1, le=256)
    balance: Literal["time", "memory"] = option("time", _SOLVERS, "What the stages share evenly.")
    largest_batch: bool = option(True, _SOLVERS, "Search for the largest batch.")


class Cost(Spec):
    """Of one module with all inside it, one operator, or one line of code."""

    name: str
    line: str = ""
    repeats: int = 1
    depth: int = 0
    weight_mib: float = 0
    saved_mib: float = 0
    """Made in the forward pass, and alive when the backward pass begins."""
    temporary_mib: float = 0
    """The largest allocation that does not outlive its pass."""
    forward_flops: int = 0
    backward_flops: int = 0
    calls: int = 0


class Leak(Spec):
    """Tensors of which each step leaves more alive."""

    line: str
    op: str
    shape: list[int]
    count_per_step: int
    bytes_per_step: int


class TimedOperator(Spec):
    name: str
    calls: int
    seconds: float


class RealRun(Spec):
    device: str
    step_seconds: float
    samples_per_second: float
    settled: bool
    """Whether two rounds agreed within 5%."""
    peak_allocated_mib: float
    predicted_peak_mib: float
    predicted_step_seconds: float | None
    operators: list[TimedOperator]


class Strategy(Spec):
    name: str
    peak_mib: float
    recomputed_share: float
    """Of the forward pass's time."""


class CheckpointChoice(Spec):
    budget_mib: float
    blocks: list[str] | None
    """Absent when no choice meets the budget."""
    traced_peak_mib: float | None
    strategies: list[Strategy]
    code: str = ""


class Stage(Spec):
    first: str
    last: str
    blocks: int
    time_share: float
    peak_mib: float


class ModelProfile(Estimate):
    max_batch_size: int | None = None
    modules: list[Cost] = []
    operators: list[Cost] = []
    lines: list[Cost] = []
    leaks: list[Leak] = []
    run: RealRun | None = None
    checkpointing: CheckpointChoice | None = None
    stages: list[Stage] = []


class BenchSettings(Options):
    device: str = option("auto", _BENCH, "cuda, cuda:N or cpu; auto prefers a GPU.", pattern=_DEVICE)
    quick: bool = option(False, _BENCH, "Fewer sizes, and under a minute.")
    ops: str | None = option(
        None, _BENCH, "Comma list of linear, matmul, attention, conv, rnn, lstm, elementwise, model."
    )
    dtypes: str | None = option(None, _BENCH, "Comma list of fp32, bf16, fp16. Default: all that the device runs well.")
    entry: str | None = option(None, _BENCH, "Also time the whole model of this entry file.")


class Timing(Spec):
    op: str
    size: str
    dtype: str
    direction: Literal["forward", "backward", "step"]
    seconds: float
    tflops: float
    flops_per_byte: float
    bandwidth_gb_s: float
    examples_per_second: float


class Benchmark(Result):
    device: str
    empty_seconds: float
    """The time of an empty run, which every figure is net of."""
    timings: list[Timing]
    rates: Rates | None
    saved_to: str | None = None
