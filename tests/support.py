"""What several test modules need."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.analysis.estimate.tapes import get_tape
from fitcheck.analysis.estimate.traced import on_cpu
from fitcheck.spec.calibration import DeviceCalibration
from fitcheck.spec.job import Job
from fitcheck.spec.run import MeasureSettings
from fitcheck.spec.target import CPU

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published configs and runs in ../shared")
SMALL = {"precision": "fp32", "batch_size": 2, "seq_len": 64}
PHASES = ("peak_forward_mib", "peak_backward_mib", "peak_optimizer_mib", "peak_allocated_mib")


def estimate(model, engine="trace", **options):
    return Estimator(model).estimate(Job.of(**{"gpu": "a100-80", "seq_len": 256} | options), engine)


def predicted_on_cpu(model, infer=False, **options):
    job = Job.of(**SMALL | options)
    return on_cpu(get_tape(model, job, CPU, interpolate=False, serving=infer), job, DeviceCalibration())


def measured_on_cpu(model, infer=False, **options):
    from fitcheck.measure.probes import CpuProbe
    from fitcheck.measure.runner import measure

    settings = MeasureSettings.of(device="cpu", random_weights=True, measure_steps=1, infer=infer)
    return measure(model, Job.of(**SMALL | options), settings, CpuProbe())


def assert_twins_agree(model, within, fields=PHASES, **options):
    """The trace against a real run on the CPU, which torch's own allocator events measure."""
    predicted, measured = predicted_on_cpu(model, **options), measured_on_cpu(model, **options)
    assert (predicted.total_params, predicted.trainable_params) == (measured.total_params, measured.trainable_params)
    real = {field: getattr(measured, field) for field in fields}
    assert {field: getattr(predicted, field) for field in fields} == pytest.approx(real, rel=within)


def readme_example(command):
    """The README's line for that command, and the pieces of output that it shows."""
    text = (ROOT / "README.md").read_text("utf-8")
    line, shown = re.search(rf"```console\n\$ fitcheck ({command} .*?)\n(.*?)```", text, re.S).groups()
    return line, shown.split("...\n")


def program(*words, **settings):
    """The real program, in a process of its own."""
    command = [sys.executable, "-m", "fitcheck", *map(str, words)]
    return subprocess.run(command, **{"capture_output": True, "text": True, "timeout": 240} | settings)
