"""Cuts a model down to a few layers of each kind. `replay.unfold` puts the others back into the tape."""

import re
from itertools import groupby
from typing import Any

from torch import nn

from fitcheck.replay.tape import Fold, Tape, layer_index
from fitcheck.replay.unfold import NotPeriodic
from fitcheck.workload import anatomy

_POSITION = re.compile("idx|index|number|_id$|depth")
_LONGEST_PERIOD = 16


def plan_fold(model: Any, margin: int) -> Fold | None:
    """The fold that leaves out the most layers. `margin` layers stay on either side, as the ends behave differently."""
    stack = anatomy.layer_stack(model)
    if stack is None:
        return None
    name, layers = stack
    count = len(layers)
    lists = [
        value
        for value in vars(model.config.get_text_config()).values()
        if isinstance(value, list) and len(value) == count
    ]
    kinds = [(_structure(layer), [str(values[index]) for values in lists]) for index, layer in enumerate(layers)]
    folds = []
    for period in range(1, _LONGEST_PERIOD + 1):
        start = max((index + 1 for index in range(count - period) if kinds[index] != kinds[index + period]), default=0)
        first = start + period + margin - 1  # The first layer of each kind is the last to need that kind's mask.
        folds.append(Fold(name, first, period, (count - first - margin) // period - 2))
    best = max(folds, key=lambda fold: fold.copies * fold.period)
    return best if best.copies > 0 else None


def split_fold(fold: Fold, treatments: list[Any], margin: int) -> list[Fold]:
    """One fold for each run of layers that the job treats alike, such as those on one card.

    `treatments` has an entry for each layer. The folds number the layers as they are once all the cuts are made.
    """
    folds: list[Fold] = []
    start = removed = 0
    for _, run in groupby(treatments):
        end = start + len(list(run))
        first = max(fold.first, start + margin)
        copies = (end - margin - first) // fold.period - 2
        if copies > 0:
            folds.append(Fold(fold.stack, first - removed, fold.period, copies))
            removed += copies * fold.period
        start = end
    return folds


def kept_layers(count: int, folds: list[Fold]) -> list[int]:
    """For each layer of the cut model, the one of the whole model that it stands for."""
    layers = list(range(count))
    for fold in folds:
        gap = fold.first + fold.period
        del layers[gap : gap + fold.copies * fold.period]
    return layers


def cut(model: Any, folds: list[Fold]) -> None:
    """Whole periods go from the end, which leaves the same kinds of layer as cutting them from the middle would."""
    for fold in folds:
        del model.get_submodule(fold.stack)[-fold.copies * fold.period :]


def renumbered(placement: dict[str, int], stack: str, kept: list[int]) -> dict[str, int]:
    """A device map for the cut model."""
    new_index = {layer: index for index, layer in enumerate(kept)}
    moved = {}
    for name, card in placement.items():
        layer = layer_index(stack, name)
        if layer is None:
            moved[name] = card
        elif layer in new_index:
            moved[name.replace(f"{stack}.{layer}", f"{stack}.{new_index[layer]}", 1)] = card
    return moved


def grow_joins(tape: Tape, fold: Fold, joins: list[tuple[int, list[tuple[str, int]]]]) -> None:
    """Gradient clipping stacks one norm for each parameter. Anything larger that joins the layers cannot be folded."""
    for index, parts in joins:
        sides = [fold.side(module) for module, _ in parts]
        if 0 in sides and 1 in sides:
            if any(nbytes > 8 for _, nbytes in parts):
                raise NotPeriodic("a tensor joins all the layers")
            extra = fold.copies * sum(nbytes for (_, nbytes), side in zip(parts, sides, strict=True) if side == 0)
            joined = tape.allocations[index]
            tape.allocations[index] = joined._replace(nbytes=joined.nbytes + extra)


def _structure(layer: nn.Module) -> list[Any]:
    """What makes a layer allocate as it does: its classes, shapes and switches, but not its position."""
    return [
        (
            type(module),
            [(name, getattr(value, "shape", None)) for name, value in module._parameters.items()],
            [
                (name, value)
                for name, value in vars(module).items()
                if isinstance(value, int | str) and not _POSITION.search(name)
            ],
        )
        for module in layer.modules()
    ]
