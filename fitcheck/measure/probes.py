"""Reads a device's memory. Every CUDA call of `measure` is here."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from fitcheck.sources.gpus import describe_device
from fitcheck.spec.base import MIB
from fitcheck.spec.gpu import Gpu


class Reading(NamedTuple):
    """In bytes. The peaks are those since the reading before."""

    allocated: int
    peak_allocated: int
    peak_reserved: int | None = None


class Probe(Protocol):
    device: torch.device

    def watching(self) -> Any:
        """A context within which readings can be taken."""

    def read(self) -> Reading:
        """Wait for the device, read the counters and reset the peaks."""

    def synchronize(self) -> None: ...

    def context_bytes(self) -> int | None: ...

    def empty_cache(self) -> None: ...

    def gpu(self) -> Gpu | None: ...


class CudaProbe:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            torch.cuda.reset_peak_memory_stats(self.device)
            yield

    def read(self) -> Reading:
        self.synchronize()
        counters = (torch.cuda.memory_allocated, torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved)
        reading = Reading(*(counter(self.device) for counter in counters))
        torch.cuda.reset_peak_memory_stats(self.device)
        return reading

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def context_bytes(self) -> int | None:
        """All that is in use on the card outside this process's allocator, other processes included."""
        free, total = torch.cuda.mem_get_info(self.device)
        return int(total - free - torch.cuda.memory_reserved(self.device))

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def gpu(self) -> Gpu:
        card = torch.cuda.get_device_properties(self.device)
        capability = card.gcnArchName.partition(":")[0] if torch.version.hip else f"{card.major}.{card.minor}"
        capacity = card.total_memory // MIB
        found = describe_device(card.name, capacity, capability)
        return found.model_copy(update={"capacity_mib": capacity, "sm_count": card.multi_processor_count})


class CpuProbe:
    """Sums the events that torch's CPU allocator reports to the profiler. It shares no code with the tracer."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self._live = 0
        self._profiler: Any = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        gc.collect()  # Or an earlier run's tensors would be subtracted from this one's as they go.
        torch.autograd._enable_record_function(False)  # Operators are of no interest, and recording them is slow.
        self._start()
        try:
            yield
        finally:
            self._stop()
            torch.autograd._enable_record_function(True)

    def read(self) -> Reading:
        peak = self._live
        for event in sorted(self._stop(), key=lambda event: event.start_ns()):
            self._live += event.nbytes()
            peak = max(peak, self._live)
        self._start()
        return Reading(self._live, peak)

    def _start(self) -> None:
        self._profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).__enter__()

    def _stop(self) -> list[Any]:
        self._profiler.__exit__(None, None, None)
        return [event for event in self._profiler.kineto_results.events() if event.name() == "[memory]"]

    def synchronize(self) -> None:
        """The CPU is never behind."""

    def context_bytes(self) -> None:
        return None

    def empty_cache(self) -> None:
        """The CPU's allocator caches nothing."""

    def gpu(self) -> None:
        return None
