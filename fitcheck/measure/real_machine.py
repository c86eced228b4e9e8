"""The Machine that a Workload runs on for real."""

import copy
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from torch import nn

from fitcheck.measure.probes import Probe, Reading
from fitcheck.sources.versions import torch_release
from fitcheck.spec.errors import FitcheckError, Unsupported, first_line
from fitcheck.spec.target import CPU, Target
from fitcheck.workload import anatomy, kernels
from fitcheck.workload.blueprint import Blueprint


class RealMachine:
    def __init__(self, probe: Probe, random_weights: bool) -> None:
        self.probe, self.device, self.random_weights = probe, probe.device, random_weights
        gpu = probe.gpu()
        self.target = Target.of(gpu, torch_release()) if gpu else CPU
        self.phase = "load"
        self.by_phase = False
        self.readings: dict[str, list[Reading]] = defaultdict(list)
        self.gradients: tuple[int, set[torch.dtype]] = (0, set())
        self._model: nn.Module | None = None

    def load(self, blueprint: Blueprint) -> nn.Module:
        if (
            blueprint.model.quantization
            and not blueprint.stored_in_bnb
            and self.random_weights
            and not blueprint.job.dequantize
        ):
            raise Unsupported("a packed checkpoint cannot be made up. Drop --random-weights, or add --dequantize.")
        if self.random_weights and blueprint.bnb_config is None:
            return self._random(blueprint)
        if self.random_weights:  # By way of a checkpoint, so that quantizing at load is the real thing.
            with tempfile.TemporaryDirectory() as folder:
                blueprint.build().save_pretrained(folder)
                return self._pretrained(blueprint, folder)
        return self._pretrained(blueprint, blueprint.model.location, **blueprint.model.hub_options)

    def _random(self, blueprint: Blueprint) -> nn.Module:
        from transformers import initialization

        with initialization.no_init_weights():
            model = blueprint.build()
        blueprint.finish(model)
        if not blueprint.stays_on_host:
            model.to(self.device)
        model.initialize_weights()
        return model

    def _pretrained(self, blueprint: Blueprint, location: str | None, **hub_options: Any) -> nn.Module:
        config, settings = copy.deepcopy(blueprint.config), blueprint.arguments
        for library in kernels.libraries_of(blueprint.job, self):
            settings |= library.load_arguments()
        if blueprint.model.quantization and not self.random_weights:
            config.quantization_config = blueprint.model.quantization | (
                {"dequantize": True} if blueprint.job.dequantize else {}
            )
        elif blueprint.bnb_config is not None:
            settings["quantization_config"] = blueprint.bnb_config
        if blueprint.bnb_config is not None or blueprint.model.quantization:
            settings["device_map"] = {"": self.device}
        transformers.utils.logging.disable_progress_bar()
        try:
            model = blueprint.auto_class.from_pretrained(location, config=config, **settings, **hub_options)
        except OSError as error:
            raise FitcheckError(
                f"cannot load the weights of {blueprint.model.id} ({first_line(error)[:120]}). Add --random-weights."
            ) from None
        if not self.target.on_gpu:  # Weights that are mapped from their file bypass the allocator.
            for parameter in model.parameters():
                if type(parameter) is nn.Parameter:
                    parameter.data = parameter.data.clone()
        return model if "device_map" in settings or blueprint.stays_on_host else model.to(self.device)

    def on_host(self) -> AbstractContextManager[None]:
        return nullcontext()

    def adopt(self, model: nn.Module) -> None:
        self._model = model

    def mark(self, label: str) -> None:
        if self.by_phase or label == "loaded":
            self.readings[self.phase].append(self.probe.read())
        if self.by_phase and label == "optimizer" and self._model:
            gradients = [
                anatomy.local(parameter.grad) for parameter in self._model.parameters() if parameter.grad is not None
            ]
            self.gradients = sum(gradient.nbytes for gradient in gradients), {gradient.dtype for gradient in gradients}
        self.phase = label

    def empty_cache(self) -> None:
        self.probe.empty_cache()

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu()

    def instead_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function
