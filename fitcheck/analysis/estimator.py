"""Answers "will it fit?" for one model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fitcheck.analysis import caveats
from fitcheck.sources import cache
from fitcheck.sources.gpus import choose_gpu
from fitcheck.sources.places import modelled_release
from fitcheck.sources.profiles import find_profile
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Estimate
from fitcheck.spec.gpu import Card, Gpu
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.profile import DeviceProfile, Profile
from fitcheck.spec.release import release_name
from fitcheck.spec.target import Target


class Device(NamedTuple):
    """A card, how it was chosen, and what calibration knows of it."""

    gpu: Gpu
    chosen: str = "given"
    profile: DeviceProfile | None = None

    @property
    def calibration(self) -> DeviceProfile:
        return self.profile or DeviceProfile()

    def target(self, job: Job) -> Target:
        return Target.of(self.gpu, modelled_release(job.torch_version))


@dataclass
class Estimator:
    model: Model
    use_cache: bool = True
    interpolate: bool = True
    profile: Profile | None = None
    profile_name: str | None = None
    serving: bool = False
    """Trace generation, not training."""
    _cards: dict[Any, tuple[Gpu, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, profile: str | Path | None = None, use_cache: bool = True) -> "Estimator":
        found, path = find_profile(profile)
        return cls(model, use_cache, profile=found, profile_name=str(path) if found else None)

    def device(self, job: Job) -> Device:
        devices = self.profile.devices if self.profile else {}
        key = (job.gpu, job.vram_mib)
        if key not in self._cards:
            self._cards[key] = choose_gpu(*key, benchmarked=[it.gpu for it in devices.values() if it.gpu])
        gpu, chosen = self._cards[key]
        return Device(gpu, chosen, devices.get(gpu.key))

    def estimate(self, job: Job, engine: str = "trace", detail: bool = True, device: Device | None = None) -> Estimate:
        """Without `detail` it leaves out the breakdowns, which a search has no use for."""
        if engine not in ("trace", "formula"):
            raise FitcheckError(f"--engine must be trace or formula, not {engine!r}.")
        device = device or self.device(job)
        caveats.refuse_what_the_card_cannot_run(job, device.gpu)
        if engine == "formula":
            from fitcheck.analysis.closed_form import by_formula

            figures = by_formula(self.model, job, device)
        else:
            figures = self._traced(job, device, detail)
        return self.envelope(job, device, engine, figures)

    def envelope(self, job: Job, device: Device, engine: str, figures: dict[str, Any]) -> Estimate:
        resolved = {"gpu": device.gpu.key, "torch_version": release_name(modelled_release(job.torch_version))}
        return Estimate.model_validate(
            figures
            | {
                "model_id": self.model.id,
                "model_origin": self.model.origin,
                "gpu": Card.of(device.gpu, device.chosen),
                "engine": engine,
                "job": job.model_copy(update=resolved),
                "headroom_mib": device.gpu.capacity_mib - figures["predicted"]["process_mib"],
                "warnings": caveats.warnings(self.model, job, device.gpu) + figures.get("warnings", []),
                "profile": self.profile_name if device.profile else None,
            }
        )

    def _key(self, job: Job, device: Device, detail: bool) -> str:
        card = [device.gpu.model_dump(), device.profile and device.profile.model_dump()]
        return cache.key_of(
            self.model.config, job.model_dump(exclude={"gpu"}), card, detail, self.interpolate, self.serving
        )

    def _traced(self, job: Job, device: Device, detail: bool) -> dict[str, Any]:
        key = self._key(job, device, detail) if self.use_cache and not job.trust_remote_code else None
        figures: dict[str, Any] | None = cache.read(key) if key else None
        if figures is None:
            from fitcheck.analysis.traced import by_trace

            figures = by_trace(self, job, device, detail)
            if key:
                cache.write(key, figures)
        return figures
