"""The kernels of state-space layers, which transformers fetches from the Hub when it loads onto a device."""

from typing import Any

from fitcheck.workload.kernels.library import KernelLibrary


class Library(KernelLibrary):
    def load_arguments(self) -> dict[str, Any]:
        return {"device_map": {"": self.machine.device}} if self.job.fused_kernels else {}
