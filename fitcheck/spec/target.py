"""What a trace needs to know of the device. Cards that agree here share their tapes."""

from typing import NamedTuple

from fitcheck.spec.base import MIB
from fitcheck.spec.gpu import Gpu


class Target(NamedTuple):
    kind: str
    """cuda, rocm or cpu."""
    capability: tuple[int, int] = (0, 0)
    workspace_bytes: int = 0
    """What the BLAS library takes from the allocator for each thread."""
    efficient_gqa: bool = False
    """SDPA's memory-efficient kernel takes grouped queries, as it does on NVIDIA's cards from torch 2.14."""

    @property
    def on_gpu(self) -> bool:
        return self.kind != "cpu"

    @classmethod
    def of(cls, gpu: Gpu, torch_version: tuple[int, ...] = (2, 13)) -> "Target":
        if gpu.rocm:
            return cls("rocm", gpu.capability, ((128 if gpu.compute_capability == "gfx950" else 32) + 76) * MIB)
        major, minor = gpu.capability
        large = major == 9 or (major > 9 and torch_version >= (2, 12))
        # Only in generation 8 does the minor version decide which kernels there are.
        capability = (major, minor if major == 8 else 0)
        return cls("cuda", capability, 32 * MIB if large else 8_519_680, torch_version >= (2, 14))


CPU = Target("cpu")
