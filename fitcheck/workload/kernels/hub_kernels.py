"""The kernels that transformers fetches from the Hub when it loads a model onto a device."""

from typing import Any

from fitcheck.workload.kernels.library import KernelLibrary


class Library(KernelLibrary):
    def load_arguments(self) -> dict[str, Any]:
        return {"use_kernels": self.job.fused_kernels}
