"""The changes that save memory, each with its cost. Those that leave the result alone come first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fitcheck.sources.places import modelled_release
from fitcheck.spec.estimate import Estimate
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model


class Lever(NamedTuple):
    title: str
    options: dict[str, Any]
    cost: str
    keeps_result: bool


def levers(model: Model, job: Job, answer: Estimate, half: str) -> Iterator[Lever]:
    """What could still be changed about this job. `half` is the 16-bit dtype that the card runs well."""
    figures = answer.predicted
    quantized = job.quant != "none" or model.quantization.get("quant_method") == "bitsandbytes"
    if not job.grad_checkpoint or job.checkpoint_layers:
        yield Lever(
            "checkpointing", {"grad_checkpoint": True, "checkpoint_layers": None}, "one more forward pass", True
        )
    if (
        job.loss == "standard"
        and job.loop in ("plain", "trainer")
        and figures.activation_logits_mib + figures.peak_backward_mib - figures.peak_forward_mib > 0
    ):
        yield Lever("a fused loss", {"loss": "liger"}, "needs liger-kernel", True)
    if figures.attention == "sdpa math":
        yield Lever(
            "memory-efficient attention", {"sdpa_backend": "efficient"}, "K and V must be repeated for GQA", True
        )
    if job.attn_impl == "eager":
        yield Lever("SDPA", {"attn_impl": "sdpa"}, "none", True)
    if not job.fused_kernels and any("--fused-kernels" in text for text in answer.assumptions):
        yield Lever("fused state-space kernels", {"fused_kernels": True}, "needs mamba-ssm or fla", True)
    if job.optimizer == "adamw" and job.no_lora:
        yield Lever("fused AdamW", {"optimizer": "adamw-fused", "optimizer_dtype": None}, "none", True)
    if job.eval_samples:
        yield Lever(
            "no logits gathered in evaluation",
            {"eval_samples": None, "eval_batch_size": job.eval_batch_size},
            "set eval_accumulation_steps",
            True,
        )
    if (job.eval_batch_size or 0) > job.batch_size:
        yield Lever("a smaller evaluation batch", {"eval_batch_size": job.batch_size}, "slower evaluation", True)
    if "expandable_segments" not in job.alloc_conf:
        variable = "PYTORCH_ALLOC_CONF" if modelled_release(job.torch_version) >= (2, 10) else "PYTORCH_CUDA_ALLOC_CONF"
        yield Lever("expandable segments", {"alloc_conf": "expandable_segments:True"}, f"set {variable}", True)

    if job.precision != half and (job.precision == "fp32" or half == "fp16"):
        yield Lever(f"{half} weights", {"precision": half}, "other rounding", False)
    if job.optimizer.startswith("adamw") and figures.optimizer_state_mib > 0.02 * answer.gpu.capacity_mib:
        yield Lever(
            "an 8-bit optimizer", {"optimizer": "adam8bit", "optimizer_dtype": None}, "coarser optimizer state", False
        )
    if job.no_lora:
        yield Lever(
            "LoRA", {"no_lora": None, "master_weights": None, "optimizer_dtype": None}, "only adapters learn", False
        )
    elif not model.quantization and not job.four_bit:
        yield Lever("QLoRA", {"quant": "nf4", "double_quant": True}, "4-bit base weights; slower", False)
        yield Lever(
            "QLoRA with no fp32 upcast",
            {"quant": "nf4", "double_quant": True, "kbit_prep": "none"},
            "4-bit base weights; slower; no prepare_model_for_kbit_training",
            False,
        )
    if quantized and job.kbit_prep != "none" and not job.sharded:
        yield Lever("no fp32 upcast", {"kbit_prep": "none"}, "norms and head stay in 16 bits", False)
