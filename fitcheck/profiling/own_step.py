"""A user's own step, as a `Step`. Their iteration is opaque, so its phases are told from what it calls."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from fitcheck.profiling.subject import Subject, users_line
from fitcheck.spec.errors import Unsupported
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.workload import anatomy
from fitcheck.workload.patches import current, patch
from fitcheck.workload.step import TRAINING_STEPS


class OwnStep:
    steps_to_settle = TRAINING_STEPS

    def __init__(
        self, subject: Subject, machine: MetaMachine, batch_size: int | None, checkpointed: Sequence[str]
    ) -> None:
        self.subject, self.batch_size, self.checkpointed = subject, batch_size, checkpointed
        self.machine, self.ledger = machine, machine.ledger
        self.notes: list[str] = []
        self._lines_of_parameters: dict[int, str] = {}
        self._went_backward = self._built_a_graph = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Must last from before the load until after the last step."""
        self._backward = current("torch.autograd.backward")
        with ExitStack() as stack:
            for handle in (
                nn.modules.module.register_module_parameter_registration_hook(self._note_line),
                register_optimizer_step_pre_hook(self._begin_update),
                register_optimizer_step_post_hook(self._label_state),
            ):
                stack.callback(handle.remove)
            stack.enter_context(patch("torch.autograd.backward", self._marked_backward))
            self.machine.recorder.before_tracked_work = self._begin_forward
            yield

    def load(self) -> None:
        """What the providers made and the model does not own is input."""
        ledger = self.ledger
        self.base, self._iteration, size = self.subject.build(self.machine.device, self.batch_size, self.checkpointed)
        self.sizes = anatomy.parameter_sizes(self.base)
        layers = anatomy.layer_stack(self.base)
        ledger.facts.stack = layers[0] if layers else ""
        ledger.facts.batch_size = size
        self.machine.recorder.scopes.name(self.base)
        for entry in ledger.recorded:
            entry.kind = "activation"
        for name, tensor in (*self.base.named_parameters(), *self.base.named_buffers()):
            ledger.label(tensor, "weight", name.rpartition(".")[0])
            if weight := ledger.entry(tensor):
                weight.line = self._lines_of_parameters.get(id(tensor), "")
        ledger.mark("loaded")

    def step(self) -> None:
        self.ledger.mark("step")
        self.ledger.mark("forward")
        self._iteration()

    def kept(self) -> list[tuple[str, torch.Tensor]]:
        """The optimizers' state is labelled as each one steps."""
        return []

    def refuse_without_backward(self) -> None:
        """A step that trains nothing, or ran with no graph, is inference. Any other has skipped its backward pass."""
        if self._went_backward or not self._built_a_graph:
            return
        guesses = "".join(f" {guess}" for guess in dict.fromkeys(self.ledger.assumptions))
        raise Unsupported(
            f"the step of {self.subject.name} never ran its backward pass, so its memory is not known.{guesses} "
            "Call backward() whatever the values are, or put inference under torch.no_grad()."
        )

    def _note_line(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        self._lines_of_parameters.setdefault(id(parameter), users_line(sys._getframe(1)))

    def _begin_forward(self) -> None:
        """After a backward pass, work that autograd records is a forward pass again, as in a GAN."""
        if self.ledger.phase == "optimizer":
            self.ledger.mark("forward")
        if self.ledger.phase == "forward":
            self._built_a_graph = True

    def _begin_update(self, *_: object) -> None:
        if self.ledger.phase == "forward":
            self.ledger.mark("optimizer")

    def _label_state(self, optimizer: Any, *_: object) -> None:
        for value in tree_leaves(list(optimizer.state.values())):
            if isinstance(value, torch.Tensor):
                self.ledger.label(value, "optimizer")

    def _marked_backward(self, *args: Any, **kwargs: Any) -> None:
        if self.ledger.phase == "backward":  # A reentrant checkpoint's own.
            self._backward(*args, **kwargs)
            return
        self._went_backward = True
        self.ledger.mark("backward")
        self._backward(*args, **kwargs)
        for name, parameter in self.base.named_parameters():
            if parameter.grad is not None:
                self.ledger.label(parameter.grad, "gradient", name.rpartition(".")[0])
        self.ledger.mark("optimizer")
