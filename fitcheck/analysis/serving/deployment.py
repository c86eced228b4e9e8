"""A model, a card and vLLM's options, with vLLM's defaults filled in."""

from dataclasses import dataclass
from typing import Any

from fitcheck.analysis.serving.releases import RELEASES, Release, default_limits
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.model import Model
from fitcheck.spec.serving import NEWEST_VLLM, Inventory, Serving

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "num_experts_per_token")
_USUAL_CONTEXT = 2048
"""What vLLM takes for a model whose config names no context length."""


@dataclass(frozen=True)
class Deployment:
    model: Model
    inventory: Inventory
    gpu: Gpu
    options: Serving
    version: str
    context_length: int
    length: int
    """--max-model-len."""
    utilization: float
    batched_tokens: int
    sequences: int

    @classmethod
    def of(cls, model: Model, inventory: Inventory, gpu: Gpu, options: Serving) -> "Deployment":
        inventory = _with_usual_names(inventory)
        _refuse_what_vllm_refuses(inventory, gpu, options)
        version = options.vllm_version or NEWEST_VLLM
        limits = default_limits(RELEASES[version], gpu)
        batched_tokens = options.max_num_batched_tokens or limits.tokens
        context_length = model.context_length or inventory.config.get("max_position_embeddings") or _USUAL_CONTEXT
        return cls(
            model,
            inventory,
            gpu,
            options,
            version,
            context_length,
            length=options.max_model_len or context_length,
            utilization=options.gpu_memory_utilization or RELEASES[version].utilization,
            batched_tokens=batched_tokens,
            sequences=min(options.max_num_seqs or limits.sequences, batched_tokens),
        )

    @property
    def release(self) -> Release:
        return RELEASES[self.version]

    @property
    def config(self) -> dict[str, Any]:
        return self.inventory.config

    @property
    def shards(self) -> int:
        return self.options.tensor_parallel_size

    @property
    def element_bytes(self) -> int:
        return 4 if self.options.precision == "fp32" else 2

    @property
    def has_tower(self) -> bool:
        """Whether an encoder of images or sound is loaded."""
        in_model = any(weight.role == "tower" for weight in self.inventory.weights)
        return in_model and not self.options.language_model_only

    @property
    def is_mxfp4(self) -> bool:
        return self.model.quantization.get("quant_method") == "mxfp4"

    @property
    def runs_mxfp4_with_triton(self) -> bool:
        """Those kernels pad less than the others, and keep no workspace. 0.35 takes them on Hopper."""
        return self.is_mxfp4 and self.version != "0.19" and self.gpu.capability[0] == 9

    def resolved_options(self) -> Serving:
        return self.options.model_copy(
            update={
                "gpu": self.gpu.key,
                "vllm_version": self.version,
                "max_model_len": self.length,
                "gpu_memory_utilization": self.utilization,
                "max_num_batched_tokens": self.batched_tokens,
                "max_num_seqs": self.sequences,
            }
        )


def _with_usual_names(inventory: Inventory) -> Inventory:
    """Older configs, such as GPT-2's, have names of their own for these sizes."""
    config = dict(inventory.config)
    embedding = next(weight for weight in inventory.weights if weight.role == "embedding")
    config.setdefault("vocab_size", embedding.shape[0])
    config.setdefault("hidden_size", embedding.shape[-1])
    config.setdefault("num_attention_heads", config.get("n_head") or config.get("n_heads"))
    return inventory.model_copy(update={"config": config})


def experts_per_token(config: dict[str, Any]) -> int:
    return next((config[key] for key in _EXPERTS_PER_TOKEN if isinstance(config.get(key), int)), 1)


def _refuse_what_vllm_refuses(inventory: Inventory, gpu: Gpu, options: Serving) -> None:
    shards = options.tensor_parallel_size
    heads = inventory.config.get("num_attention_heads") or shards
    kv_heads = inventory.config.get("num_key_value_heads") or heads

    def splits_over(cards: int) -> bool:
        return heads % cards == 0 and (kv_heads % cards == 0 or cards % kv_heads == 0)

    if not splits_over(shards):
        sizes = ", ".join(str(cards) for cards in range(1, min(heads, 64) + 1) if splits_over(cards))
        raise Unsupported(
            f"vLLM cannot split {heads} attention heads ({kv_heads} for KV) over {shards} cards. "
            f"Use --tensor-parallel-size {sizes}."
        )
    if options.pipeline_parallel_size > inventory.layers:
        raise Unsupported(f"the model has only {inventory.layers} layers. Lower --pipeline-parallel-size.")
    if options.precision == "bf16" and gpu.half != "bf16":
        raise Unsupported(f"vLLM refuses bf16 on {gpu.name}. Use --precision fp16.")
