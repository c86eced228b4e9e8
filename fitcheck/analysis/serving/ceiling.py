"""The decode speed that memory bandwidth allows."""

from collections.abc import Callable

from fitcheck.analysis.serving.deployment import experts_per_token
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.serving import Inventory, Weight


def decode_ceiling(
    inventory: Inventory, gpu: Gpu, bytes_of: Callable[[Weight], int], cache_bytes: float, batch_size: int
) -> float | None:
    """Tokens a second. A step reads the cache and every weight that it uses; of experts, at least one token's."""

    def share_read(weight: Weight) -> float:
        if weight.role == "tower" or (weight.role == "embedding" and not inventory.tied):
            return 0
        if weight.role == "expert":
            return experts_per_token(inventory.config) / weight.shape[0]
        return 1

    if gpu.bandwidth_gb_s is None:
        return None
    read_bytes = sum(bytes_of(weight) * share_read(weight) for weight in inventory.weights) + cache_bytes
    return batch_size * gpu.bandwidth_gb_s * 1e9 / read_bytes
