"""A calibration profile: what a trace cannot know, learned from a user's own runs and benchmarks."""

import math
from typing import Literal

from pydantic import Field

from fitcheck.spec.base import Spec
from fitcheck.spec.estimate import Result
from fitcheck.spec.gpu import Gpu

REFERENCE_SEQ_LEN = 1024
"""Where a slope is zero. Stored calibrations depend on it."""


class KernelFit(Spec):
    """For one attention kernel, as percentages of the replay's reserved bytes."""

    residual_pct: float = Field(0, gt=-100)
    slope_pct: float = 0
    """Added for each doubling of the sequence length."""
    seq_len_range: tuple[int, int] = (REFERENCE_SEQ_LEN, REFERENCE_SEQ_LEN)
    """The lengths that were seen. The slope is not carried past them."""
    band_pct: float | None = Field(None, ge=0)
    runs: int = 0

    def residual(self, seq_len: int) -> float:
        within = min(max(seq_len, self.seq_len_range[0], 1), max(self.seq_len_range[1], 1))
        return (self.residual_pct + self.slope_pct * math.log2(within / REFERENCE_SEQ_LEN)) / 100


class Rates(Spec):
    """What `bench` achieved."""

    tflops: dict[str, float]
    bandwidth_gb_s: float = Field(gt=0)
    launch_us: float = Field(ge=0)


class DeviceCalibration(Spec):
    context_mib: float | None = Field(None, ge=0)
    kernels: dict[str, KernelFit] = {}
    time_factor: float = Field(1, gt=0)
    rates: Rates | None = None
    gpu: Gpu | None = None
    """The card itself, where no table has it."""


class CalibrationFile(Spec):
    schema_version: Literal[1] = 1
    written: str = ""
    devices: dict[str, DeviceCalibration] = {}


class Finding(Spec):
    """One fitted quantity. Errors are mean absolute percentages, on runs that were left out of the fit."""

    device: str
    quantity: str
    runs: int
    before_pct: float | None
    after_pct: float | None
    decision: str


class Calibration(Result):
    profile: CalibrationFile
    findings: list[Finding]
    runs: int
    duplicates: list[str]
    outliers: list[str]
    skipped: list[str]
    written_to: str | None = None
    previous_kept_at: str | None = None
