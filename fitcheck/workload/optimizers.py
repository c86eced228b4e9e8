"""The optimizers, by the names of --optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fitcheck.spec.job import Job
from fitcheck.workload import anatomy
from fitcheck.workload.blueprint import DTYPES

LEARNING_RATE = 1e-5
"""Any rate allocates alike."""
Parameters = list[Any]
"""Tensors, or torch's groups of them."""


def _bitsandbytes(name: str) -> Callable[[Parameters], Any]:
    def make(parameters: Parameters) -> Any:
        import bitsandbytes

        return getattr(bitsandbytes.optim, name)(parameters, lr=LEARNING_RATE)

    return make


def _adafactor(parameters: Parameters) -> Any:
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=LEARNING_RATE, scale_parameter=False, relative_step=False)


OPTIMIZERS: dict[str, Callable[[Parameters], Any]] = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=LEARNING_RATE),
    "adamw-fused": lambda parameters: torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=LEARNING_RATE),
    "sgd-momentum": lambda parameters: torch.optim.SGD(parameters, lr=LEARNING_RATE, momentum=0.9),
    "adam8bit": _bitsandbytes("AdamW8bit"),
    "paged-adamw": _bitsandbytes("PagedAdamW32bit"),
    "paged-adam8bit": _bitsandbytes("PagedAdamW8bit"),
    "adafactor": _adafactor,
    "muon": lambda parameters: torch.optim.Muon(parameters, lr=LEARNING_RATE),
}


class CastAdamW(torch.optim.Optimizer):
    """AdamW with its moments in a dtype of their own, which torch's cannot do. One parameter at a time."""

    def __init__(self, parameters: Parameters, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": LEARNING_RATE})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                self._update(parameter, self.state[parameter])

    def _update(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        if not state:
            state.update({name: torch.zeros_like(parameter, dtype=self.dtype) for name in ("exp_avg", "exp_avg_sq")})
        state["step"] = step = state.get("step", 0) + 1
        gradient = parameter.grad.to(self.dtype)
        state["exp_avg"].lerp_(gradient, 0.1)
        state["exp_avg_sq"].mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        denominator = state["exp_avg_sq"].div(1 - 0.999**step).sqrt_().add_(1e-8)
        parameter.mul_(1 - 0.01 * LEARNING_RATE)
        parameter.addcdiv_(state["exp_avg"], denominator, value=-LEARNING_RATE / (1 - 0.9**step))


class Updater:
    """What turns gradients into new weights: one or two optimizers, and any fp32 master copy."""

    def __init__(self, model: nn.Module, job: Job, on_shards: bool = False) -> None:
        """With `on_shards` the optimizer is given this rank's part of each distributed tensor."""
        named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.trainable = list(named.values())
        self.masters: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, parameter in named.items():
            if job.master_weights and parameter.dtype != torch.float32:
                named[name] = nn.Parameter(parameter.detach().float())
                self.masters.append((parameter, named[name]))
        self.updated = list(named.values())
        self.shards: list[tuple[torch.Tensor, torch.Tensor]] = []
        if on_shards:
            named = {name: nn.Parameter(anatomy.local(parameter).detach()) for name, parameter in named.items()}
            self.shards = list(zip(self.updated, named.values(), strict=True))
        self.optimizers = _optimizers(named, job)

    def zero_grad(self) -> None:
        for parameter in self.trainable:
            parameter.grad = None
        for _, stand_in in (*self.masters, *self.shards):
            stand_in.grad = None

    def step(self, scaler: Any, clip: Callable[[Parameters], object] | None) -> None:
        for parameter, master in self.masters:
            master.grad = None if parameter.grad is None else parameter.grad.float()
        for parameter, shard in self.shards:
            shard.grad = None if parameter.grad is None else anatomy.local(parameter.grad)
        for optimizer in self.optimizers:
            scaler.unscale_(optimizer)
        if clip is not None:
            clip(self.updated)
        for optimizer in self.optimizers:
            scaler.step(optimizer)
        scaler.update()
        with torch.no_grad():
            for parameter, master in self.masters:
                parameter.copy_(master)

    def state(self) -> Iterator[torch.Tensor]:
        for optimizer in self.optimizers:
            yield from state_of(optimizer)


def state_of(optimizer: Any) -> Iterator[torch.Tensor]:
    for state in optimizer.state.values():
        yield from (anatomy.local(value) for value in state.values() if isinstance(value, torch.Tensor))


def _optimizers(named: dict[str, torch.Tensor], job: Job) -> list[Any]:
    parameters = list(named.values())
    if job.optimizer_dtype and job.casts_optimizer_state:
        return [CastAdamW(parameters, DTYPES[job.optimizer_dtype])]
    if job.optimizer != "muon":
        return [OPTIMIZERS[job.optimizer](parameters)]
    # Muon is for the hidden matrices; AdamW takes the rest.
    hidden = {name for name, value in named.items() if value.ndim == 2 and "embed" not in name and "head" not in name}
    groups = {
        "muon": [value for name, value in named.items() if name in hidden],
        "adamw": [value for name, value in named.items() if name not in hidden],
    }
    return [OPTIMIZERS[name](group) for name, group in groups.items() if group]
