"""device_map="auto": accelerate's own placement, and the copies that its hooks make between cards."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fitcheck.replay.cards import card_of
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.workload import anatomy, quantization
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.patches import patch
from fitcheck.workload.step import Step

_QUANTIZER_SHARE = 0.9
"""bitsandbytes' quantizers leave a tenth of each card for the buffers of quantization."""


def before_load(machine: MetaMachine, model: Any, blueprint: Blueprint) -> None:
    """Note the card of each block of the unloaded model. What the cards cannot hold overflows the last."""
    from accelerate.utils import CustomDtype, get_balanced_memory, infer_auto_device_map

    job, bnb = blueprint.job, blueprint.bnb_config
    if job.num_gpus == 1:
        return
    packed = CustomDtype.INT4 if bnb is not None and bnb.load_in_4bit else torch.int8
    settings = {
        "no_split_module_classes": sorted(anatomy.unsplittable_classes(model)),
        "special_dtypes": {name: packed for name, value in model.named_parameters() if quantization.is_packed(value)},
    }
    share = 1 if bnb is None else _QUANTIZER_SHARE
    memory = dict.fromkeys(range(job.num_gpus), (job.vram_mib or 0) << 20)
    with patch("accelerate.utils.modeling.get_max_memory", dict):
        balanced = get_balanced_memory(model, memory, **settings)
        placement = infer_auto_device_map(
            model, {card: int(share * size) for card, size in balanced.items()}, **settings
        )
    machine.ledger.facts.device_map = {
        name: card if isinstance(card, int) else job.num_gpus - 1 for name, card in placement.items()
    }


def after_load(machine: MetaMachine, step: Step) -> None:
    """Inputs move to each block's card, and the model's outputs, the logits among them, back to the first."""
    model, ledger, placement = step.base, machine.ledger, machine.ledger.facts.device_map
    if placement is None:
        return

    def moved(values: Any, module: str) -> Any:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            entry = ledger.entry(tensor)
            if entry is None or card_of(placement, entry.module) == card_of(placement, module):
                return tensor
            copy = tensor.clone()
            ledger.label(copy, "activation", module)
            return copy

        return tree_map_only(torch.Tensor, move, values)

    first = next(name for name, card in placement.items() if card == min(placement.values()))
    for name, block in model.named_modules():
        if name and name in placement:
            block.register_forward_pre_hook(lambda _, *inputs, name=name: moved(inputs, name), with_kwargs=True)
    forward = model.forward
    model.forward = lambda *args, **kwargs: moved(forward(*args, **kwargs), first)
