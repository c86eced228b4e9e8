"""Opens what the user gave as recipes, and finds the files that those name."""

import dataclasses
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from fitcheck.sources.files import read_text
from fitcheck.sources.recipes import evidence
from fitcheck.sources.recipes.document import LIMIT_MIB, fields_of
from fitcheck.sources.recipes.references import named_source, text_source
from fitcheck.sources.recipes.source import Source, Tool
from fitcheck.spec.errors import FitcheckError, Unsupported, did_you_mean

LIKE = "--like "
"""Starts the name of a recipe that holds only a tool's defaults."""
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_LAUNCH_LINE = re.compile(
    r"^[^#\n:]*\b(python[\d.]*|torchrun|accelerate|deepspeed|trl|axolotl|llamafactory-cli|lmf|tune|swift|vllm)\s", re.M
)
_PYTHON_LINE = re.compile(r"^(import \w|from [\w.]+ import )", re.M)
_CLASSES = {
    "SFTConfig": (Tool.TRL, "trl sft"),
    "DPOConfig": (Tool.TRL, "trl dpo"),
    "TrainingArguments": (Tool.TRAINER, ""),
    "LoraConfig": (Tool.PEFT, ""),
}
# The least that each tool needs for a LoRA job, beside the model.
_LIKE: dict[str, tuple[Tool, dict[str, Any]]] = {
    "trl": (Tool.TRL, {"use_peft": True}),
    "trainer": (Tool.TRAINER, {"use_peft": True, "lora_r": 8, "max_length": 2048, "load_in_4bit": False}),
    "axolotl": (Tool.AXOLOTL, {"adapter": "lora"}),
    "llama-factory": (Tool.LLAMA_FACTORY, {}),
    "torchtune": (
        Tool.TORCHTUNE,
        {"model._component_": "lora", "loss._component_": "LinearCrossEntropyLoss", "tokenizer.max_seq_len": 2048},
    ),
}


def like_source(name: object) -> Source:
    spelling = str(name).strip().lower().replace("_", "-").replace("llamafactory", "llama-factory")
    if spelling not in _LIKE:
        near = did_you_mean(spelling, _LIKE) or f" Choose from {', '.join(_LIKE)}."
        raise FitcheckError(f"--like knows no tool named {str(name)[:60]!r}.{near}")
    tool, values = _LIKE[spelling]
    return Source(LIKE + spelling, values, tool)


def open_recipe(recipe: object) -> list[Source]:
    if not isinstance(recipe, str | os.PathLike):
        return [checked(_object_source(recipe))]
    path = Path(recipe)
    suffix = path.suffix.lower()
    if suffix == ".ipynb":
        raise _is_code(path, "a notebook", [str(path)])
    text = read_text(path, LIMIT_MIB)
    is_data = suffix in (".yaml", ".yml", ".json")
    if suffix == ".py" or (not is_data and suffix not in _SCRIPT_SUFFIXES and _PYTHON_LINE.search(text)):
        raise _is_code(path, "a Python script", ["python", str(path)])
    if not text.strip():
        raise FitcheckError(f"{path} is empty. Give the file that the training tool reads.")
    if suffix in _SCRIPT_SUFFIXES or (not is_data and _LAUNCH_LINE.search(text)):
        from fitcheck.sources.recipes.launch import script_sources  # The shell's parser is loaded for scripts alone.

        job, launcher = script_sources(text, path)
        return [checked(job), checked(launcher)]
    source = checked(text_source(text, path, Source("", {})))
    evidence.refuse_by_environment(source, os.environ)
    if name := source.values.get("accelerate_config"):
        return [source, checked(named_source(str(name), source))]
    return [source]


def _is_code(path: Path, kind: str, command: list[str]) -> Unsupported:
    return Unsupported(
        f"{path} is {kind}, and --recipe runs no code. This answers for it: fitcheck run -- {shlex.join(command)}"
    )


def _object_source(arguments: object) -> Source:
    classes = type(arguments).__mro__
    name = classes[0].__name__
    known = next((cls.__name__ for cls in classes if cls.__name__ in _CLASSES), None)
    if known is None or not dataclasses.is_dataclass(arguments):
        raise FitcheckError(f"a recipe is a path, or one of {', '.join(_CLASSES)}, not {name}. Give one of those.")
    tool, program = _CLASSES[known]
    source = Source(name, fields_of(arguments), tool, "python", program=program)
    if tool is Tool.TRAINER and any(cls.__module__.startswith("trl.") for cls in classes):
        evidence.refuse(source, "it is for another of TRL's methods")
    return source


def checked(source: Source) -> Source:
    """With its tool known, and with an FSDP config that it names written into it."""
    source = replace(source, tool=evidence.tool_of(source))
    evidence.check(source)
    fsdp_config = source.values.get("fsdp_config")
    if isinstance(fsdp_config, str) and fsdp_config:
        return source.edited({"fsdp_config": named_source(fsdp_config, source).values})
    return source


def deepspeed_source(source: Source) -> Source | None:
    """The DeepSpeed config that a recipe holds or names."""
    if source.tool is Tool.DEEPSPEED:
        return None
    if inline := source.section("deepspeed"):
        return replace(source, values=inline, tool=Tool.DEEPSPEED)
    for key in ("deepspeed", "deepspeed_config_file", "deepspeed_config.deepspeed_config_file"):
        if name := source.values.get(key):
            found = named_source(str(name), source)
            if evidence.tool_of(found) not in (Tool.DEEPSPEED, Tool.TRAINER, None):
                raise FitcheckError(
                    f"{source.name}: {key} refers to another kind of recipe, perhaps to itself. Name DeepSpeed's JSON."
                )
            return replace(found, tool=Tool.DEEPSPEED)
    return None
