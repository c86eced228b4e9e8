"""Serving with transformers: a real `generate`, of a prefill and one decode step."""

from typing import Any

import torch

from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.workload import anatomy, batches, kernels, lora
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.machine import Machine


class Generation:
    """A `Step` of generation. The job's sequence length is the whole context, which the cache holds at the end."""

    steps_to_settle = 2

    def __init__(self, model: Model, job: Job, machine: Machine) -> None:
        self.job, self.machine = job, machine
        self.blueprint = Blueprint(model, job, use_cache=True)
        self.notes: list[str] = []
        self.cache: list[torch.Tensor] = []

    def load(self) -> None:
        if not self.blueprint.generates_text:
            raise Unsupported(
                f"{self.blueprint.model.id} is not a causal language model, so it has no KV cache to size."
            )
        self.base: Any = self.machine.load(self.blueprint)
        self.adapted: Any = lora.add_adapters(self.base, self.job, self.notes) if self.job.adapters else self.base
        self.model = self.adapted.eval().requires_grad_(False)
        self.sizes = anatomy.parameter_sizes(self.model)
        self.machine.adopt(self.model)
        self.machine.mark("loaded")
        prompt = self.job.but(seq_len=max(1, self.job.seq_len - 1))
        batch = batches.make_batch(Blueprint(self.blueprint.model, prompt), self.base, self.job.batch_size, self.notes)
        del batch["labels"]
        self.batch = batches.to_device(batch, self.machine.device, self.blueprint.dtype)

    def step(self) -> None:
        self.cache = []
        self.machine.mark("step")
        self.machine.mark("forward")
        settings = self.base.generation_config
        settings.eos_token_id, settings.pad_token_id, settings.cache_implementation = None, 0, None
        settings.use_cache = True  # A checkpoint that was saved in training may say otherwise.
        with kernels.during_step(kernels.libraries_of(self.job, self.machine)):
            outputs = self.model.generate(**self.batch, max_new_tokens=2, do_sample=False, return_dict_in_generate=True)
        self.cache = tensors_in([value for name, value in outputs.items() if name != "sequences"])

    def kept(self) -> list[tuple[str, torch.Tensor]]:
        return [("cache", tensor) for tensor in self.cache]


def tensors_in(value: Any, depth: int = 5) -> list[torch.Tensor]:
    """The tensors that a cache object holds, however it nests them."""
    if isinstance(value, torch.Tensor):
        return [value]
    if "Cache" in type(value).__name__ or "Layer" in type(value).__name__:
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if not depth or not isinstance(value, list | tuple):
        return []
    return [tensor for item in value for tensor in tensors_in(item, depth - 1)]
