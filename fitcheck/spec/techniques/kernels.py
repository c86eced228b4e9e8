"""The kernel libraries: the values of --loss, and those with a switch of their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fitcheck.spec.base import Options, option
from fitcheck.spec.techniques.entry import Doubt, Lever, Need, Technique

if TYPE_CHECKING:
    from fitcheck.spec.estimate import Estimate
    from fitcheck.spec.facts import Facts
    from fitcheck.spec.gpu import Gpu
    from fitcheck.spec.job import Job
    from fitcheck.spec.model import Model

SAVERS = "Kernels and memory savers"
_EFFICIENT_ATTENTION = """\
import torch
from transformers.integrations import sdpa_attention
sdpa_attention.use_gqa_in_sdpa = lambda *args, **kwargs: False
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cuda.enable_math_sdp(False)"""


class KernelSwitches(Options):
    """The options of a Job that turn one library on."""

    liger_kernels: bool = option(False, SAVERS, "Liger's RMSNorm and gated-MLP kernels.")
    fused_kernels: bool = option(False, SAVERS, "State-space kernels are there (mamba-ssm, causal-conv1d, fla).")


class KernelEntry(Technique):
    has_loss = False
    """Its name is a value of --loss."""

    def applies(self, job: Job) -> bool:
        """Whether the library has a say in this job."""
        return job.computed_loss == self.name


class Liger(KernelEntry):
    name = module = "liger"
    has_loss = True
    model_types = frozenset(
        """
        deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4
        glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llama4_text llava
        ministral mistral mixtral mllama mllama_text_model muse_glimmer nemotron olmo2 olmo3 paligemma phi3 pixtral
        qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
        qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text smollm3 smolvlm
        """.split()  # noqa: SIM905
    )
    """What Liger 0.8 patches. It leaves a model of any other type as it is."""

    def applies(self, job: Job) -> bool:
        return job.liger_kernels or super().applies(job)

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need("--loss liger" if job.loss == self.name else "--liger-kernels", "liger_kernel")

    def savings(self, model: Model, job: Job, answer: Estimate) -> Iterator[Lever]:
        figures = answer.predicted
        logits_matter = figures.activation_logits_mib + figures.peak_backward_mib > figures.peak_forward_mib
        if job.computed_loss == "standard" and logits_matter and model.config["model_type"] in self.model_types:
            yield Lever("a fused loss", {"loss": self.name}, "needs liger-kernel", True)


class CutCrossEntropy(KernelEntry):
    name = module = "cce"
    has_loss = True

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need("--loss cce", "cut_cross_entropy")


class Chunked(KernelEntry):
    name = module = "chunked"
    has_loss = True

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need("TRL's chunked loss", "trl", gpu=False)


class Sdpa(KernelEntry):
    name = module = "sdpa"

    def applies(self, job: Job) -> bool:
        return job.attn_impl == "sdpa" or job.sdpa_backend != "auto"

    def contradictions(self, job: Job) -> Iterator[str]:
        if job.attn_impl != "sdpa":
            yield "--sdpa-backend needs --attn-impl sdpa. Drop one of them."

    def refusals(self, job: Job, gpu: Gpu | None) -> Iterator[str]:
        if gpu and gpu.capability < (8, 0) and job.sdpa_backend in ("flash", "cudnn"):
            yield f"SDPA's {job.sdpa_backend} backend needs Ampere or newer, and {_has(gpu)}. Use --sdpa-backend auto."

    def needs(self, job: Job) -> Iterator[Need]:
        if job.sdpa_backend in ("efficient", "cudnn"):
            yield Need(f"--sdpa-backend {job.sdpa_backend}")

    def assumptions(self, job: Job, facts: Facts) -> Iterator[str]:
        if facts.attention == "eager" and not facts.state_space:
            yield "This model has no SDPA path, so transformers uses eager attention."

    def savings(self, model: Model, job: Job, answer: Estimate) -> Iterator[Lever]:
        if answer.predicted.attention == "sdpa math":
            cost = "K and V must be repeated for GQA"
            yield Lever("memory-efficient attention", {"sdpa_backend": "efficient"}, cost, True)
        if job.attn_impl == "eager":
            yield Lever("SDPA", {"attn_impl": "sdpa"}, "none", True)

    def code_lines(self, changes: dict[str, Any]) -> list[str]:
        return _EFFICIENT_ATTENTION.splitlines() if changes.get("sdpa_backend") == "efficient" else []


class FlashAttention(KernelEntry):
    name = module = "flash_attention"

    def applies(self, job: Job) -> bool:
        return job.attn_impl == "flash_attention_2"

    def refusals(self, job: Job, gpu: Gpu | None) -> Iterator[str]:
        if gpu and gpu.capability < (8, 0):
            yield f"FlashAttention-2 needs Ampere or newer, and {_has(gpu)}. Use --attn-impl sdpa."

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need("--attn-impl flash_attention_2", "flash_attn")


class HubKernels(KernelEntry):
    name = module = "hub_kernels"

    def applies(self, job: Job) -> bool:
        return True

    def assumptions(self, job: Job, facts: Facts) -> Iterator[str]:
        if facts.hub_kernel_modules:
            yield (
                "No Hub kernels are swapped in at load (use_kernels=False). Where transformers fetches them, "
                "less is needed, and the band's low end allows for that."
            )


class StateSpace(KernelEntry):
    name = module = "state_space"

    def applies(self, job: Job) -> bool:
        """Without the switch it still decides that the fallback runs, whatever is installed here."""
        return True

    def needs(self, job: Job) -> Iterator[Need]:
        if job.fused_kernels:
            yield Need("--fused-kernels", "kernels")

    def assumptions(self, job: Job, facts: Facts) -> Iterator[str]:
        if facts.state_space and job.fused_kernels:
            yield "State-space layers run the fused kernels (mamba-ssm, fla)."
        elif facts.state_space:
            yield (
                "State-space layers run their PyTorch fallback, as with no kernel packages and no Hub kernels. "
                "--fused-kernels shows them with those, often many times smaller."
            )
        if facts.folded_scan:
            yield "The trace shortens the scan's loop, so the layout of its tensors is less sure: the band is wider."

    def doubts(self, job: Job, facts: Facts) -> Iterator[Doubt]:
        if facts.folded_scan:
            yield Doubt(0.06)  # The worst that the CUDA twin shows, rounded up.

    def savings(self, model: Model, job: Job, answer: Estimate) -> Iterator[Lever]:
        if answer.predicted.state_space and not job.fused_kernels:
            yield Lever("fused state-space kernels", {"fused_kernels": True}, "needs mamba-ssm or fla", True)


def _has(gpu: Gpu) -> str:
    return f"{gpu.name} has compute capability {gpu.compute_capability}"


KERNEL_LIBRARIES = {
    library.name: library
    for library in (Liger(), CutCrossEntropy(), Chunked(), Sdpa(), FlashAttention(), HubKernels(), StateSpace())
}
LOSSES = ("standard", *(name for name, library in KERNEL_LIBRARIES.items() if library.has_loss))
