"""The Workload: a Job's model, adapters and optimizer, and the loop that steps them."""

from contextlib import nullcontext
from typing import Any

import torch

from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.workload import anatomy, attention, batches, checkpointing, loops, lora, parallel, quantization, zero
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.head_loss import fuse_head
from fitcheck.workload.machine import Machine
from fitcheck.workload.optimizers import Updater, ZeroUpdater


class Workload:
    def __init__(self, model: Model, job: Job, machine: Machine) -> None:
        self.job, self.machine = job, machine
        self.blueprint = Blueprint(model, job)
        self.notes: list[str] = []
        self.loss = "chunked" if job.loop in ("sft", "dpo") and job.loss == "standard" else job.loss
        self.reference: Any = None

    def load(self) -> None:
        job, machine = self.job, self.machine
        self._refuse_mismatches()
        self.base = self._load_base()
        self._freeze()
        if job.grad_checkpoint:
            checkpointing.enable_checkpointing(self.base, job.checkpoint_layers)
        with machine.on_host() if self.blueprint.stays_on_host else nullcontext():
            self.adapted: Any = self.base if job.no_lora else lora.add_adapters(self.base, job, self.notes)
            parallel.upcast_before_sharding(self.adapted, self.blueprint)
        self.adapted.train()
        self.census = anatomy.census(self.adapted)
        machine.adopt(self.adapted)
        if job.loop == "dpo" and job.no_lora:
            self.reference = parallel.place_reference(self._load_base().eval().requires_grad_(False), job, machine)
        self.model: Any = parallel.distribute(self.adapted, job, machine)
        machine.mark("loaded")
        self.updater = ZeroUpdater(self.model) if job.zero_stage else Updater(self.model, job)
        self.loop = loops.LOOPS[job.loop](self)

    def step(self) -> None:
        self.machine.mark("step")
        with attention.sdpa_backend(self.job.sdpa_backend):
            self.loop.step()
            if self.job.eval_batch_size:
                self.machine.mark("eval")
                self.loop.evaluate(self.job.eval_batch_size)

    def host_batch(self, rows: int) -> batches.Batch:
        return batches.make_batch(self.blueprint, self.base, rows, self.notes)

    def _refuse_mismatches(self) -> None:
        job, blueprint = self.job, self.blueprint
        _ = blueprint.config
        zero.refuse_optimizer(job)
        if self.loss != "standard" and not blueprint.generates_text:
            raise Unsupported(
                "TRL's loops and the fused losses are for causal language models. "
                "Use --loop trainer and --loss standard."
            )
        if job.loop == "dpo" and self.loss != "chunked":
            raise Unsupported("DPOTrainer always uses TRL's chunked log-probabilities. Drop --loss.")
        if job.sharded and blueprint.bnb_config is not None and blueprint.bnb_config.load_in_8bit:
            raise Unsupported("int8 weights cannot be sharded. Use --quant nf4, or --parallel ddp.")

    def _load_base(self) -> Any:
        model = self.machine.load(self.blueprint)
        if self.job.liger_kernels:
            self.machine.apply_liger(model)
        if self.loss != "standard":
            gathers_rows = self.loss == "chunked" and self.machine.target.on_gpu
            fuse_head(model, self.machine.head_loss(self.loss), gathers_rows)
        if self.job.loop == "dpo":
            for module in model.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0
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
