"""The Machine that a Workload runs on while it is traced."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from fitcheck.replay.tape import HOST, Fold
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.trace import device_map, folding, loading, offload, packed
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.standins import ddp, liger, losses, zero
from fitcheck.workload import anatomy, quantization
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.head_loss import trl_chunked_loss
from fitcheck.workload.libraries import swap
from fitcheck.workload.machine import HeadLoss


class MetaMachine:
    device = torch.device("meta")

    def __init__(self, recorder: Recorder, job: Job, may_fold: bool) -> None:
        self.recorder, self.ledger, self.target = recorder, recorder.ledger, recorder.target
        self.job, self.may_fold = job, may_fold
        self.fold: Fold | None = None
        self._trainable: list[weakref.ref[nn.Parameter]] = []
        """Weak, since FSDP replaces the parameters and the old ones must be freed."""
        self._offloads = job.fsdp and job.offload == "all"
        self._zero_buffers = zero.Buffers(self.ledger)

    def load(self, blueprint: Blueprint) -> nn.Module:
        ledger, bnb = self.ledger, blueprint.bnb_config
        with ledger.paused():
            model = loading.skeleton(blueprint)
        form = self._packed_format(blueprint)
        final_bytes = loading.final_bytes(model, four_bit=bnb is not None and bnb.load_in_4bit)
        self._describe(model, blueprint, final_bytes)
        self.fold = folding.plan_fold(model, margin=2 if self.job.fsdp else 1) if self.may_fold else None
        if self.fold:
            folding.cut(model, self.fold)
        self.adopt(model)
        spread = self.job.parallel == "device-map" and self.job.num_gpus > 1
        if spread:
            device_map.place(model, blueprint, ledger)
        if form:
            packed.pack(model, form, ledger)
        if bnb is not None or (spread and not form):
            loading.load_with_device_map(
                model, ledger, final_bytes, None if blueprint.stored_in_bnb else blueprint.dtype
            )
        elif not blueprint.stays_on_host:
            loading.move_module_by_module(model, ledger)
        ledger.module = ""
        return model

    def on_host(self) -> AbstractContextManager[None]:
        return self.ledger.paused()

    def adopt(self, model: nn.Module) -> None:
        self.recorder.scopes.name(model)
        for name, module in model.named_modules():
            name = anatomy.plain_name(name)
            for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    adapter = "lora_" in f"{name}.{leaf}" or "modules_to_save" in name
                    with self.ledger.paused():
                        self.ledger.track(anatomy.local(tensor), "parameter")
                    self.ledger.label(tensor, "lora" if adapter else "weight", name)
        self._trainable = [weakref.ref(it) for it in model.parameters() if it.requires_grad] or self._trainable

    def mark(self, label: str) -> None:
        if self.ledger.phase == "backward":
            for parameter in (reference() for reference in self._trainable):
                if parameter is not None and parameter.grad is not None:
                    self.ledger.label(parameter.grad, "gradient")
                    if self._offloads and label == "optimizer":  # FSDP keeps it on the card until now.
                        offload.move_to_host(parameter.grad, self.ledger)
        self.ledger.mark(label)
        if self._offloads:
            self.ledger.stream = HOST if label == "optimizer" else 0

    def offload_parameters(self, model: nn.Module) -> None:
        """FSDP's offload: shards, their gradients and the optimizer live on the host."""
        for parameter in model.parameters() if self._offloads else ():
            offload.keep_on_host(parameter, self.ledger)

    def empty_cache(self) -> None:
        self.ledger.mark("empty_cache")

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        with swap(self.ledger, "stream", HOST):
            return tensor.detach().clone()

    def head_loss(self, name: str) -> HeadLoss:
        if name == "chunked" and not self.target.on_gpu:
            return trl_chunked_loss  # Without Triton it is plain PyTorch, and can be traced.
        return losses.head_loss(self.recorder, name)

    def apply_liger(self, model: nn.Module) -> None:
        liger.apply(self.recorder, model)

    def replicate(self, model: nn.Module, finds_unused: bool) -> nn.Module:
        return ddp.replicate(model, self.ledger, finds_unused)

    def zero_engine(self, model: nn.Module, job: Job) -> nn.Module:
        return zero.initialize(model, job, self._zero_buffers)

    def _packed_format(self, blueprint: Blueprint) -> packed.Format | None:
        """How the checkpoint's weights stay packed on the GPU, if they do and bitsandbytes is not what packs them."""
        stored, job = blueprint.model.quantization, self.job
        if not stored or job.dequantize or blueprint.stored_in_bnb:
            return None
        form = packed.read_format(stored)
        if form.name == "MXFP4" and not blueprint.use_cache:
            self.ledger.warnings.append("MXFP4 has no backward kernel: to train, its experts are unpacked to 16 bits.")
            return None
        if form.name == "FP8" and self.target.capability < (8, 9):
            self.ledger.warnings.append("This card has no FP8 kernels, so transformers unpacks the weights to 16 bits.")
            return None
        if job.quant != "none" or job.sharded:
            raise Unsupported(
                f"the checkpoint is packed as {form.name}, which cannot be quantized again or sharded. "
                "Add --dequantize."
            )
        self.ledger.assumptions.append(f"Weights stay packed as {form.name}; each matmul briefly holds a 16-bit copy.")
        self.ledger.facts["unmeasured"] = True
        return form

    def _describe(self, model: Any, blueprint: Blueprint, final_bytes: int) -> None:
        """What only the whole model can tell."""
        stack = anatomy.layer_stack(model)
        self.ledger.facts |= {
            "stack": stack[0] if stack else "",
            "layers": len(stack[1]) if stack else 0,
            "vocab_size": getattr(model.config.get_text_config(), "vocab_size", None),
            "model_bytes": final_bytes,
            "largest_tensor_bytes": max(parameter.nbytes for parameter in model.parameters()),
            "attn_impl": model.config.get_text_config()._attn_implementation,
            "task": blueprint.task,
            "quantizes": blueprint.bnb_config is not None,
        }
        experts = sum(
            weight.nbytes for _, weight in anatomy.expert_weights(model) if not quantization.is_packed(weight)
        )
        if experts and blueprint.bnb_config is not None:
            upcast = self.job.kbit_prep != "none" and not self.job.sharded and not blueprint.use_cache
            self.ledger.warnings.append(
                (
                    f"bitsandbytes quantizes only nn.Linear: the fused experts, {experts / 2**30:,.1f} GiB, "
                    "are not quantized"
                )
                + (", and k-bit preparation doubles them to fp32 (--kbit-prep none avoids that)." if upcast else ".")
            )
