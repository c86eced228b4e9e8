"""Stage 3. Every parameter is split among the ranks, and so is its gradient as soon as it is reduced."""

from typing import Any

import torch
from torch import Tensor, nn

from fitcheck.spec.job import Job
from fitcheck.trace import host
from fitcheck.trace.standins.zero import hooks
from fitcheck.trace.standins.zero.buffers import Buffers, share
from fitcheck.trace.standins.zero.engine import Engine
from fitcheck.trace.standins.zero.fetching import Fetcher
from fitcheck.trace.standins.zero.gathering import Gatherer

_SUB_GROUP = 10**9
"""sub_group_size: a sub-group ends with the parameter that brings its partitions to this many elements."""
_NORM_CHUNK = 250_000_000
"""With offload, a gradient's norm is taken over this many elements at a time."""


class PartitionedEngine(Engine):
    def __init__(self, module: nn.Module, job: Job, memory: Buffers) -> None:
        super().__init__(module, job, memory)
        host.cast(module, self.dtype, self.ledger)
        self.gatherer = Gatherer(job, self.memory)
        self.partitions = {parameter: self._partition(parameter) for parameter in module.parameters()}
        for buffer in module.buffers():
            host.bring_to_device(buffer, self.ledger)
        self.fetcher = Fetcher(job, self.gatherer)
        hooks.install(module, self.fetcher)
        self.sub_groups = [sub_group for group in self.groups for sub_group in self._split(group)]
        self.waiting: list[nn.Parameter] = []
        """The parameters whose gradients the next reduction takes."""
        if self.groups:
            self._prepare_training([parameter for group in self.groups for parameter in group])

    def forward(self, **batch: Any) -> Any:
        with hooks.linear_that_saves_the_parameter():
            return self.module(**batch)

    def backward(self, loss: Tensor) -> None:
        with hooks.linear_that_saves_the_parameter():  # For what checkpointing recomputes.
            super().backward(loss)

    def finish_backward(self) -> None:
        self._reduce()
        self.fetcher.finish_backward()

    def step(self) -> None:
        self.fetcher.release_all(list(self.partitions))
        pieces = [[self._share(parameter) for parameter in sub_group] for sub_group in self.sub_groups]
        if not self.offloaded:
            if self.dtype == torch.float16:
                with self.memory.on(self.reduce_stream):
                    torch.isinf(self.gradients)  # The check for overflow.
            self.take_norms([count for sub_group in pieces for count in sub_group])
        for master, counts in zip(self.masters, pieces, strict=True):
            if not self.offloaded:
                master.grad = self.flat_fp32_gradient(counts, self.dtype)
            self.update(master)
            if self.job.offload == "optimizer":  # The update comes to the card in fp32, unless the CPU has AVX-512.
                self.memory.new(master.numel(), torch.float32, "updated partition", "optimizer")
        for parameter in filter(self.fetcher.persists, self.partitions):
            self.gatherer.gather_now(parameter)

    def _share(self, parameter: nn.Parameter) -> int:
        return share(parameter.numel(), self.job.num_gpus)

    def _partition(self, parameter: nn.Parameter) -> Tensor:
        """As zero.Init: the parameter comes to the card whole, and goes once this rank's part is copied out."""
        kind = self.gatherer.kinds[parameter] = self.ledger.track(parameter, "parameter").kind
        host.bring_to_device(parameter, self.ledger)
        partition = self.memory.new(
            self._share(parameter), parameter.dtype, "partition", kind, self.job.offload == "all"
        )
        host.take_off_device(parameter, self.ledger)
        return partition

    def _split(self, group: list[nn.Parameter]) -> list[list[nn.Parameter]]:
        sub_groups: list[list[nn.Parameter]] = [[]]
        count = 0
        for parameter in group:
            if count >= _SUB_GROUP:
                sub_groups.append([])
                count = 0
            sub_groups[-1].append(parameter)
            count += self._share(parameter)
        return sub_groups

    def _prepare_training(self, trained: list[nn.Parameter]) -> None:
        sizes = [sum(map(self._share, sub_group)) for sub_group in self.sub_groups]
        if self.job.offload != "all":  # The partitions are joined in one buffer, by way of the host.
            self.partitions.update(dict.fromkeys(trained, torch.empty(0)))
            self.memory.empty_cache()
            self.kept.append(self.memory.new(sum(sizes), self.dtype, "partition", self.gatherer.kinds[trained[0]]))
        self._make_masters(sizes)
        if not self.offloaded:  # It is allocated once and dropped, which leaves its segment in the cache.
            self.memory.briefly(max(sizes), torch.float32, "fp32 gradients")
        self.kept.append(self.memory.new(self.job.zero_reduce_bucket, self.dtype, "reduce bucket", "overhead"))
        self.gradients = self.memory.new(sum(sizes), self.dtype, "gradient partition", "gradient", self.offloaded)
        self.make_optimizer()
        for parameter in trained:  # DeepSpeed gathers each one to hook it.
            self.gatherer.gather_now(parameter)
            parameter.register_post_accumulate_grad_hook(self._add_to_bucket)
            self.gatherer.release(parameter)

    def _make_masters(self, sizes: list[int]) -> None:
        """Each is a clone of a converted copy, which lives until the next is made. fp32 weights serve as they are."""
        converted = None
        for size in sizes:
            if self.dtype == torch.float32 and not self.offloaded:
                with self.ledger.paused():
                    self.masters.append(torch.empty(size, device="meta"))
                continue
            converted = self.memory.new(size, torch.float32, "fp32 partition", "optimizer", self.offloaded)
            self.masters.append(self.memory.new(size, torch.float32, "fp32 partition", "optimizer", self.offloaded))
        del converted

    def _add_to_bucket(self, parameter: nn.Parameter) -> None:
        """A gradient that is larger than the bucket stays where it is, and is reduced alone."""
        self.ledger.label(parameter.grad, "gradient")
        if sum(it.numel() for it in self.waiting) + parameter.numel() > self.job.zero_reduce_bucket:
            self._reduce()
        self.waiting.append(parameter)
        if parameter.numel() <= self.job.zero_reduce_bucket:
            parameter.grad = None

    def _reduce(self) -> None:
        """The gradients are copied so that each rank's parts lie together, unless one alone divides evenly."""
        if not self.waiting:
            return
        count = sum(map(self._share, self.waiting)) * self.job.num_gpus
        in_place = len(self.waiting) == 1 and self.waiting[0].numel() == count
        with self.memory.on(self.reduce_stream):
            by_rank = self.memory.new(0 if in_place else count, self.dtype, "flattened bucket", "gradient")
            self.memory.communicate("reduce_scatter", self.dtype, count)
            for parameter in reversed(self.waiting) if self.offloaded else ():
                self._offload_gradient(self._share(parameter))
        for parameter in self.waiting:
            parameter.grad = None
        self.waiting = []
        del by_rank

    def _offload_gradient(self, count: int) -> None:
        """The host's sum comes back to the card, where its norm is taken and it is converted to fp32."""
        summed = self.memory.new(count, self.dtype, "gradient partition", "gradient")
        if self.at_boundary:
            self.take_norms([min(_NORM_CHUNK, count - start) for start in range(0, count, _NORM_CHUNK)])
            if self.dtype != torch.float32:
                self.memory.briefly(count, torch.float32, "fp32 gradients")
        del summed
