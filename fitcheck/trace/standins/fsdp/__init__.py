"""torch's real FSDP runs on meta. Only the cluster and the host's memory are stood in for."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from fitcheck.replay.tape import HOST
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.trace.standins.fsdp import cluster, offload


@contextmanager
def installed(machine: MetaMachine, model_modules: list[Any]) -> Iterator[None]:
    offloading = offload.shards_in_transit(machine.ledger) if machine.job.offload == "all" else nullcontext()
    with cluster.fake_cluster(machine.recorder, machine.job.num_gpus), offloading:
        yield


def after_load(machine: MetaMachine, step: Any) -> None:
    """With offload, the shards, their gradients and the optimizer live on the host."""
    if machine.job.offload != "all":
        return
    ledger = machine.ledger
    for model in filter(None, (step.model, step.reference)):
        for parameter in model.parameters():
            offload.keep_on_host(parameter, ledger)

    def follow_the_phase(label: str) -> None:
        if ledger.phase == "backward" and label == "optimizer":  # FSDP keeps the gradients on the card until now.
            for gradient in machine.gradients():
                offload.move_to_host(gradient, ledger)
        ledger.stream = HOST if label == "optimizer" else 0

    machine.before_mark = follow_the_phase
