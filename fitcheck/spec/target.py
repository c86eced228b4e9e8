"""What a trace needs to know of the device. Cards that agree here share their tapes."""

from typing import NamedTuple

from fitcheck.spec.base import MIB
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.release import USUAL, Release


class Target(NamedTuple):
    kind: str
    """cuda, rocm or cpu."""
    capability: tuple[int, int] = (0, 0)
    workspace_bytes: int = 0
    """What the BLAS library takes from the allocator for each thread."""
    torch_version: Release = USUAL
    """The release whose kernels are modelled. It need not be the one that runs the trace."""

    @property
    def on_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def lt_workspace_bytes(self) -> int:
        """What cuBLASLt, which serves a linear layer with a bias, keeps for each thread.

        Before torch 2.9 it keeps nothing between calls, and from 2.12 it shares the workspace of cuBLAS.
        """
        return MIB if self.kind == "cuda" and (2, 9) <= self.torch_version <= (2, 11) else 0

    @property
    def efficient_gqa(self) -> bool:
        """Whether SDPA's memory-efficient kernel takes grouped queries."""
        return self.kind == "cuda" and self.torch_version >= (2, 14)

    @property
    def prefers_cudnn(self) -> bool:
        """Whether SDPA tries cuDNN first, as it does on Hopper and the B200.

        torch asks for a recent cuDNN, and 2.11 is the first release whose build on PyPI has one.
        """
        return self.kind == "cuda" and self.capability[0] in (9, 10) and self.torch_version >= (2, 11)

    @classmethod
    def of(cls, gpu: Gpu, torch_version: Release = USUAL) -> "Target":
        if gpu.rocm:
            hipblas_mib = 128 if gpu.compute_capability == "gfx950" else 32
            return cls("rocm", gpu.capability, (hipblas_mib + 76) * MIB, torch_version)
        major, minor = gpu.capability
        large = major == 9 or (major > 9 and torch_version >= (2, 12))
        # Only in generation 8 does the minor version decide which kernels there are.
        capability = (major, minor if major == 8 else 0)
        return cls("cuda", capability, 32 * MIB if large else 8_519_680, torch_version)


CPU = Target("cpu")
