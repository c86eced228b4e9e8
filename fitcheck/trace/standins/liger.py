"""Liger's RMSNorm and gated MLP, found by structure."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fitcheck.trace.recorder import Recorder
from fitcheck.trace.standins.fused import Fused


def apply(recorder: Recorder, model: nn.Module) -> None:
    recorder.ledger.facts["unmeasured"] = True
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
            module.forward = partial(_rms_norm, recorder, module)
        elif {"gate_proj", "up_proj", "down_proj"} == {name for name in module._modules if "proj" in name}:
            module.forward = partial(_gated_mlp, recorder, module)


def _rms_norm(recorder: Recorder, module: Any, hidden: Tensor) -> Tensor:
    """Keeps its input and one float a row, where the plain module keeps an fp32 copy and the normalized input."""
    rows = hidden.numel() // hidden.shape[-1]
    return Fused("liger rms_norm", lambda: torch.empty_like(hidden), 4 * rows, reuses_inputs=True)(
        recorder, hidden, module.weight
    )


def _gated_mlp(recorder: Recorder, module: Any, hidden: Tensor) -> Tensor:
    """Recomputes the activation, so it keeps two of the three wide tensors."""
    gate, up = module.gate_proj(hidden), module.up_proj(hidden)
    product = Fused("liger gate", partial(torch.empty_like, gate), reuses_inputs=True)(recorder, gate, up)
    del gate, up
    return module.down_proj(product)
