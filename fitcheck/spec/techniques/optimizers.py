"""The values of --optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fitcheck.spec.techniques.entry import Lever, Need, Technique

if TYPE_CHECKING:
    from fitcheck.spec.estimate import Estimate
    from fitcheck.spec.job import Job
    from fitcheck.spec.model import Model

ADAM_MOMENTS = 2
_EIGHT_BIT_BYTES = 1 + 4 / 256
"""bitsandbytes keeps one byte for each value, and an fp32 scale for each block of 256."""
_WORTH_QUANTIZING = 0.02
"""The share of the card that the state must take for 8 bits to be advised. It is judgement."""


@dataclass
class OptimizerEntry(Technique):
    name: str
    moments: int | None = ADAM_MOMENTS
    """Tensors of the parameter's shape in its state; None where the state has other shapes."""
    from_bitsandbytes: bool = False
    eight_bit: bool = False
    paged: bool = False
    """Its state is CUDA's managed memory, outside the allocator."""
    needs_matrices: bool = False
    """It cannot update a flattened parameter."""

    def state_bytes(self, updated_bytes: int) -> float | None:
        """On the card, for each parameter whose updated copy takes `updated_bytes`. None where only a trace knows."""
        if self.moments is None or self.paged:
            return None
        return self.moments * (_EIGHT_BIT_BYTES if self.eight_bit else updated_bytes)

    def contradictions(self, job: Job) -> Iterator[str]:
        if job.optimizer_dtype and self.name != "adamw":
            yield "--optimizer-dtype is for --optimizer adamw only. Drop one of them."

    def needs(self, job: Job) -> Iterator[Need]:
        if self.from_bitsandbytes:
            yield Need(f"--optimizer {self.name}", "bitsandbytes", gpu=self.paged)

    def savings(self, model: Model, job: Job, answer: Estimate) -> Iterator[Lever]:
        instead = {"optimizer": self.name, "optimizer_dtype": None}
        if self.name == "adamw-fused" and job.optimizer == "adamw" and job.no_lora:
            yield Lever("fused AdamW", instead, "none", True)
        state_matters = answer.predicted.optimizer_state_mib > _WORTH_QUANTIZING * answer.gpu.capacity_mib
        if self.name == "adam8bit" and job.optimizer in ("adamw", "adamw-fused") and state_matters:
            yield Lever("an 8-bit optimizer", instead, "coarser optimizer state", False)


OPTIMIZERS = {
    entry.name: entry
    for entry in (
        OptimizerEntry("adamw"),
        OptimizerEntry("adam8bit", from_bitsandbytes=True, eight_bit=True),
        OptimizerEntry("sgd", moments=0),
        OptimizerEntry("sgd-momentum", moments=1),
        OptimizerEntry("adamw-fused"),
        OptimizerEntry("paged-adamw", from_bitsandbytes=True, paged=True),
        OptimizerEntry("paged-adam8bit", from_bitsandbytes=True, eight_bit=True, paged=True),
        OptimizerEntry("adafactor", moments=None, needs_matrices=True),
        OptimizerEntry("muon", moments=None, needs_matrices=True),
    )
}
