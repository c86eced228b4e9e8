"""DeepSpeed's ZeRO with its fused Adam, buffer by buffer as `stage_1_and_2.py` and `stage3.py` allocate them."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from fitcheck.replay.tape import HOST
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.trace.ledger import Entry, Ledger
from fitcheck.workload import quantization
from fitcheck.workload.blueprint import DTYPES
from fitcheck.workload.libraries import swap

_SUB_GROUP = 10**9
"""Stage 3 updates this many elements at a time."""
_STATE_BYTES = {
    "adamw": 8,
    "adamw-fused": 8,
    "paged-adamw": 8,
    "adam8bit": 2,
    "paged-adam8bit": 2,
    "sgd": 0,
    "sgd-momentum": 4,
}


class ZeroOptimizer:
    def __init__(self, model: nn.Module, job: Job, ledger: Ledger) -> None:
        if job.optimizer not in _STATE_BYTES:
            raise Unsupported(f"ZeRO flattens parameters, which {job.optimizer} cannot work on. Use --optimizer adamw.")
        self.job, self.ledger, self.stage = job, ledger, job.zero_stage
        self.state: dict[Any, Any] = {}
        dtype = DTYPES[job.precision if job.autocast == "off" else job.autocast]
        self.width = dtype.itemsize
        self._held: dict[str, list[Entry]] = defaultdict(list)
        self._cast(model, dtype)
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.partition = -(-sum(parameter.numel() for parameter in self.trainable) // job.num_gpus)
        self.offloaded = job.offload != "none"
        self._hold("always", 4 * self.partition, "fp32 partition", "optimizer", self.offloaded)
        if self.stage == 3:
            self._partition_parameters(model)
        for parameter in self.trainable:
            parameter.register_post_accumulate_grad_hook(self._reduce)

    def enter(self, phase: str) -> None:
        """Called as each phase begins."""
        if phase == "optimizer":
            self._release("gathered")
            self._release("backward")
        if phase in ("forward", "eval") and self.stage == 3:
            self._release("gathered")
            self._hold("gathered", self.width * self._ahead, "gathered parameters", "weight")
        if phase == "backward" and self.stage < 3 and not self._held["backward"]:
            for _ in range(1 + self.job.zero_overlap):
                self._hold("backward", self.width * self.job.zero_reduce_bucket, "reduce bucket", "overhead")

    def step(self) -> None:
        if not self._held["state"]:
            self._hold(
                "state", _STATE_BYTES[self.job.optimizer] * self.partition, "Adam state", "optimizer", self.offloaded
            )
        if self.stage == 1:  # Only now are the gradients reduced, and all but this rank's dropped.
            self._keep_partition()
            for parameter in self.trainable:
                parameter.grad = None
        count = min(self.partition, _SUB_GROUP) if self.stage == 3 else self.partition
        if not self.offloaded:
            if self.stage == 3:
                self._hold("flat", self.width * count, "flattened gradients", "gradient")
            self._hold("flat", 4 * count, "fp32 gradients", "gradient")
        self.ledger.note_op("host adam" if self.offloaded else "fused adam", torch.float32, 0, 28 * self.partition)
        if self.stage < 3:
            self.ledger.note_op("collective allgather", torch.half, 0, self.width * self.partition * self.job.num_gpus)
        self._release("flat")
        self._release("gradients")

    def _cast(self, model: nn.Module, dtype: torch.dtype) -> None:
        """DeepSpeed does not autocast: it converts the whole model, adapters too. Stage 3 keeps none of it whole."""
        for parameter in model.parameters():
            entry = self.ledger.entry(parameter)
            if self.stage == 3 and entry:
                self.ledger.free(entry)
            if parameter.is_floating_point() and not quantization.is_packed(parameter):
                with swap(self.ledger, "recording", self.stage < 3):
                    parameter.data = parameter.data.to(dtype)
                if entry:
                    self.ledger.label(parameter, entry.kind, entry.module)

    def _partition_parameters(self, model: nn.Module) -> None:
        """A parameter is gathered while it is used. Some stay for reuse, and the next ones are fetched ahead."""
        job, whole = self.job, 0
        for parameter in model.parameters():
            entry = self.ledger.track(parameter, "parameter")
            persistent = parameter.numel() <= job.zero_persist
            entry.unpacks = not persistent
            whole += 0 if persistent else parameter.nbytes // self.width
            self._hold("always", -(-parameter.nbytes // job.num_gpus), "partition", entry.kind, job.offload == "all")
            if persistent:
                self._hold("always", parameter.nbytes, "persistent parameter", entry.kind)
        # Between its forward and its backward use, each later parameter is fetched twice.
        self._ahead = min(whole, min(job.zero_max_live, job.zero_max_reuse // 2) + job.zero_prefetch_bucket)
        self._gather_bytes = 2 * self.width * whole
        self._hold("always", self.width * job.zero_reduce_bucket, "reduce bucket", "overhead")
        self._hold("always", self.width * self.partition, "gradient partition", "gradient", self.offloaded)

    def _reduce(self, parameter: Tensor) -> None:
        """From stage 2, a gradient goes into the bucket as soon as it is ready."""
        self.ledger.note_op("collective reduce_scatter", parameter.dtype, 0, parameter.nbytes)
        if self.stage == 3 and parameter is self.trainable[0]:
            self.ledger.note_op("collective allgather", parameter.dtype, 0, self._gather_bytes)
        if self.stage == 2:
            self._keep_partition()
        if self.stage > 1:
            parameter.grad = None

    def _keep_partition(self) -> None:
        if not self._held["gradients"]:
            width = 4 if self.offloaded else self.width
            self._hold("gradients", width * self.partition, "gradient partition", "gradient", self.offloaded)

    def _hold(self, until: str, nbytes: int, name: str, kind: str, on_host: bool = False) -> None:
        with swap(self.ledger, "stream", HOST if on_host else 0), swap(self.ledger, "module", ""):
            self._held[until].append(self.ledger.allocate(nbytes, f"ZeRO {name}", kind))

    def _release(self, until: str) -> None:
        for entry in self._held.pop(until, ()):
            self.ledger.free(entry)
