"""Tells which tool a file is for, reads it and what it refers to, and combines the results into a Job."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fitcheck.sources.recipes import axolotl, common, launchers, llama_factory, peft_adapter, torchtune, trainer
from fitcheck.sources.recipes.document import Document, load
from fitcheck.sources.recipes.keys import Keys, whole, word
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import LORA_OPTIONS, Job
from fitcheck.spec.model import Model
from fitcheck.spec.recipe import RecipeReading

# A tool, the keys that give it away, and its reader. The first to match wins.
TOOLS: list[tuple[str, str, Callable[[Keys, str], RecipeReading]]] = [
    ("peft", "peft_type", peft_adapter.read),
    ("DeepSpeed", "zero_optimization train_micro_batch_size_per_gpu", launchers.read_deepspeed),
    ("accelerate", "distributed_type compute_environment", launchers.read_accelerate),
    ("Axolotl", "base_model sequence_len", axolotl.read),
    ("torchtune", "checkpointer", torchtune.read),
    ("LLaMA-Factory", "finetuning_type cutoff_len stage", llama_factory.read),
    ("Trainer", "per_device_train_batch_size model_name_or_path gradient_accumulation_steps optim bf16", trainer.read),
]
_MOST_FILES = 16
# An explicit option, and the options of a recipe that make way for it.
_DISPLACES = {
    "no_lora": (*LORA_OPTIONS, "quant", "double_quant"),
    "qlora": ("quant", "precision", "grad_checkpoint", "no_lora", "master_weights"),
    "quant": ("no_lora", "master_weights"),
    "lora_r": ("no_lora", "master_weights"),
    "lora_targets": ("no_lora", "master_weights"),
    "flash_attn": ("attn_impl",),
    "sdpa_backend": ("attn_impl",),
    "checkpoint_layers": ("grad_checkpoint",),
    "optimizer_dtype": ("optimizer",),
    "parallel": ("offload", "sharding"),
    "padded": ("packing",),
    "packing": ("padded",),
}


def read_recipes(paths: list[Path], half: str = "bf16") -> list[RecipeReading]:
    """`half` is the 16-bit dtype that the card runs, for tools that choose by the card."""
    readings: list[RecipeReading] = []
    pending: list[Document | Path] = list(paths)
    while pending:
        if len(readings) >= _MOST_FILES:
            raise FitcheckError(
                f"{paths[0]} refers to more than {_MOST_FILES} files, perhaps to itself. Remove the loop."
            )
        item = pending.pop(0)
        keys = _read(load(item) if isinstance(item, Path) else item, half)
        readings.append(keys.reading)
        pending[:0] = keys.references
    return readings


def _read(document: Document, half: str) -> Keys:
    keys = Keys(document, "launch script")
    if document.is_script:
        cards = keys.get("nproc_per_node", "num_gpus", read=whole)
        nodes = keys.get("nnodes", "num_nodes", "num_machines", read=whole, default=1)
        keys.take("num_gpus", "num_processes", default=cards and cards * nodes)
        keys.take("alloc_conf", "alloc_conf", read=str)
        keys.refer("config_file")
        if keys.get("config"):  # The flags override the file that they name.
            keys.refer("config")
            named = keys.references.pop()
            base = load(named) if isinstance(named, Path) else named
            keys.document = base._replace(text=f"{document.text}\n{base.text}", is_script=True)
            keys.values = Keys(base, "").values | keys.values
    for tool, marks, read in TOOLS:
        if keys.values.keys() & marks.split():
            keys.reading.tool = tool
            read(keys, half)
            return keys
    tools = "Axolotl, LLaMA-Factory, TRL, Trainer, torchtune, peft, accelerate or DeepSpeed"
    raise FitcheckError(f"{document.path} has none of the keys of {tools}. Give the job as options instead.")


def combine(readings: list[RecipeReading], explicit: dict[str, Any], model: Model) -> Job:
    """A later file wins over an earlier one, but no default wins over a key, and an explicit option wins over all."""
    options: dict[str, Any] = {}
    for defaults in (True, False):
        for reading in readings:
            options |= {
                name: value
                for name, value in reading.options.items()
                if (reading.sources[name] == "default") == defaults
            }
    if options.keys() & LORA_OPTIONS:
        options.pop("no_lora", None)
    for name, value in explicit.items():
        if value and word(value) != "none":
            options = {key: kept for key, kept in options.items() if key not in _DISPLACES.get(name, ())}
    if "quant" in explicit and word(explicit["quant"]) in ("none", "int8"):
        options.pop("double_quant", None)
    options = {name: _filled(name, model) if value == common.AUTO else value for name, value in options.items()}
    try:
        job = Job.of(**options | explicit)
    except FitcheckError as error:
        raise FitcheckError(f"with {readings[0].path}: {error}") from None
    if job.sharded and job.num_gpus == 1 and "num_gpus" not in job.given:
        readings[0].warnings.append("The recipe shards the job but does not say over how many cards; give --num-gpus.")
    return job


def _filled(option: str, model: Model) -> Any:
    """What transformers makes of "auto"."""
    if option == "precision":
        return common.DTYPES.get(str(model.config.get("dtype") or model.config.get("torch_dtype")), "bf16")
    hidden = next(
        (model.text_config[key] for key in ("hidden_size", "d_model", "n_embd") if key in model.text_config), None
    )
    if not isinstance(hidden, int):
        return None
    return {
        "zero_reduce_bucket": hidden**2,
        "zero_prefetch_bucket": int(0.9 * hidden**2),
        "zero_persist": 10 * hidden,
    }.get(option)
