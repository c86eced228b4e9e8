"""Which blocks to checkpoint, and where to cut a pipeline, from each block's traced costs."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from fitcheck.analysis.attribution.costs import last_step
from fitcheck.replay.tape import Op, Tape

_NUMBERED = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")


class Mode(NamedTuple):
    """A block, either stored or checkpointed, in bytes."""

    keeps: int
    """What its forward pass leaves for its backward pass."""
    peak: int
    """The most that is alive while it runs, beside what the earlier blocks keep."""


class Block(NamedTuple):
    name: str
    stored: Mode
    checkpointed: Mode
    forward_seconds: float


def block_names(tape: Tape) -> list[str]:
    """In the order in which they run: the outermost numbered modules, or with none of those, the model's children."""
    modules = dict.fromkeys(op.module for op in tape.ops if op.phase == "forward" and op.module)
    numbered = [found[0] for module in modules if (found := _NUMBERED.match(module))]
    return list(dict.fromkeys(numbered or (module.partition(".")[0] for module in modules)))


def block_of(names: Sequence[str]) -> Callable[[str], int | None]:
    index = {name: at for at, name in enumerate(names)}

    @cache
    def find(module: str) -> int | None:
        return index.get(module, find(module.rpartition(".")[0]) if module else None)

    return find


def modes(tape: Tape, names: Sequence[str]) -> list[Mode]:
    """What happens between blocks counts towards the one before; so the loss is the last block's."""
    start, backward, end = last_step(tape)
    find, current = block_of(names), 0
    level = tape.device_bytes_at(start)
    entered: dict[int, int] = {}
    peaks = [0] * len(names)
    for position in range(start, end):
        event = tape.events[position]
        allocation = tape.allocations[max(event, ~event)]
        if event >= 0 and (block := find(allocation.module)) is not None:
            current = block
            if position < backward:
                entered.setdefault(block, level)
        if allocation.stream >= 0:
            level += allocation.nbytes if event >= 0 else -allocation.nbytes
        peaks[current] = max(peaks[current], level if event >= 0 else 0)
    levels = [level] * len(names)
    for at in reversed(range(len(names))):  # A block that allocates nothing begins where the next one does.
        levels[at] = entered.get(at, levels[at + 1] if at + 1 < len(names) else max(entered.values(), default=level))
    return [
        Mode(after - now, max(0, peak - (now - levels[0])))
        for now, after, peak in zip(levels, [*levels[1:], levels[-1]], peaks, strict=True)
    ]


def seconds_by_block(
    tape: Tape, names: Sequence[str], seconds: Callable[[Op], float], phases: tuple[str, ...]
) -> list[float]:
    find, totals = block_of(names), [0.0] * len(names)
    for op in tape.ops:
        if op.phase in phases and (block := find(op.module)) is not None:
            totals[block] += seconds(op)
    return totals


def peak_of(blocks: Sequence[Block], chosen: Sequence[bool]) -> int:
    kept = peak = 0
    for block, checkpointed in zip(blocks, chosen, strict=True):
        mode = block.checkpointed if checkpointed else block.stored
        peak, kept = max(peak, kept + mode.peak), kept + mode.keeps
    return peak


def least_recomputation(blocks: Sequence[Block], budget_bytes: float) -> tuple[bool, ...] | None:
    """Rotor's dynamic program, with one level of recomputation.

    After each block, only the choices survive that no other beats in both the memory kept and the time spent.
    """
    frontier: list[tuple[int, float, tuple[bool, ...]]] = [(0, 0.0, ())]
    for block in blocks:
        extended = sorted(
            (kept + mode.keeps, cost + block.forward_seconds * checkpointed, (*chosen, checkpointed))
            for kept, cost, chosen in frontier
            for checkpointed, mode in ((False, block.stored), (True, block.checkpointed))
            if kept + mode.peak <= budget_bytes
        )
        frontier = []
        for state in extended:
            if not frontier or state[1] < frontier[-1][1] * (1 - 1e-12):
                frontier.append(state)
    return frontier[-1][2] if frontier else None


def chen_peak(blocks: Sequence[Block]) -> tuple[int, float]:
    """Peak and seconds by Chen's rule: segments of √n blocks keep only their input; all but the last are recomputed."""
    length = max(1, round(math.sqrt(len(blocks))))
    segments = [blocks[start : start + length] for start in range(0, len(blocks), length)]
    kept = peak = 0
    for segment in segments:
        peak = max(peak, kept + peak_of(segment, [False] * len(segment)))
        kept += segment[-1].checkpointed.keeps
    return peak, sum(block.forward_seconds for segment in segments[:-1] for block in segment)


def balanced_stages(count: int, stages: int, cost: Callable[[int, range], float]) -> list[range]:
    """The cut into consecutive stages whose dearest stage is cheapest. `cost` gets a stage and its blocks."""
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for stage in range(stages):
        best = {
            end: min(
                (
                    (max(worst, cost(stage, range(start, end))), [*cuts, range(start, end)])
                    for start, (worst, cuts) in best.items()
                    if start < end
                ),
                key=lambda option: option[0],
            )
            for end in range(stage + 1, count - (stages - stage - 1) + 1)
        }
    return best[count][1]
