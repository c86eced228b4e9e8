"""Runs the steps and reads the device: warm-up, timed steps, then one step resolved by phase."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from fitcheck.measure import audit, gloo
from fitcheck.measure.probes import Probe
from fitcheck.measure.real_machine import RealMachine
from fitcheck.replay.tape import STEP_PHASES
from fitcheck.spec.base import MIB
from fitcheck.spec.job import MOST_BATCHES_RUN, Job
from fitcheck.spec.model import Model
from fitcheck.spec.run import Measurement, MeasureSettings, OutOfMemoryReport
from fitcheck.workload.generation import Generation
from fitcheck.workload.libraries import quiet
from fitcheck.workload.training import Workload

_UNITS = {"bytes": 1 / MIB, "KiB": 1 / 1024, "MiB": 1, "GiB": 1024}


def measure_ranks(model: Model, job: Job, settings: MeasureSettings, probe: Probe) -> list[Measurement]:
    """One measurement for each process."""
    with _process_group(probe):
        own = measure(model, job, settings, probe)
        # After a failure, the other ranks may be waiting in a collective. The null GPU has no others.
        if not dist.is_initialized() or own.oom or settings.device.lower() == "null":
            return [own]
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, own.model_dump())
        return [Measurement.model_validate(rank) for rank in ranks]


@contextmanager
def _process_group(probe: Probe) -> Iterator[None]:
    if "RANK" not in os.environ:
        yield
        return
    if probe.device.type == "cuda":
        torch.cuda.set_device(probe.device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if probe.device.type == "cuda" else "gloo")
    try:
        with nullcontext() if probe.device.type == "cuda" else gloo.borrowing_buffers():
            yield
    finally:
        dist.destroy_process_group()


def measure(model: Model, job: Job, settings: MeasureSettings, probe: Probe) -> Measurement:
    machine = RealMachine(probe, settings.random_weights)
    workload = (Generation if settings.infer else Workload)(model, job, machine)
    found: dict[str, Any] = {"cuda_context_init_mib": _mib(probe.context_bytes())}
    torch.manual_seed(settings.seed)
    with quiet(), probe.watching():
        try:
            _run(workload, machine, settings, found)
        except torch.OutOfMemoryError as error:
            request = re.search(r"allocate ([\d.]+) (bytes|[KMG]iB)", str(error))
            size = float(request[1]) * _UNITS[request[2]] if request else None
            found["oom"] = OutOfMemoryReport(phase=machine.phase, requested_mib=size, message=str(error))
    return Measurement(**found)


def _run(
    workload: Workload | Generation, machine: RealMachine, settings: MeasureSettings, found: dict[str, Any]
) -> None:
    probe, job, observer = machine.probe, workload.job, audit.Observer()
    workload.load()
    loaded = machine.readings["load"][-1].allocated
    found |= {
        "after_load_allocated_mib": loaded / MIB,
        "resident_before_step_mib": probe.read().allocated / MIB,
        "total_params": sum(size for _, size, _ in workload.sizes),
        "trainable_params": sum(size for _, size, trained in workload.sizes if trained),
        "weight_breakdown": audit.weight_breakdown(workload.model),
    }
    with observer.watching(workload.base):
        for _ in range(settings.warmup_steps):
            workload.step()
    _let_collectives_go(probe)
    state = [tensor for tensor in workload.updater.state() if tensor.ndim] if isinstance(workload, Workload) else []
    audit.audit(workload.base, workload.blueprint, observer, {tensor.dtype for tensor in state})

    probe.read()
    start = time.perf_counter()
    for _ in range(settings.measure_steps):
        workload.step()
    probe.synchronize()
    elapsed = (time.perf_counter() - start) / settings.measure_steps
    timed = probe.read()
    machine.by_phase = True
    workload.step()
    machine.mark("end")

    context, (gradient_bytes, gradient_dtypes) = probe.context_bytes(), machine.gradients
    masters = [master for _, master in workload.updater.masters] if isinstance(workload, Workload) else []
    not_offloaded = [tensor for tensor in state if tensor.device.type == probe.device.type]
    state_bytes, master_bytes = (sum(tensor.nbytes for tensor in tensors) for tensors in (not_offloaded, masters))
    whole_step = job.grad_accum <= MOST_BATCHES_RUN and not job.eval_batch_size
    found |= {
        f"peak_{phase}_mib": max(reading.peak_allocated for reading in machine.readings[phase]) / MIB
        for phase in STEP_PHASES
        if machine.readings[phase]
    }
    found |= {
        "cuda_context_mib": _mib(context),
        "peak_allocated_mib": timed.peak_allocated / MIB,
        "peak_reserved_mib": _mib(timed.peak_reserved),
        "process_mib": None
        if timed.peak_reserved is None or context is None
        else (timed.peak_reserved + context) / MIB,
        "optimizer_state_mib": state_bytes / MIB,
        "optimizer_state_dtype": audit.dtype_names(tensor.dtype for tensor in state),
        "master_weight_mib": master_bytes / MIB,
        "master_weight_dtype": audit.dtype_names(tensor.dtype for tensor in masters),
        "gradient_mib": gradient_bytes / MIB,
        "gradient_dtype": audit.dtype_names(gradient_dtypes),
        "activation_mib": (timed.peak_allocated - loaded - state_bytes - master_bytes - gradient_bytes) / MIB,
        "activation_dtype": audit.dtype_names(observer.activation_dtypes),
        "sdpa_backend": " + ".join(sorted(observer.backends)) or None,
        "step_seconds": elapsed if whole_step else None,
        "kv_cache_mib": _held_bytes(workload.cache) / MIB if isinstance(workload, Generation) else None,
    }


def _let_collectives_go(probe: Probe) -> None:
    """NCCL holds a collective's tensors until its watchdog wakes, so DDP's first bucket would linger by chance."""
    if dist.is_initialized() and probe.device.type == "cuda":
        dist.group.WORLD._wait_for_pending_works()


def _held_bytes(tensors: list[torch.Tensor]) -> int:
    """A window's cache is a view that holds on to all of a longer tensor."""
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def _mib(nbytes: int | None) -> float | None:
    return None if nbytes is None else nbytes / MIB
