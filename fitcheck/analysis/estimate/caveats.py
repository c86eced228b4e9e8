"""What the user should know beside the number: refusals, warnings and assumptions."""

from typing import Any

from fitcheck.spec.base import MIB
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model

NCCL = "NCCL takes 0.3 to 1.2 GiB outside the allocator; the band spans that."
RETRIES = "The step completes only because the allocator empties its cache and retries, which slows it."


def derived_context(gpu: Gpu) -> str:
    return f"No context size is published for this card; {gpu.context:.0f} MiB is derived from its size."


def refuse_what_the_card_cannot_run(job: Job, gpu: Gpu) -> None:
    if gpu.capability >= (8, 0):
        return
    card = f"{gpu.name} has compute capability {gpu.compute_capability}"
    if job.attn_impl == "flash_attention_2":
        raise Unsupported(f"FlashAttention-2 needs Ampere or newer, and {card}. Use --attn-impl sdpa.")
    if job.sdpa_backend in ("flash", "cudnn"):
        raise Unsupported(
            f"SDPA's {job.sdpa_backend} backend needs Ampere or newer, and {card}. Use --sdpa-backend auto."
        )
    if job.quant == "int8" and gpu.capability < (7, 5):
        raise Unsupported(f"bitsandbytes' int8 needs Turing or newer, and {card}. Use --quant nf4.")


def warnings(model: Model, job: Job, gpu: Gpu) -> list[str]:
    limit = model.context_length
    found = [
        gpu.note,
        "bf16" in (job.precision, job.autocast)
        and gpu.capability < (8, 0)
        and f"{gpu.name} only emulates bf16: it is slow, and has no fused attention. Use fp16.",
        limit and job.seq_len > limit and f"--seq-len {job.seq_len:,} is longer than the model's context of {limit:,}.",
        gpu.rocm and "No prediction has been checked on ROCm; NVIDIA's kernel rules stand in for AMD's.",
    ]
    return [text for text in found if isinstance(text, str)]


def assumptions(job: Job, gpu: Gpu, facts: dict[str, Any], context_known: bool) -> list[str]:
    loaded_with_device_map = facts.get("quantizes") or "device_map" in facts
    found = [
        "--seq-len is the longest batch, not the typical one; nothing else uses the card.",
        not context_known and derived_context(gpu),
        job.attn_impl == "sdpa"
        and facts.get("attention") == "eager"
        and not facts.get("state_space")
        and "This model has no SDPA path, so transformers uses eager attention.",
        loaded_with_device_map and "No Hub kernels are swapped in at load (use_kernels=False).",
        facts.get("state_space")
        and not job.fused_kernels
        and "State-space layers run their PyTorch fallback, as with no kernel packages and no Hub kernels. "
        "--fused-kernels shows them with those, often many times smaller.",
        facts.get("state_space") and job.fused_kernels and "State-space layers run the fused kernels (mamba-ssm, fla).",
        facts.get("folded_scan") and "One block stands for the scan's many small tensors: the band is wider.",
        facts.get("routes")
        and "Tokens are routed evenly over the experts"
        + (
            "; the band covers all going to the same ones."
            if facts.get("reads_routing")
            else ", whose grouped matmul allocates alike for any routing."
        ),
        job.loop in ("sft", "dpo")
        and job.loss == "standard"
        and "TRL's chunked loss is in use, and every token has a label.",
        job.eval_samples
        and f"Evaluation gathers the logits of {job.eval_samples:,} samples on the GPU "
        "(no eval_accumulation_steps, no preprocess_logits_for_metrics).",
        facts.get("unmeasured")
        and "Some kernels here are modelled from their source and never measured: the band is wider.",
        job.data_parallel > 1 and NCCL,
        job.parallel == "fsdp" and "FSDP prefetches in the backward pass. Without that, it holds one layer less.",
        job.fsdp and job.grad_accum > 1 and "While accumulating, gradients stay unsharded, as under Trainer's no_sync.",
        job.zero_stage
        and "ZeRO is modelled as rank 0 of DeepSpeed 0.20, and never measured on a GPU: the band is wider.",
        job.zero_stage == 3 and "ZeRO-3 loads the model through zero.Init, as under Trainer.",
    ]
    return [text for text in found if isinstance(text, str)]


def paged_note(paged_bytes: float) -> list[str]:
    text = (
        f"{paged_bytes / MIB:,.0f} MiB of paged optimizer state lies outside the total: "
        "CUDA evicts it to the host when short."
    )
    return [text] if paged_bytes else []
