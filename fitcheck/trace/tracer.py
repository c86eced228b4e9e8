"""From a model and a job to a Tape."""

import gc
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from fitcheck.replay.tape import Tape
from fitcheck.replay.unfold import NotPeriodic, unfold
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.target import Target
from fitcheck.trace import folding, lookup, views
from fitcheck.trace.defaults import torch_defaults
from fitcheck.trace.kernels import bnb
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.repeat import repeat_last_step
from fitcheck.trace.scopes import Scopes
from fitcheck.trace.session import naming_failures, recording
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.generation import Generation
from fitcheck.workload.libraries import quiet
from fitcheck.workload.step import TRAINING_STEPS, Step
from fitcheck.workload.training import Workload


def trace(
    model: Model,
    job: Job,
    target: Target,
    *,
    serving: bool = False,
    skewed: bool = False,
    fold: bool = True,
    scopes: Scopes | None = None,
    prepare: Callable[[Any], None] | None = None,
) -> Tape:
    """The tape of the load and the first steps. It may be folded: `replay.unfold` gives the whole.

    Without `fold` it takes no shortcut at all. `prepare` gets the loaded model before the first step.
    """

    def attempt(machine: MetaMachine) -> Tape:
        step = Generation(model, job, machine) if serving else Workload(model, job, machine)
        machine.recorder.skewed_routing = skewed
        with tracing(step.blueprint, machine):
            tape = record(step, machine, prepare)
        for one in machine.folds:
            folding.grow_joins(tape, one, machine.recorder.joins)
        for one in machine.folds:  # A tape holds one fold, so all but the last are unfolded here.
            tape = replace(unfold(tape), fold=one)
        if machine.folds:
            _check(tape)
        return tape

    if not gc.isenabled():
        gc.collect()  # The model of the trace before.
    limit = model.context_length or job.seq_len
    too_long = f"it takes at most {limit:,} tokens. Use --seq-len {limit}." if job.seq_len > limit else ""
    with quiet(), torch_defaults(), naming_failures(model.id, too_long):
        machine = MetaMachine(
            Recorder(target, scopes), job, takes_shortcuts=fold, may_fold=fold and _may_fold(model, job)
        )
        try:
            return attempt(machine)
        except Exception as error:  # The layers did not repeat, or the model's code missed those that were cut.
            if not machine.folds or isinstance(error, FitcheckError):
                raise
        return attempt(MetaMachine(Recorder(target, scopes), job, takes_shortcuts=fold))


@contextmanager
def tracing(blueprint: Blueprint, machine: MetaMachine) -> Iterator[None]:
    """Everything that a transformers model needs in order to run on meta."""
    job, recorder = blueprint.job, machine.recorder
    rows = 2 * max(job.batch_size, job.eval_batch_size or 0)  # DPO has two rows for each sample.
    # Multimodal positions are the largest integers that a model reads: up to four for each token.
    recorder.values.most_integers = max(recorder.values.most_integers, 4 * rows * job.seq_len)
    modules = _model_modules(blueprint)
    with ExitStack() as stack:
        stack.enter_context(bnb.without_a_driver(recorder))
        for installed in lookup.hooks(job, "installed"):
            stack.enter_context(installed(machine, modules))
        if machine.takes_shortcuts and not (job.fsdp or blueprint.needs_own_code):
            stack.enter_context(views.unwatched())
        stack.enter_context(recording(recorder, modules))
        yield


def record(step: Step, machine: MetaMachine, prepare: Callable[[Any], None] | None = None) -> Tape:
    """Load, and step until the memory settles. The recorder must be on."""
    step.load()
    if machine.folds and machine.job.checkpoint_layers:
        _checkpoint_as_in_the_whole_model(step.base, machine)
    for after_load in lookup.hooks(machine.job, "after_load"):
        after_load(machine, step)
    if prepare:
        prepare(step.base)
    for number in range(1, step.steps_to_settle + 1):
        may_repeat = number == TRAINING_STEPS and machine.takes_shortcuts and machine.second_step_is_typical
        if may_repeat and repeat_last_step(machine.recorder):
            break
        step.step()
        _label_what_is_kept(step, machine)
    machine.ledger.assumptions += step.notes
    _note_facts(step, machine)
    return machine.ledger.close()


def _may_fold(model: Model, job: Job) -> bool:
    if job.checkpoint_layers and job.sharded:  # The layers are wrapped by then.
        return False
    if job.images and "deepstack" in json.dumps(model.config):  # Image features are added to some layers only.
        return False
    return job.parallel_entry.treats_layers_alike(job)


def _checkpoint_as_in_the_whole_model(model: Any, machine: MetaMachine) -> None:
    """The workload counted the first layers among those that are left."""
    for number, layer in zip(machine.kept_layers, model.get_submodule(machine.ledger.facts.stack), strict=True):
        if number >= (machine.job.checkpoint_layers or 0):
            layer.gradient_checkpointing = False


def _check(tape: Tape) -> None:
    whole = unfold(tape)
    freed = [~event for event in whole.events if event < 0]
    if len(freed) != len(set(freed)):
        raise NotPeriodic("an allocation is freed twice")


def _label_what_is_kept(step: Step, machine: MetaMachine) -> None:
    """A function of its own, so that no loop variable keeps a tensor alive into the next step."""
    for kind, tensor in step.kept():
        machine.ledger.label(tensor, kind)


def _note_facts(step: Step, machine: MetaMachine) -> None:
    facts = machine.ledger.facts
    for size in step.sizes:
        copies = 1 + sum(fold.copies for fold in machine.folds if fold.side(size.name) == 0)
        facts.total_params += copies * size.elements
        if size.trained:
            facts.trainable_params += copies * size.elements
    if backends := sorted(machine.recorder.attention):
        facts.attention = f"sdpa {' + '.join(backends)}"


def _model_modules(blueprint: Blueprint) -> list[Any]:
    """The Python modules of the model's classes, imported before the trace begins."""
    from transformers import MODEL_MAPPING

    config = blueprint.config
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for mapping in (blueprint.auto_class._model_mapping, MODEL_MAPPING):
            if type(part) in mapping:
                _ = mapping[type(part)]
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("transformers.models.") and ".modeling_" in name and not name.endswith("_auto")
    ]
