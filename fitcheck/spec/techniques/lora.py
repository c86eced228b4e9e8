"""Adapters: their defaults, and what the presets of --lora-targets stand for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fitcheck.spec.errors import flag
from fitcheck.spec.techniques.entry import Lever, Technique

if TYPE_CHECKING:
    from fitcheck.spec.estimate import Estimate
    from fitcheck.spec.job import Job
    from fitcheck.spec.model import Model

LORA_OPTIONS = ("lora_r", "lora_dropout", "lora_targets", "dora", "modules_to_save", "train_embeddings")
ATTENTION = ("q", "k", "v", "o")
EVERY_PROJECTION = (*ATTENTION, "gate", "up", "down")
PRESETS = {
    "standard": ATTENTION,
    "minimal": ("q", "v"),
    "full": EVERY_PROJECTION,
    "all-linear": EVERY_PROJECTION,
    "linear-modules": EVERY_PROJECTION,
}
"""The projections of a dense decoder. `workload/lora.py` finds what plays their part in any other model.

`linear-modules` leaves fused experts alone, as the tools do that list a model's nn.Linear modules by themselves.
"""


class Lora(Technique):
    name = module = "lora"

    def implies(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("no_lora"):
            return {}
        return {"lora_r": 16, "lora_dropout": 0.0, "lora_targets": "standard"}

    def contradictions(self, job: Job) -> Iterator[str]:
        for name in LORA_OPTIONS:
            if job.no_lora and getattr(job, name) != type(job).model_fields[name].default:
                yield f"--no-lora contradicts {flag(name)}. Drop one of them."
        trains_copies = job.train_embeddings or job.modules_to_save
        upcast = job.sharded or (job.quant != "none" and job.kbit_prep == "peft")
        if trains_copies and job.precision == job.autocast == "fp16" and not upcast:
            yield (
                "the gradient scaler of --autocast fp16 refuses the fp16 modules that are trained whole. "
                "Load with --precision fp32, use bf16, or drop --train-embeddings and --modules-to-save."
            )

    def savings(self, model: Model, job: Job, answer: Estimate) -> Iterator[Lever]:
        if job.no_lora:
            withdrawn = dict.fromkeys(("no_lora", "master_weights", "optimizer_dtype"))
            yield Lever("LoRA", withdrawn, "only adapters learn", False)


LORA = Lora()
