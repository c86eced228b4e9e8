"""DeepSpeed's engine under ZeRO, buffer by buffer as release 0.20 allocates them on rank 0."""

from torch import nn

from fitcheck.spec.job import Job
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.trace.standins.zero.buffers import Buffers
from fitcheck.trace.standins.zero.engine import Engine
from fitcheck.trace.standins.zero.flat import FlatEngine
from fitcheck.trace.standins.zero.partitioned import PartitionedEngine


def initialize(machine: MetaMachine, model: nn.Module, job: Job) -> Engine:
    engine = PartitionedEngine if job.zero_stage == 3 else FlatEngine
    return engine(model, job, Buffers(machine.ledger, machine.side_streams))
