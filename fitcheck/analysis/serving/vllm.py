"""vLLM's start-up budget, by the rules of its release 0.19."""

import math
import re
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

from fitcheck.replay.allocator import round_up
from fitcheck.spec.base import GIB, MIB
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.serving import CacheLayer, Inventory, Serving, Weight
from fitcheck.spec.target import Target

BLOCK_TOKENS = 16
OUTSIDE_TORCH_MIB, OUTSIDE_TORCH_WITH_TP_MIB = 240, 2120
"""Libraries loaded after the first snapshot; with tensor parallelism, NCCL and the all-reduce buffers too.
Like a context, these cannot be derived: they are read from published start-up logs of H100s."""
_REPLICATED = re.compile(r"\.(gate|router|\w*expert_gate|q_a_proj|kv_a_proj\w*)\.weight$")
_KEY_OR_VALUE = re.compile(r"\.[kv]_proj\.")


class Stage(NamedTuple):
    """One GPU of one pipeline stage, in bytes."""

    weights: int
    activations: int
    outside: int
    cache: int
    """What is left for it, which may be less than nothing."""
    layers: list[CacheLayer]


class Server:
    def __init__(self, inventory: Inventory, serving: Serving, gpu: Gpu, mxfp4: bool = False) -> None:
        self.inventory, self.config, self.serving, self.gpu, self.mxfp4 = (
            inventory,
            inventory.config,
            serving,
            gpu,
            mxfp4,
        )
        self.tp, self.width = serving.tensor_parallel_size, 4 if serving.precision == "fp32" else 2
        large = gpu.capacity_mib * MIB >= 70 * GIB and "a100" not in gpu.name.lower()
        self.batched_tokens = serving.max_num_batched_tokens or (8192 if large else 2048)
        self.sequences = min(serving.max_num_seqs or (1024 if large else 256), self.batched_tokens)
        self._refuse_bad_splits()

    def _refuse_bad_splits(self) -> None:
        heads, kv_heads = (
            self.config.get("num_attention_heads") or self.tp,
            self.config.get("num_key_value_heads") or self.tp,
        )

        def allowed(size: int) -> bool:
            return not heads % size and not (kv_heads % size and size % kv_heads)

        if not allowed(self.tp):
            sizes = ", ".join(str(size) for size in range(1, min(heads, 64) + 1) if allowed(size))
            raise Unsupported(
                f"vLLM cannot split {heads} attention heads ({kv_heads} for KV) over {self.tp} cards. "
                f"Use --tensor-parallel-size {sizes}."
            )
        if self.serving.pipeline_parallel_size > self.inventory.layers:
            raise Unsupported(f"the model has only {self.inventory.layers} layers. Lower --pipeline-parallel-size.")
        if self.serving.precision == "bf16" and self.gpu.capability < (8, 0):
            raise Unsupported(f"vLLM refuses bf16 on {self.gpu.name}. Use --precision fp16.")

    def stages(self) -> list[Stage]:
        """Layers are dealt evenly; the remainder goes to the stages before the last."""
        count, layers = self.serving.pipeline_parallel_size, self.inventory.layers
        sizes = [layers // count + (count - 1 - layers % count <= stage < count - 1) for stage in range(count)]
        return [
            self._stage(range(sum(sizes[:at]), sum(sizes[: at + 1])), at == 0, at == count - 1) for at in range(count)
        ]

    def _stage(self, layers: range, first: bool, last: bool) -> Stage:
        def is_here(weight: Weight) -> bool:
            if weight.layer is not None:
                return weight.layer in layers
            return {"embedding": first or (last and self.inventory.tied), "head": last}.get(weight.role, True)

        weights = sum(self.shard_bytes(it) for it in self.inventory.weights if is_here(it)) + self._rotary_bytes()
        activations = self._activation_bytes(samples=last)
        outside = (OUTSIDE_TORCH_WITH_TP_MIB if self.tp > 1 else OUTSIDE_TORCH_MIB) * MIB
        budget = int(self.gpu.capacity_mib * MIB * self.serving.gpu_memory_utilization)
        cached = [it for it in self.inventory.cache if it.index in layers]
        return Stage(weights, activations, outside, budget - weights - activations - outside, cached)

    def shard_bytes(self, weight: Weight) -> int:
        if len(weight.shape) < 2 or _REPLICATED.search(weight.name):
            return weight.nbytes
        if weight.role == "expert" and self.mxfp4:  # The kernel pads the hidden size to 256, and each shard to 128.
            hidden, inner = self.config["hidden_size"], self.config["intermediate_size"]
            return weight.nbytes * round_up(hidden, 256) * round_up(inner // self.tp, 128) // (hidden * inner)
        shards = (
            min(self.tp, self.config.get("num_key_value_heads") or self.tp)
            if _KEY_OR_VALUE.search(weight.name)
            else self.tp
        )
        return int(weight.nbytes // shards)

    def _rotary_bytes(self) -> int:
        """A table of cosines and sines for every position, for each kind of rotary embedding."""
        config = self.config
        rope = config.get("rope_parameters") or {}
        size = (
            config.get("qk_rope_head_dim")
            or config.get("head_dim")
            or config["hidden_size"] // (config.get("num_attention_heads") or 1)
        )
        total = 0.0
        for kind in [value for value in rope.values() if isinstance(value, dict)] or [rope] * bool(rope):
            positions = config.get("max_position_embeddings") or 0
            if kind.get("rope_type") in ("linear", "dynamic", "yarn"):
                positions = (kind.get("original_max_position_embeddings") or positions) * (kind.get("factor") or 1)
            total += positions * size * kind.get("partial_rotary_factor", 1) * self.width
        return int(total)

    def _activation_bytes(self, samples: bool) -> int:
        """The profiling run: a forward pass over a full batch of tokens, then on the last stage a sampler run."""
        config, tokens, width = self.config, self.batched_tokens, self.width
        hidden, vocabulary = config["hidden_size"], config["vocab_size"]
        matrices = [it for it in self.inventory.weights if it.layer is not None and len(it.shape) == 2]
        widest = max((min(max(it.shape), max(it.shape[-1], hidden) * 8) for it in matrices), default=hidden)
        # Gate, up and their product; then input, residual, normed input and output, and q, k, v and attention's result.
        forward = tokens * width * (3 * widest // self.tp + 4 * hidden + 3 * hidden // self.tp)
        # Logits, their fp32 copy, the probabilities and the noise; a row of scratch for each SM; the hidden states.
        logits = vocabulary * (
            self.sequences * (12 + width * (width != 4)) + 4 * min(self.gpu.sm_count or 128, self.sequences)
        )
        sampler = (logits + (tokens + 2 * self.sequences) * hidden * width) * samples
        return int(max(forward, sampler) + self._expert_workspace_bytes() + Target.of(self.gpu).workspace_bytes)

    def _expert_workspace_bytes(self) -> int:
        """Two buffers with a row for each token's each expert. They stay allocated."""
        shapes = [it.shape for it in self.inventory.weights if it.role == "expert" and "down" in it.name]
        if not shapes:
            return 0
        hidden = self.config["hidden_size"]
        inner = math.prod(shapes[0][1:]) // hidden // self.tp
        return int(
            self.batched_tokens
            * experts_per_token(self.inventory)
            * (max(2 * inner, hidden) + max(inner, hidden))
            * self.width
        )

    def token_bytes(self, layer: CacheLayer) -> int:
        """MLA keeps one latent for all heads, whole on every card."""
        width = self.width if self.serving.kv_cache_dtype == "auto" else 1
        if layer.kv_heads and self.config.get("kv_lora_rank"):
            return int(self.config["kv_lora_rank"] + self.config.get("qk_rope_head_dim", 0)) * width
        return -(-layer.kv_heads // self.tp) * layer.elements_per_head * width

    def _groups(self, stage: Stage) -> dict[tuple[int, int | None, int], int]:
        """Layers of each kind (bytes a token, window, bytes of state), padded to whole groups of one size."""
        kinds = Counter((self.token_bytes(it), it.window, 0) for it in stage.layers if it.kv_heads)
        kinds.update((0, None, it.state_elements * self.width // self.tp) for it in stage.layers if it.state_elements)
        fewest, most = min(kinds.values(), default=1), max(kinds.values(), default=1)
        size = most if most < 1.5 * fewest else fewest
        return {kind: round_up(count, size) for kind, count in kinds.items()}

    def request_bytes(self, stage: Stage, length: int) -> int:
        """A state takes one page, so where there is one, attention's blocks grow to fill such a page."""
        groups = self._groups(stage)
        per_token, state = max((it[0] for it in groups), default=0), max((it[2] for it in groups), default=0)
        block = max(BLOCK_TOKENS, round_up(-(-state // per_token), BLOCK_TOKENS)) if per_token else BLOCK_TOKENS
        total = 0
        for (token_bytes, window, state_bytes), count in groups.items():
            held = (
                round_up(min(window - 1 + self.batched_tokens, length), block) + block
                if window
                else round_up(length, block)
            )
            total += count * (max(state_bytes, block * per_token) if state_bytes else held * token_bytes)
        return max(total, 1)

    def cache_tokens(self, stage: Stage) -> int:
        """As the start-up log counts them: with every group holding every token."""
        groups = self._groups(stage)
        per_token = max((kind[0] for kind in groups), default=0)
        each = sum(count * (kind[0] or per_token) for kind, count in groups.items())
        return max(0, stage.cache) // (each * BLOCK_TOKENS) * BLOCK_TOKENS if each else 0

    def longest_length(self, stages: list[Stage], limit: int) -> int:
        return bisect_right(
            range(1, limit + 1),
            False,
            key=lambda length: any(self.request_bytes(it, length) > it.cache for it in stages),
        )


def experts_per_token(inventory: Inventory) -> int:
    keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "num_experts_per_token")
    return next((inventory.config[key] for key in keys if isinstance(inventory.config.get(key), int)), 1)
