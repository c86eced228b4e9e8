"""Writes a step down again without running it, where the step before left the same things behind."""

from operator import attrgetter

from fitcheck.replay.tape import Mark
from fitcheck.trace.recorder import Recorder

_identity = attrgetter("nbytes", "shape", "op", "module", "stream")


def repeat_last_step(recorder: Recorder) -> bool:
    """Says whether it could: what the step inherited and freed must match, one for one, what it leaves behind."""
    ledger = recorder.ledger
    first_mark = max(at for at, mark in enumerate(ledger.marks) if mark.label == "step")
    start = ledger.marks[first_mark].position
    events = ledger.events[start:]
    made, freed = [event for event in events if event >= 0], {~event for event in events if event < 0}
    inherited, left = sorted(freed.difference(made)), [index for index in made if index not in freed]
    if [_identity(ledger.recorded[at]) for at in inherited] != [_identity(ledger.recorded[at]) for at in left]:
        return False
    twin = {index: len(ledger.recorded) + at for at, index in enumerate(made)}
    recorder.joins += [(twin[index], parts) for index, parts in recorder.joins if index in twin]
    twin.update(zip(inherited, left, strict=True))
    ledger.recorded += [ledger.recorded[index] for index in made]
    ledger.marks += [Mark(at + len(events), label) for at, label in ledger.marks[first_mark:]]
    ledger.events += [twin[event] if event >= 0 else ~twin[~event] for event in events]
    return True
