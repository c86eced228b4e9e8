"""Learns what a trace cannot know. Each quantity is kept only if it predicts runs that it was not fitted on."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, linear_regression, median
from typing import NamedTuple, TypeVar

from fitcheck.analysis.estimate.traced import kernel_key
from fitcheck.analysis.runs.compare import Predictor, predicted_runs
from fitcheck.sources.gpus import all_gpus
from fitcheck.sources.runs import Run
from fitcheck.spec.calibration import (
    REFERENCE_SEQ_LEN,
    Calibration,
    CalibrationFile,
    DeviceCalibration,
    Finding,
    KernelFit,
)
from fitcheck.spec.errors import FitcheckError

FEWEST_JOBS = 3
FEWEST_JOBS_FOR_A_SLOPE, FEWEST_LENGTHS_FOR_A_SLOPE = 6, 3
_MOST_FOLDS = 20
_MISLABELLED_PCT = 5
"""Tensors that miss by more are not the job that the label describes, and say nothing of overheads."""
_OUTLIER_DEVIATIONS, _OUTLIER_FLOOR = 5, 0.05
_DEVIATIONS_IN_A_MAD = 1.4826
"""A normal distribution's standard deviation, over its median absolute deviation."""
_WORTHWHILE = 0.95
"""A fit must bring the error below this share of what it was."""
Fit = TypeVar("Fit")


class Sample(NamedTuple):
    source: str
    job: str
    """Repeats of one job are left out together; otherwise each would vouch for the other."""
    seq_len: int
    predicted: float
    measured: float
    dynamic: float = 0
    """The reserved MiB that are not weights."""

    @property
    def ratio(self) -> float:
        return self.measured / self.predicted


def calibrate(runs: list[Run], skipped: list[str], profile: CalibrationFile, use_cache: bool = True) -> Calibration:
    """`profile` is what is known already; devices without runs here keep their entries."""
    result = Calibration(profile=profile, findings=[], runs=0, duplicates=[], outliers=[], skipped=skipped)
    result.skipped += [
        f"{run.source}: it ran on the null GPU, which has no overheads to learn." for run in runs if run.file.null_gpu
    ]
    runs = [run for run in runs if not run.file.null_gpu]
    groups = _samples(_distinct(runs, result), result, use_cache) if runs else {}
    if not groups:
        raise FitcheckError(f"no run can calibrate anything: {[*result.outliers, *result.skipped][-1]}")
    for device in {device for device, _ in groups}:
        kept = profile.devices.get(device, DeviceCalibration())
        profile.devices[device] = kept.model_copy(update={"kernels": dict(kept.kernels)})
    for (device, quantity), samples in sorted(groups.items()):
        samples = _without_outliers(samples, quantity, result)
        learn = {"context": _learn_context, "step time": _learn_time}.get(quantity, _learn_layout)
        before, after, decision = learn(samples, profile.devices[device], quantity)
        result.findings.append(
            Finding(
                device=device,
                quantity=quantity,
                runs=len(samples),
                before_pct=before,
                after_pct=after,
                decision=decision,
            )
        )
    return result


def _distinct(runs: list[Run], result: Calibration) -> list[Run]:
    """A copy of a run repeats its step time to the last digit, which a second run of the job never does."""
    first: dict[str, Run] = {}
    for run in runs:
        original = first.setdefault(f"{run.file.model_id} {run.file.gpu} {run.file.measured.model_dump_json()}", run)
        if original is not run:
            result.duplicates.append(f"{run.source} repeats {original.source}")
    return list(first.values())


def _samples(runs: list[Run], result: Calibration, use_cache: bool) -> dict[tuple[str, str], list[Sample]]:
    groups = defaultdict(list)
    rates = {key: DeviceCalibration(rates=device.rates) for key, device in result.profile.devices.items()}
    for run, (predicted, _) in predicted_runs(
        runs, result.skipped, Predictor(CalibrationFile(devices=rates), use_cache=use_cache)
    ):
        measured, job, gpu = run.file.measured, run.job, run.gpu()
        if gpu is None or measured.peak_allocated_mib is None or run.file.mode != "train":
            result.skipped.append(f"{run.source}: only completed training runs on a GPU show its overheads.")
            continue
        miss = 100 * (predicted["peak_allocated_mib"] / measured.peak_allocated_mib - 1)
        if abs(miss) > _MISLABELLED_PCT:
            result.outliers.append(f"{run.source}: its tensors miss by {miss:+.1f}%, so it is left out.")
            continue
        result.runs += 1
        if gpu.key not in all_gpus():
            result.profile.devices.setdefault(gpu.key, DeviceCalibration()).gpu = gpu
        pairs = {
            kernel_key(predicted["attention"], job): (predicted["peak_reserved_mib"], measured.peak_reserved_mib),
            "context": (predicted["context_mib"], measured.cuda_context_mib if job.num_gpus == 1 else None),
            "step time": (predicted["step_seconds"], measured.step_seconds),
        }
        dynamic = predicted["peak_reserved_mib"] - predicted["after_load_allocated_mib"]
        for quantity, (expected, real) in pairs.items():
            if expected and real:
                groups[gpu.key, quantity].append(
                    Sample(run.source, run.file.model_id + job.summary(), job.seq_len, expected, real, dynamic)
                )
    return groups


def _without_outliers(samples: list[Sample], quantity: str, result: Calibration) -> list[Sample]:
    if len(samples) <= FEWEST_JOBS:
        return samples
    middle = median(math.log(sample.ratio) for sample in samples)
    spread = median(abs(math.log(sample.ratio) - middle) for sample in samples)
    kept = []
    for sample in samples:
        if abs(math.log(sample.ratio) - middle) > max(
            _OUTLIER_FLOOR, _OUTLIER_DEVIATIONS * _DEVIATIONS_IN_A_MAD * spread
        ):
            result.outliers.append(
                f"{sample.source}: {quantity} is {sample.measured:,.5g} where {sample.predicted:,.5g} was predicted."
            )
        else:
            kept.append(sample)
    return kept


def _held_out(
    samples: list[Sample], fit: Callable[[list[Sample]], Fit], apply: Callable[[Fit, Sample], float]
) -> list[float] | None:
    """Each sample's prediction by a fit that never saw its job, or None with too few jobs."""
    jobs = {job: index % _MOST_FOLDS for index, job in enumerate(sorted({sample.job for sample in samples}))}
    if len(jobs) < FEWEST_JOBS:
        return None
    fits = {fold: fit([sample for sample in samples if jobs[sample.job] != fold]) for fold in set(jobs.values())}
    return [apply(fits[jobs[sample.job]], sample) for sample in samples]


def _error(samples: list[Sample], predictions: list[float] | None = None) -> float:
    guesses = predictions or [sample.predicted for sample in samples]
    return 100 * fmean(abs(guess / sample.measured - 1) for guess, sample in zip(guesses, samples, strict=True))


Outcome = tuple[float, float | None, str]
_TOO_FEW, _NO_BETTER = f"default kept: fewer than {FEWEST_JOBS} distinct jobs", "default kept: a fit is no better"


def _learn_context(samples: list[Sample], profile: DeviceCalibration, _: str) -> Outcome:
    """The context is read directly, so one run is enough to know it."""

    def fit(some: list[Sample]) -> float:
        return median(sample.measured for sample in some)

    before, guesses = _error(samples), _held_out(samples, fit, lambda size, _: size)
    after = _error(samples, guesses) if guesses else None
    better = (after or 0) < _WORTHWHILE * before
    profile.context_mib = fit(samples) if better else None
    return before, after, f"{profile.context_mib:,.0f} MiB" if better else _NO_BETTER


def _learn_time(samples: list[Sample], profile: DeviceCalibration, _: str) -> Outcome:
    def fit(some: list[Sample]) -> float:
        return median(sample.ratio for sample in some)

    before, guesses = _error(samples), _held_out(samples, fit, lambda factor, sample: factor * sample.predicted)
    if guesses is None:
        return before, None, _TOO_FEW
    after = _error(samples, guesses)
    profile.time_factor = fit(samples) if after < _WORTHWHILE * before else 1
    return before, after, _NO_BETTER if profile.time_factor == 1 else f"×{profile.time_factor:.2f}"


def _constant(samples: list[Sample]) -> KernelFit:
    return KernelFit(residual_pct=100 * (median(sample.ratio for sample in samples) - 1))


def _sloped(samples: list[Sample]) -> KernelFit:
    lengths = [sample.seq_len for sample in samples]
    if len(set(lengths)) < 2:
        return _constant(samples)
    slope, intercept = linear_regression(
        [math.log2(n / REFERENCE_SEQ_LEN) for n in lengths], [100 * (sample.ratio - 1) for sample in samples]
    )
    return KernelFit(residual_pct=max(-99, intercept), slope_pct=slope, seq_len_range=(min(lengths), max(lengths)))


def _learn_layout(samples: list[Sample], profile: DeviceCalibration, kernel: str) -> Outcome:
    before = _error(samples)
    may_slope = (
        len({sample.job for sample in samples}) >= FEWEST_JOBS_FOR_A_SLOPE
        and len({sample.seq_len for sample in samples}) >= FEWEST_LENGTHS_FOR_A_SLOPE
    )
    best, best_error, best_guesses, tried = KernelFit(), before, [sample.predicted for sample in samples], []
    for fit in (_constant, _sloped) if may_slope else (_constant,):
        guesses = _held_out(samples, fit, lambda found, sample: sample.predicted * (1 + found.residual(sample.seq_len)))
        if guesses is None:
            return before, None, _TOO_FEW
        tried.append(_error(samples, guesses))
        if tried[-1] < _WORTHWHILE * best_error:
            best, best_error, best_guesses = fit(samples), tried[-1], guesses
    best.runs = len(samples)
    if (
        len({sample.job for sample in samples}) >= FEWEST_JOBS_FOR_A_SLOPE
    ):  # The worst shortfall on a run that was left out.
        best.band_pct = 100 * max(
            0,
            *(
                (sample.measured - guess) / max(1, sample.dynamic)
                for sample, guess in zip(samples, best_guesses, strict=True)
            ),
        )
    profile.kernels[kernel] = best
    words = [f"{best.residual_pct:+.1f}%" if best_error < before else _NO_BETTER]
    if best.slope_pct:
        words.append(f"{best.slope_pct:+.1f}% a doubling")
    if not may_slope:
        words.append("too few points for a slope")
    if best.band_pct is not None:
        words.append(f"band {best.band_pct:.1f}%")
    return before, best_error if best_error < before else min(tried), "; ".join(words)
