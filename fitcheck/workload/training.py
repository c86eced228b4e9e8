"""The Workload: a Job's model, adapters and optimizer, and the loop that steps them."""

from collections.abc import Iterator
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch

from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.workload import anatomy, checkpointing, kernels, lora, quantization
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.loops.loop import TrainingLoop
from fitcheck.workload.machine import Machine
from fitcheck.workload.parallel.mode import ParallelMode
from fitcheck.workload.step import TRAINING_STEPS


class Workload:
    """A `Step` of training."""

    steps_to_settle = TRAINING_STEPS

    def __init__(self, model: Model, job: Job, machine: Machine) -> None:
        job = job.collated()
        self.job, self.machine = job, machine
        self.blueprint = Blueprint(model, job)
        self.notes: list[str] = []
        self.reference: Any = None
        self.libraries = kernels.libraries_of(job, machine)
        self.mode: ParallelMode = _module("parallel", job.parallel_entry.module).Mode(job, machine)
        self.loop: TrainingLoop = _module("loops", job.loop_entry.module).Loop(self)

    def load(self) -> None:
        job, machine = self.job, self.machine
        self._refuse_mismatches()
        self.base = self._load_base()
        self._freeze()
        if job.grad_checkpoint:
            checkpointing.enable_checkpointing(self.base, job.checkpoint_layers)
        with machine.on_host() if self.blueprint.stays_on_host else nullcontext():
            self.adapted = self.base if job.no_lora else self._with_adapters()
            self.mode.before_distributing(self.adapted, self.blueprint)
        self.adapted.train()
        self.sizes = anatomy.parameter_sizes(self.adapted)
        machine.adopt(self.adapted)
        if self.loop.needs_reference:
            reference = self._load_base().eval().requires_grad_(False)
            self.loop.prepare_reference(reference)
            machine.adopt(reference)
            self.reference = self.mode.distribute_frozen(reference)
        self.model: Any = self.mode.distribute(self.adapted)
        machine.mark("loaded")
        self.updater = self.mode.updater(self.model)
        self.loop.start()

    def step(self) -> None:
        self.machine.mark("step")
        with kernels.during_step(self.libraries):
            self.loop.step()
            if self.job.eval_batch_size:
                self.machine.mark("eval")
                self.loop.evaluate(self.job.eval_batch_size)

    def kept(self) -> Iterator[tuple[str, torch.Tensor]]:
        for tensor in self.updater.state():
            yield "optimizer", tensor
        for _, master in self.updater.masters:
            yield "optimizer", master

    def _refuse_mismatches(self) -> None:
        job, blueprint = self.job, self.blueprint
        _ = blueprint.config
        if job.computed_loss != "standard" and not blueprint.generates_text:
            raise Unsupported(
                "TRL's loops and the fused losses are for causal language models. "
                "Use --loop trainer and --loss standard."
            )
        if job.sharded and blueprint.bnb_config is not None and blueprint.bnb_config.load_in_8bit:
            raise Unsupported("int8 weights cannot be sharded. Use --quant nf4, or --parallel ddp.")

    def _load_base(self) -> Any:
        model = self.machine.load(self.blueprint)
        if self.job.upcast != "none" and self.blueprint.bnb_config is None and not self.job.sharded:
            quantization.upcast_unquantized(model, self.job)
        for library in self.libraries:
            library.apply(model)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout) and not self.loop.keeps_dropout:
                module.p = 0
        return model

    def _with_adapters(self) -> Any:
        model = lora.add_adapters(self.base, self.job, self.notes, self.loop.keeps_dropout)
        self.loop.prepare_adapters(model)
        return model

    def _freeze(self) -> None:
        if self.blueprint.bnb_config is not None:
            quantization.prepare_for_training(self.base, self.job, self.machine)
        if self.blueprint.task == "image-text" and not self.job.train_vision:
            self.notes.append(
                "The vision tower is frozen" + ("." if self.job.images else " and idle: batches are text only.")
            )
            for name, parameter in self.base.named_parameters():
                if anatomy.in_tower(name):
                    parameter.requires_grad_(False)


def _module(family: str, name: str) -> Any:
    return import_module(f"fitcheck.workload.{family}.{name}")
