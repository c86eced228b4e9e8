"""From a model and a job to a Tape."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fitcheck.replay.tape import Tape
from fitcheck.replay.unfold import NotPeriodic, unfold
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.target import Target
from fitcheck.trace import device_map, distributed, folding, offload
from fitcheck.trace.defaults import torch_defaults
from fitcheck.trace.kernels import attention, bnb
from fitcheck.trace.machine import MetaMachine
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.repeat import repeat_last_step
from fitcheck.trace.scopes import Scopes
from fitcheck.trace.session import naming_failures, recording
from fitcheck.trace.standins import state_space
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.generation import Generation
from fitcheck.workload.libraries import quiet
from fitcheck.workload.training import Workload

STEPS = 3
"""The optimizer's state appears in the first step, and the reserved peak settles only two steps later."""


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

    rebuilds_buckets = job.parallel == "ddp" and job.num_gpus > 1  # Once, so the third step is not like the second.

    def attempt(machine: MetaMachine) -> Tape:
        workload = (Generation if serving else Workload)(model, job, machine)
        machine.recorder.skewed_routing = skewed
        with tracing(workload, machine, fold_tokens=fold):
            tape = _record(workload, machine, prepare, may_repeat=fold and not rebuilds_buckets)
        if machine.fold:
            tape.fold = machine.fold
            folding.grow_joins(tape, machine.fold, machine.recorder.joins)
            _check(tape)
        return tape

    if not gc.isenabled():
        gc.collect()  # The model of the trace before.
    # These treat some layers unlike others, or size buffers by the whole model.
    uneven = job.checkpoint_layers or job.images or job.zero_stage or (job.num_gpus > 1 and not job.fsdp)
    limit = model.context_length or job.seq_len
    too_long = f"it takes at most {limit:,} tokens. Use --seq-len {limit}." if job.seq_len > limit else ""
    with quiet(), torch_defaults(), naming_failures(model.id, too_long):
        machine = MetaMachine(Recorder(target, scopes), job, may_fold=fold and not uneven)
        try:
            return attempt(machine)
        except Exception as error:  # The layers did not repeat, or the model's code missed those that were cut.
            if machine.fold is None or isinstance(error, FitcheckError):
                raise
        return attempt(MetaMachine(Recorder(target, scopes), job, may_fold=False))


@contextmanager
def tracing(workload: Workload | Generation, machine: MetaMachine, fold_tokens: bool = True) -> Iterator[None]:
    """Everything that a workload needs in order to run on meta."""
    job, recorder = workload.job, machine.recorder
    rows = 2 * max(job.batch_size, job.eval_batch_size or 0)
    recorder.values.most_integers = max(recorder.values.most_integers, 4 * rows * job.seq_len)
    modules = _model_modules(workload.blueprint)
    with ExitStack() as stack:
        stack.enter_context(bnb.without_a_driver(recorder))
        stack.enter_context(attention.flash_attention_2(recorder, modules))
        stack.enter_context(state_space.scans(recorder, modules, job.fused_kernels, fold_tokens))
        if job.fsdp:
            stack.enter_context(distributed.fake_cluster(recorder, job.num_gpus))
        if job.fsdp and job.offload == "all":
            stack.enter_context(offload.shards_in_transit(recorder.ledger))
        stack.enter_context(recording(recorder, modules))
        yield


def _record(
    workload: Workload | Generation, machine: MetaMachine, prepare: Callable[[Any], None] | None, may_repeat: bool
) -> Tape:
    workload.load()
    machine.offload_parameters(workload.model)
    if isinstance(workload, Workload) and workload.reference is not None:
        machine.offload_parameters(workload.reference)
    if "device_map" in machine.ledger.facts:
        device_map.connect(workload.base, machine.recorder)
    if prepare:
        prepare(workload.base)
    for step in range(STEPS if isinstance(workload, Workload) else 2):
        if step == STEPS - 1 and may_repeat and repeat_last_step(machine.recorder):
            break
        workload.step()
        _label_state(workload, machine)
    machine.ledger.assumptions += workload.notes
    _note_facts(workload, machine)
    return machine.ledger.close()


def _check(tape: Tape) -> None:
    whole = unfold(tape)
    freed = [~event for event in whole.events if event < 0]
    if len(freed) != len(set(freed)):
        raise NotPeriodic("an allocation is freed twice")


def _label_state(workload: Workload | Generation, machine: MetaMachine) -> None:
    if isinstance(workload, Generation):
        for tensor in workload.cache:
            machine.ledger.label(tensor, "cache")
        return
    for tensor in (*workload.updater.state(), *(master for _, master in workload.updater.masters)):
        machine.ledger.label(tensor, "optimizer")


def _note_facts(workload: Workload | Generation, machine: MetaMachine) -> None:
    fold, facts = machine.fold, machine.ledger.facts
    sizes = [
        (size * (1 + fold.copies if fold and fold.side(name) == 0 else 1), trained)
        for name, size, trained in workload.census
    ]
    facts["total_params"] = sum(size for size, _ in sizes)
    facts["trainable_params"] = sum(size for size, trained in sizes if trained)
    backends = sorted(machine.recorder.attention)
    facts["attention"] = f"sdpa {' + '.join(backends)}" if backends else facts["attn_impl"]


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
