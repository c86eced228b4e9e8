"""FSDP2: each parameter is a distributed tensor."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed import fsdp

from fitcheck.workload.blueprint import DTYPES, Blueprint
from fitcheck.workload.optimizers import Updater
from fitcheck.workload.parallel.mode import ParallelMode
from fitcheck.workload.parallel.sharding import layers_of, mesh_of


class Mode(ParallelMode):
    def before_distributing(self, model: nn.Module, blueprint: Blueprint) -> None:
        """With mixed precision accelerate keeps what is trained in fp32, unless the model is quantized."""
        if self.job.autocast == "off" or blueprint.bnb_config is not None:
            return
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def distribute(self, model: nn.Module) -> nn.Module:
        """Each layer is a unit, and so is the embedding. The last norm and the head are one, which stays gathered."""
        settings, reshard = self._settings(), self.job.sharding != "grad-op"
        layers = _inner_first(model, set(layers_of(model)))
        first, last = _ends(model, layers)
        holders = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
        candidates = [*([layer] for layer in layers), first, last]
        for unit in [unit for unit in candidates if unit and _holds_alone(unit, holders)]:
            fsdp.fully_shard(unit, reshard_after_forward=reshard and unit is not last, **settings)
        fsdp.fully_shard(model, **settings)
        self.machine.adopt(model)
        return model

    def distribute_frozen(self, model: nn.Module) -> nn.Module:
        """TRL makes all of it one unit, which is gathered whole."""
        fsdp.fully_shard(model, reshard_after_forward=self.job.sharding != "grad-op", **self._settings())
        self.machine.adopt(model)
        return model

    def updater(self, model: nn.Module) -> Updater:
        """bitsandbytes knows no DTensor, so it gets each rank's shard, as torchao's 8-bit optimizers do."""
        return Updater(model, self.job, on_shards=self.job.optimizer_entry.from_bitsandbytes)

    @contextmanager
    def gradient_sync(self, model: Any, enabled: bool) -> Iterator[None]:
        """Without the reduction, it keeps whole, unsharded gradients."""
        model.set_requires_gradient_sync(enabled)
        yield

    def _settings(self) -> dict[str, Any]:
        job, device = self.job, self.machine.device
        dtype, pins = DTYPES.get(job.autocast), device.type == "cuda"
        return {
            "mesh": mesh_of(job, device),
            "mp_policy": fsdp.MixedPrecisionPolicy(dtype, dtype),
            "offload_policy": fsdp.CPUOffloadPolicy(pins) if job.offload == "all" else fsdp.OffloadPolicy(),
        }


def _ends(model: Any, layers: list[nn.Module]) -> tuple[list[nn.Module], list[nn.Module]]:
    """The units before and after the layers. An embedding that is tied to the head joins the head's."""
    embedding, head = _input_embedding(model), model.get_output_embeddings()
    if head is not None and getattr(embedding, "weight", None) is head.weight:
        first, last = [], [_last_norm(model), embedding, head]
    else:
        first, last = [embedding], [_last_norm(model), head]
    in_layers = {module for layer in layers for module in layer.modules()}

    def outside_layers(modules: list[Any]) -> list[nn.Module]:
        return [module for module in modules if module is not None and module not in in_layers]

    return outside_layers(first), outside_layers(last)


def _holds_alone(unit: list[nn.Module], holders: Counter[int]) -> bool:
    """FSDP2 refuses a parameter that is tied to one in another unit, so such modules are left to the root."""
    modules = {module for part in unit for module in part.modules()}
    inside = Counter(id(parameter) for module in modules for parameter in module.parameters(recurse=False))
    return all(holders[key] == count for key, count in inside.items())


def _inner_first(module: nn.Module, wanted: set[nn.Module]) -> list[nn.Module]:
    found = [inner for child in module.children() for inner in _inner_first(child, wanted)]
    return list(dict.fromkeys([*found, module] if module in wanted else found))


def _input_embedding(model: Any) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:  # A convolutional model has none.
        return None


def _last_norm(model: Any) -> nn.Module | None:
    """accelerate looks one level down only, so under peft it finds none."""
    body = getattr(model, model.base_model_prefix, None)
    norms = [child for child in body.children() if "Norm" in type(child).__name__] if body is not None else []
    return norms[-1] if norms else None
