"""--quant: weights that bitsandbytes packs while they load."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fitcheck.spec.techniques.entry import Lever, Need, Technique

if TYPE_CHECKING:
    from fitcheck.spec.estimate import Estimate
    from fitcheck.spec.gpu import Gpu
    from fitcheck.spec.job import Job
    from fitcheck.spec.model import Model


class Quantization(Technique):
    name = module = "quantization"

    def contradictions(self, job: Job) -> Iterator[str]:
        if job.no_lora and job.quant != "none":
            yield "--no-lora cannot train quantized weights. Drop it, or --quant and --qlora."
        if job.double_quant and not job.four_bit:
            yield "--double-quant needs a 4-bit type. Add --quant nf4 or fp4."

    def refusals(self, job: Job, gpu: Gpu | None) -> Iterator[str]:
        if gpu and job.quant == "int8" and gpu.capability < (7, 5):
            yield (
                f"bitsandbytes' int8 needs Turing or newer, and {gpu.name} has compute capability "
                f"{gpu.compute_capability}. Use --quant nf4."
            )

    def needs(self, job: Job) -> Iterator[Need]:
        if job.quant != "none":
            yield Need(f"--quant {job.quant}", "bitsandbytes", gpu=False)

    def savings(self, model: Model, job: Job, answer: Estimate) -> Iterator[Lever]:
        upcasts = job.kbit_prep != "none" and not job.sharded
        if not (job.no_lora or model.quantization or job.four_bit):
            four_bits, cost = {"quant": "nf4", "double_quant": True}, "4-bit base weights; slower"
            yield Lever("QLoRA", four_bits, cost, False)
            if upcasts:
                cost += "; no prepare_model_for_kbit_training"
                yield Lever("QLoRA with no fp32 upcast", four_bits | {"kbit_prep": "none"}, cost, False)
        if upcasts and (job.quant != "none" or model.quantization.get("quant_method") == "bitsandbytes"):
            yield Lever("no fp32 upcast", {"kbit_prep": "none"}, "norms and head stay in 16 bits", False)


QUANTIZATION = Quantization()
