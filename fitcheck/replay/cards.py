"""Splits the tape of a model that is spread over cards into one tape for each card."""

from dataclasses import replace

from fitcheck.replay.player import WARM_UP_OP
from fitcheck.replay.tape import Tape

WORKSPACE_OP = "BLAS workspace"


def card_of(placement: dict[str, int], module: str) -> int:
    """The model's own work, the loss, follows the head; what its inner containers make, the embeddings."""
    if not module and "" not in placement:
        return list(placement.values())[-1]
    name = module
    while name and name not in placement:
        name = name.rpartition(".")[0]
    return placement.get(name, min(placement.values()))


def split_by_card(tape: Tape, placement: dict[str, int]) -> dict[int, Tape]:
    """What belongs to another card shrinks to nothing. Every card has its workspaces and its share of the warm-up."""
    cards = {module: card_of(placement, module) for module in {allocation.module for allocation in tape.allocations}}
    loaded = list(tape.live_at(tape.positions("loaded")[0]))
    total = sum(allocation.nbytes for allocation in loaded)
    tapes = {}
    for card in sorted(set(placement.values())):
        share = sum(allocation.nbytes for allocation in loaded if cards[allocation.module] == card) / total
        allocations = []
        for allocation in tape.allocations:
            if allocation.op == WARM_UP_OP:
                allocation = allocation._replace(nbytes=int(allocation.nbytes * share))
            elif allocation.op != WORKSPACE_OP and cards[allocation.module] != card:
                allocation = allocation._replace(nbytes=0)
            allocations.append(allocation)
        tapes[card] = replace(tape, allocations=allocations)
    return tapes
