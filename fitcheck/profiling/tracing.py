"""Traces a Subject, or a transformers job, with every allocation and operator attributed to a line of code."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fitcheck.profiling.redirect import cuda_means
from fitcheck.profiling.subject import Subject, apply_checkpoints, showing_the_users_lines, users_line
from fitcheck.replay.tape import Tape
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.target import Target
from fitcheck.trace.kernels import bnb
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.scopes import Scopes
from fitcheck.trace.session import recording
from fitcheck.trace.tracer import STEPS, trace
from fitcheck.workload import anatomy
from fitcheck.workload.libraries import quiet, swap

_META = torch.device("meta")


def trace_job(model: Model, job: Job, target: Target, checkpointed: Sequence[str] = ()) -> Tape:
    scopes = Scopes(partial(users_line, inside="/modeling_"))
    return trace(model, job, target, fold=False, scopes=scopes, prepare=partial(apply_checkpoints, names=checkpointed))


def trace_subject(subject: Subject, batch_size: int | None, target: Target, checkpointed: Sequence[str] = ()) -> Tape:
    """The user's iteration is opaque, so its phases are told by the call of backward."""
    recorder = Recorder(target, Scopes(users_line))
    ledger, backward = recorder.ledger, torch.autograd.backward
    born: dict[int, str] = {}

    def note_birth(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        born.setdefault(id(parameter), users_line(sys._getframe(1)))

    def label_state(optimizer: Any, *_: object) -> None:
        for value in (value for state in optimizer.state.values() for value in state.values()):
            if isinstance(value, torch.Tensor):
                ledger.label(value, "optimizer")

    def marked_backward(*args: Any, **kwargs: Any) -> None:
        if ledger.phase == "backward":  # A reentrant checkpoint's own.
            backward(*args, **kwargs)
            return
        ledger.mark("backward")
        backward(*args, **kwargs)
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                ledger.label(parameter.grad, "gradient", name.rpartition(".")[0])
        ledger.mark("optimizer")

    with ExitStack() as stack:
        for context in (
            showing_the_users_lines(subject.name),
            quiet(),
            bnb.without_a_driver(recorder),
            recording(recorder, []),
            cuda_means(_META),
        ):
            stack.enter_context(context)
        stack.callback(nn.modules.module.register_module_parameter_registration_hook(note_birth).remove)
        stack.callback(register_optimizer_step_post_hook(label_state).remove)
        stack.enter_context(swap(torch.autograd, "backward", marked_backward))
        model, step, size = subject.build(_META, batch_size, checkpointed)
        _label_loaded(recorder, model, born)
        for _ in range(STEPS):
            ledger.mark("step")
            ledger.mark("forward")
            step()
        census, layers = anatomy.census(model), anatomy.layer_stack(model)
        ledger.facts |= {
            "total_params": sum(count for _, count, _ in census),
            "trainable_params": sum(count for _, count, trained in census if trained),
            "stack": layers[0] if layers else "",
            "batch_size": size,
            "attention": " + ".join(f"sdpa {backend}" for backend in sorted(recorder.attention)) or None,
        }
        return ledger.close()


def _label_loaded(recorder: Recorder, model: nn.Module, born: dict[int, str]) -> None:
    """What the providers made and the model does not own is input."""
    ledger = recorder.ledger
    recorder.scopes.name(model)
    for entry in ledger.recorded:
        entry.kind = "activation"
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        ledger.label(tensor, "weight", name.rpartition(".")[0])
        if weight := ledger.entry(tensor):
            weight.line = born.get(id(tensor), "")
    ledger.mark("loaded")
