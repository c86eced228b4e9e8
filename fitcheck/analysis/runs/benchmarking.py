"""Benchmarks the local device, and keeps its rates in a profile."""

from pathlib import Path

from fitcheck.sources import calibrations
from fitcheck.sources.gpus import all_gpus
from fitcheck.spec.calibration import DeviceCalibration
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.profiling import Benchmark, BenchSettings


def benchmark(settings: BenchSettings, save_to: Path | None = None) -> Benchmark:
    from fitcheck.profiling.bench import run_bench
    from fitcheck.profiling.timing import open_device

    probe = open_device(settings.device)
    result = run_bench(settings, probe)
    if save_to is None:
        return result
    if result.rates is None:
        raise FitcheckError("--save needs matmul timings in fp32. Drop --ops and --dtypes.")
    profile, gpu = calibrations.existing_calibration(save_to), probe.gpu()
    entry = profile.devices.setdefault(gpu.key if gpu else "cpu", DeviceCalibration())
    entry.rates, entry.time_factor = result.rates, 1  # A factor that was fitted to other rates no longer holds.
    entry.gpu = gpu if gpu and gpu.key not in all_gpus() else None
    calibrations.save_calibration(profile, save_to)
    result.saved_to = str(save_to)
    return result
