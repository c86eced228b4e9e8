"""Traces a Subject, or a transformers job, with every allocation and operator attributed to a line of code."""

from collections.abc import Sequence
from functools import partial

from fitcheck.profiling.own_step import OwnStep
from fitcheck.profiling.redirect import cuda_means
from fitcheck.profiling.subject import Subject, apply_checkpoints, showing_the_users_lines, users_line
from fitcheck.replay.tape import Tape
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.target import Target
from fitcheck.trace.kernels import bnb
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.scopes import Scopes
from fitcheck.trace.session import recording
from fitcheck.trace.tracer import record, trace
from fitcheck.workload.libraries import quiet


def trace_job(model: Model, job: Job, target: Target, checkpointed: Sequence[str] = ()) -> Tape:
    scopes = Scopes(partial(users_line, inside="/modeling_"))
    return trace(model, job, target, fold=False, scopes=scopes, prepare=partial(apply_checkpoints, names=checkpointed))


def trace_subject(subject: Subject, batch_size: int | None, target: Target, checkpointed: Sequence[str] = ()) -> Tape:
    recorder = Recorder(target, Scopes(users_line))
    machine = MetaMachine(recorder, Job.of())
    step = OwnStep(subject, machine, batch_size, checkpointed)
    with (
        showing_the_users_lines(subject.name),
        quiet(),
        bnb.without_a_driver(recorder),
        recording(recorder, []),
        cuda_means(machine.device),
        step.watching(),
    ):
        tape = record(step, machine)
    step.refuse_without_backward()
    return tape
