"""Chooses the device, and refuses what cannot run on it before anything is downloaded."""

import os
from importlib.util import find_spec

import torch

from fitcheck.measure.probes import CpuProbe, CudaProbe, Probe
from fitcheck.spec.base import MIB
from fitcheck.spec.errors import FitcheckError, Unsupported
from fitcheck.spec.job import Job
from fitcheck.spec.techniques.entry import Need

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces every start and stop.


def open_device(name: str, notes: list[str]) -> Probe:
    if name.lower() == "cpu":
        return CpuProbe()
    if not torch.cuda.is_available():
        why = (
            "this is a CPU build of torch"
            if torch.version.cuda is None and torch.version.hip is None
            else "torch finds none"
        )
        raise FitcheckError(f"there is no GPU to run on: {why}. Add --device cpu to run on the CPU.")
    index, count = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise FitcheckError(f"there is no cuda:{index}; this machine has {count}. Use --device cuda:0.")
    probe = CudaProbe(index)
    gpu = probe.gpu()
    if count > 1 and "LOCAL_RANK" not in os.environ:
        notes.append(f"Using cuda:{index}, {gpu.name}, of {count} devices; --device cuda:N chooses.")
    others = (probe.context_bytes() or 0) / MIB - gpu.context - gpu.context_doubt_mib
    if others > 0:
        notes.append(
            f"Other processes seem to hold {others:,.0f} MiB or more on this card; the process tier will include it."
        )
    return probe


def refuse_what_cannot_run(job: Job, on_gpu: bool) -> None:
    needs = [need for technique in job.techniques for need in technique.needs(job)]
    if job.offload_activations:
        needs.append(Need("--offload-activations"))
    if job.num_gpus != int(os.environ.get("WORLD_SIZE", 1)) or (job.sharded and "RANK" not in os.environ):
        raise FitcheckError(
            f"start one process for each GPU: torchrun --nproc-per-node {job.num_gpus} -m fitcheck measure ..."
        )
    for need in needs:
        if need.gpu and not on_gpu:
            raise Unsupported(f"{need.option} needs a GPU. Drop it to measure on the CPU.")
    for need in needs:
        if find_spec(need.package) is None:
            package = need.package.replace("_", "-")
            raise Unsupported(f"{need.option} needs the package {package}. Install it, or drop the option.")
