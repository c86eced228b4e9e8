"""bitsandbytes: quantizing a model that has no checkpoint, and preparing one for training."""

import inspect
from typing import Any

import peft
import torch
from torch import nn

from fitcheck.spec.job import Job
from fitcheck.workload.blueprint import DTYPES
from fitcheck.workload.machine import Machine


def swap_linears(model: Any, config: Any) -> None:
    """Put bitsandbytes' layers, still empty, wherever from_pretrained would."""
    from transformers.integrations import replace_with_bnb_linear
    from transformers.quantizers.base import HfQuantizer

    skipped = HfQuantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules, model._keep_in_fp32_modules)
    replace_with_bnb_linear(model, modules_to_not_convert=skipped, quantization_config=config)
    setattr(model, "is_loaded_in_4bit" if config.load_in_4bit else "is_loaded_in_8bit", True)
    model.is_quantized = model.config._is_quantized = True
    model.quantization_method = config.quant_method


def is_packed(parameter: nn.Parameter) -> bool:
    return type(parameter).__name__ in ("Params4bit", "Int8Params")


def quantized(empty: nn.Parameter, value: torch.Tensor) -> nn.Parameter:
    """`value`, packed as the layer's empty parameter prescribes."""
    return type(empty)(value, requires_grad=False, **vars(empty))._quantize(value.device)


def prepare_for_training(model: Any, job: Job, machine: Machine) -> None:
    if job.kbit_prep == "none" or job.sharded:  # A sharded unit must be of one dtype, so nothing is upcast.
        model.requires_grad_(False)
        return
    peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if "auto_clear_cache" in inspect.signature(peft.prepare_model_for_kbit_training).parameters:
        machine.empty_cache()  # peft has just done so, if it saw a GPU.
    if job.kbit_prep != "peft":  # TRL puts the embeddings and the head back; Axolotl the norms too.
        norms = [module for name, module in model.named_modules() if "norm" in name and job.kbit_prep == "axolotl"]
        for module in filter(None, (model.get_input_embeddings(), *norms, model.get_output_embeddings())):
            module.to(DTYPES[job.precision])
    head = model.get_output_embeddings()
    if job.kbit_prep == "trl" and job.autocast == "off" and head is not None:
        # TRL leaves it to autocast to bring the fp32 norm's result down to the head's dtype.
        head.register_forward_pre_hook(lambda _, inputs: inputs[0].to(DTYPES[job.precision]))


def upcast_unquantized(model: Any, job: Job) -> None:
    """Axolotl's loader turns embeddings and norms to fp32, and for most jobs turns them back."""
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    outer = [module for name, module in model.named_modules() if "norm" in name or module in embeddings]
    for module in outer:
        module.to(torch.float32)
    if job.upcast == "layers":
        model.to(torch.float32)
    if job.upcast != "embeddings":
        for module in outer:
            module.to(DTYPES[job.precision])
