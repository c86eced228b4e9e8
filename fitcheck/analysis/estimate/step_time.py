"""Step time from the tape: a roofline for each operator, launch overhead, and communication. A rough figure."""

from typing import NamedTuple

from fitcheck.replay.tape import Op
from fitcheck.spec.calibration import DeviceCalibration, Rates
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.job import MOST_BATCHES_RUN, Job


class Efficiency(NamedTuple):
    """Shares of the data sheet's rates. These are fitted; docs/accuracy.md says to what."""

    matmul: float
    attention: float
    """Relative to matmul."""
    bandwidth: float


_BEFORE_AMPERE, _FROM_AMPERE = Efficiency(0.36, 0.4, 0.75), Efficiency(0.75, 0.7, 0.8)
_LAUNCH_US = 20
"""The time that Python and the dispatcher take for one operator. It is a round figure."""
_HOST_GB_S, _BETWEEN_NODES_GB_S = 20, 40
"""Round figures for what PCIe 4 and a 400 Gb/s network achieve."""


class Roofline(NamedTuple):
    rates: Rates
    attention: float = 1
    link_gb_s: float = 20

    def seconds(self, op: Op) -> float:
        """For all of the operator's calls."""
        if op.name.startswith("host"):
            return op.calls * op.nbytes / (_HOST_GB_S * 1e9)
        rate = (self.rates.tflops.get(op.dtype) or self.rates.tflops["fp32"]) * 1e12
        if "attention" in op.name:  # A causal kernel skips half of the tiles.
            rate *= self.attention * (2 if "causal" in op.name else 1)
        launch = 0 if op.name.startswith("_foreach") else self.rates.launch_us * 1e-6
        return op.calls * max(op.flops / rate, op.nbytes / (self.rates.bandwidth_gb_s * 1e9), launch)


def roofline(gpu: Gpu | None, profile: DeviceCalibration) -> Roofline | None:
    """From benchmarked rates if there are any, else from the data sheet; None if neither is known."""
    if gpu is None:
        return Roofline(profile.rates, attention=0.5) if profile.rates else None
    share = _FROM_AMPERE if gpu.capability >= (8, 0) else _BEFORE_AMPERE
    if profile.rates:
        return Roofline(profile.rates, share.attention, gpu.link_gb_s)
    has_tensor_cores = gpu.capability >= (7, 0)
    if not gpu.bandwidth_gb_s or "fp32" not in gpu.tflops or (has_tensor_cores and "fp16" not in gpu.tflops):
        return None
    tflops = {dtype: rate * share.matmul for dtype, rate in gpu.tflops.items()}
    tflops["fp32"] = gpu.tflops["fp32"] * max(share.matmul, 0.5)
    rates = Rates(tflops=tflops, bandwidth_gb_s=gpu.bandwidth_gb_s * share.bandwidth, launch_us=_LAUNCH_US)
    return Roofline(rates, share.attention, gpu.link_gb_s)


def step_seconds(ops: list[Op], job: Job, gpu: Gpu | None, profile: DeviceCalibration) -> float | None:
    """One optimizer step, with all the batches that it accumulates."""
    model = roofline(gpu, profile)
    if model is None:
        return None
    batches = job.grad_accum / min(job.grad_accum, MOST_BATCHES_RUN)
    link = model.link_gb_s if job.num_gpus <= job.gpus_per_node else min(model.link_gb_s, _BETWEEN_NODES_GB_S)
    compute = communication = 0.0
    for op in ops:
        if op.name.startswith("collective"):
            communication += (
                op.calls * op.nbytes * (1 - 1 / job.num_gpus) / (link * 1e9) * (batches if job.sharded else 1)
            )
        elif op.phase != "eval":
            compute += model.seconds(op) * (1 if op.phase == "optimizer" else batches)
    # Communication runs beside the computation, which hides most of the shorter of the two.
    return (max(compute, communication) + 0.25 * min(compute, communication)) * profile.time_factor
