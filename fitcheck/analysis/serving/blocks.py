"""How vLLM cuts its cache into blocks, and how many of them a request takes.

Layers that keep the same kind of thing are dealt into groups of one size. A block holds one page for each layer of a
group, and all pages are of one size, so any group can use any block.
"""

from collections import Counter
from typing import NamedTuple

from fitcheck.analysis.serving import states
from fitcheck.analysis.serving.deployment import Deployment
from fitcheck.replay.allocator import round_up
from fitcheck.spec.arithmetic import ceil_div
from fitcheck.spec.base import MIB
from fitcheck.spec.serving import CacheLayer

_GRANULE_BYTES = 2 * MIB
"""The unit in which CUDA maps virtual memory."""
_PADS_UP_TO = 1.5
"""With fewer than this many times as many layers of one kind as of another, each kind is one padded group."""


class Kind(NamedTuple):
    """What a layer keeps: keys and values for each token, or a state of fixed size."""

    token_bytes: int = 0
    window: int | None = None
    state_bytes: int = 0


class Blocks:
    """The layout of the cache on one card."""

    def __init__(self, deployment: Deployment, layers: list[CacheLayer]) -> None:
        self.deployment = deployment
        kinds = Counter(Kind(_token_bytes(deployment, layer), layer.window) for layer in layers if layer.kv_heads)
        kinds.update(
            Kind(state_bytes=states.state_bytes(deployment, layer)) for layer in layers if layer.state_elements
        )
        fewest, most = min(kinds.values(), default=1), max(kinds.values(), default=1)
        group_size = most if most < _PADS_UP_TO * fewest else fewest
        self.groups = {kind: ceil_div(count, group_size) for kind, count in kinds.items()}

        token_bytes = max((kind.token_bytes for kind in kinds), default=0)
        state_bytes = max((kind.state_bytes for kind in kinds), default=0)
        self.has_states = state_bytes > 0
        self.block_tokens = deployment.release.block_tokens
        if token_bytes and state_bytes:  # A state takes one page, so attention's pages grow to that size.
            self.block_tokens = round_up(ceil_div(state_bytes, token_bytes), self.block_tokens)
        self.page_bytes = max(self.block_tokens * token_bytes, state_bytes)
        self.group_size = group_size
        self.block_bytes = self.page_bytes * group_size

    def within(self, cache_bytes: int) -> int:
        """The blocks that fit. A cache that grows maps the pages of each layer in whole granules."""
        layer_bytes = max(0, cache_bytes) // self.group_size
        if self.deployment.release.grows_cache:
            layer_bytes -= layer_bytes % _GRANULE_BYTES
        return layer_bytes // self.page_bytes

    @property
    def table_bytes(self) -> int:
        """Each group has two tables of int32, with a row for each sequence and a column for each of its blocks."""
        columns = ceil_div(self.deployment.length, self.block_tokens)
        return sum(self.groups.values()) * 2 * self.deployment.sequences * columns * 4

    def of_request(self, length: int) -> int:
        return sum(count * self._of_group(kind, length) for kind, count in self.groups.items())

    def _of_group(self, kind: Kind, length: int) -> int:
        deployment = self.deployment
        if kind.state_bytes:
            return deployment.release.state_blocks
        tokens = self.block_tokens
        if self.page_bytes % (tokens * kind.token_bytes) == 0:  # A narrower layer fills its page with more tokens.
            tokens = self.page_bytes // kind.token_bytes
        if kind.window is None:
            return ceil_div(length, tokens)
        batches = deployment.options.pipeline_parallel_size + 1 if deployment.release.overlaps_batches else 1
        held = min(kind.window - 1 + batches * deployment.batched_tokens, length)
        return ceil_div(held, tokens) + 1  # A window need not start where a block does.

    def logged_tokens(self, blocks: int) -> int:
        """The size of the cache as the start-up log gives it."""
        if self.deployment.release.grows_cache:
            length = self.deployment.length
            return int(blocks / self.of_request(length) * length)
        return blocks // sum(self.groups.values()) * self.block_tokens


def _token_bytes(deployment: Deployment, layer: CacheLayer) -> int:
    element_bytes = deployment.element_bytes if deployment.options.kv_cache_dtype == "auto" else 1
    config = deployment.config
    if config.get("kv_lora_rank"):  # MLA keeps one latent for all heads, whole on every card.
        return int(config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)) * element_bytes
    return ceil_div(layer.kv_heads, deployment.shards) * layer.elements_per_head * element_bytes
