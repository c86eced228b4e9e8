"""Real time, by CUDA events on a GPU and by the clock on the CPU."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fitcheck.measure import preflight
from fitcheck.measure.probes import Probe
from fitcheck.measure.real_machine import RealMachine
from fitcheck.profiling.redirect import cuda_means
from fitcheck.profiling.subject import Subject, showing_the_users_lines
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.profiling import TimedOperator
from fitcheck.workload.libraries import quiet
from fitcheck.workload.training import Workload

AGREEMENT = 0.05
"""Timing has settled once two rounds are this close. It is judgement, and the rounds are bounded below."""
_MOST_ROUNDS = 10


def open_device(name: str) -> Probe:
    if name.lower() == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return preflight.open_device(name, [])


def stopwatch(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Starts now. Calling it stops it, and gives a function that waits for the device and returns the seconds."""
    if device.type != "cuda":
        began = time.perf_counter()
        return lambda: (time.perf_counter() - began).__float__
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()

    def elapsed() -> float:
        end.synchronize()
        return float(start.elapsed_time(end) / 1e3)

    def stop() -> Callable[[], float]:
        end.record()
        return elapsed

    return stop


def settle(one_round: Callable[[], float], most_rounds: int = _MOST_ROUNDS) -> tuple[float, bool]:
    """Repeats until two rounds in a row agree. Failing that it gives the median, and says so."""
    rounds = [one_round()]
    while len(rounds) < most_rounds:
        rounds.append(one_round())
        if abs(rounds[-1] - rounds[-2]) <= AGREEMENT * min(rounds[-2:]):
            return (rounds[-1] + rounds[-2]) / 2, True
    return median(rounds), False


def time_calls(
    function: Callable[[], Any], device: torch.device, round_seconds: float, most_rounds: int = _MOST_ROUNDS
) -> tuple[float, bool]:
    """Seconds for one call. The first, which warms up, also tells how many calls make a round."""

    def one_round(calls: int) -> float:
        stop = stopwatch(device)
        for _ in range(calls):
            function()
        return stop()() / calls

    calls = max(1, min(1000, int(round_seconds / max(one_round(1), 1e-7))))
    return settle(lambda: one_round(calls), most_rounds)


class _OperatorClock(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.laps: list[tuple[str, Callable[[], float]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stop = stopwatch(self.device)
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.laps.append((op.overloadpacket.__name__, stop()))
        return result


class Timed(NamedTuple):
    step_seconds: float
    settled: bool
    peak_bytes: int
    operators: list[TimedOperator]


def run_subject(subject: Subject, batch_size: int | None, probe: Probe) -> Timed:
    with showing_the_users_lines(subject.name), quiet(), cuda_means(probe.device):
        return _timed(lambda: subject.build(probe.device, batch_size)[1], probe)


def run_job(model: Model, job: Job, probe: Probe) -> Timed:
    preflight.refuse_what_cannot_run(job, probe.device.type == "cuda")

    def build() -> Callable[[], None]:
        workload = Workload(model, job, RealMachine(probe, random_weights=True))
        workload.load()
        return workload.step

    with quiet():
        return _timed(build, probe)


def _timed(build: Callable[[], Callable[[], Any]], probe: Probe) -> Timed:
    """The peak is over two steps after a warm-up. Time is taken afterwards, with nothing watching."""
    with probe.watching():
        step = build()
        step()
        probe.read()
        step()
        step()
        peak = probe.read().peak_allocated
    seconds, settled = time_calls(step, probe.device, round_seconds=0.2)
    totals: dict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()

    def by_operator() -> float:
        with _OperatorClock(probe.device) as clock:
            step()
        totals.clear()
        calls.clear()
        for name, elapsed in clock.laps:
            totals[name] += elapsed()
            calls[name] += 1
        return sum(totals.values())

    settled &= settle(by_operator)[1]
    operators = [TimedOperator(name=name, calls=calls[name], seconds=total) for name, total in totals.items()]
    return Timed(seconds, settled, peak, sorted(operators, key=lambda operator: -operator.seconds))
