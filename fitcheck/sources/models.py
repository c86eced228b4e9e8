"""Finds a model's config: a local path, the Hugging Face cache, the catalogue, then the Hub."""

import os
import re
from pathlib import Path
from typing import Any

from fitcheck.sources import catalogue, hub
from fitcheck.sources.files import read_json_object
from fitcheck.spec.errors import FitcheckError, did_you_mean
from fitcheck.spec.model import Model

MAX_LAYERS = 2048
MAX_EXPERTS = 1 << 14
MAX_WIDTH = 1 << 24
_LIMITS = [
    (re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks"), MAX_LAYERS),
    (re.compile(r"(num|n)_(\w+_)?experts"), MAX_EXPERTS),
    (re.compile(r"(hidden|intermediate|vocab)_size|d_model|n_embd|head_dim|num_\w*heads|num_labels"), MAX_WIDTH),
]
_POSITIVE = ("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


def find_model(name: str, _adapters: int = 0) -> Model:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - an unknown user is no error here
    if name.lower().endswith(".gguf"):
        raise FitcheckError(f"{name} is a GGUF file, which cannot be trained. Name the model it was made from.")
    if name and os.path.exists(path):  # noqa: PTH110 - nor is an overlong name
        return _from_disk(name, path, "local file", str(path if path.is_dir() else path.parent), _adapters)
    name = re.sub(r"^https?://(huggingface\.co|hf\.co)/|/(tree/main)?$", "", name.strip())
    if not _HUB_ID.fullmatch(name) or name.endswith(".json"):
        near = did_you_mean(name, catalogue.entries())
        raise FitcheckError(f'"{name[:200]}" is neither a path that exists nor a Hub id such as Qwen/Qwen3-8B.{near}')
    if folder := hub.cached_folder(name):
        return _from_disk(name, folder, "Hugging Face cache", name, _adapters)
    return from_catalogue(name) or _from_disk(name, hub.download_config(name), "Hugging Face Hub", name, _adapters)


def from_catalogue(model_id: str) -> Model | None:
    found = catalogue.config_of(model_id)
    if found is None:
        return None
    origin = "built-in catalogue" + ("" if found.key.lower() == model_id.lower() else f", as {found.key}")
    return Model(id=model_id, origin=origin, config=found.config, location=model_id if "/" in model_id else found.key)


def _from_disk(name: str, path: Path, origin: str, location: str, adapters: int) -> Model:
    if path.is_dir():
        files = {file.name.lower(): file for file in path.iterdir()}
        found = next((files[wanted] for wanted in hub.CONFIG_NAMES if wanted in files), None)
        if found is None:
            only = " only GGUF files and" if any(file.endswith(".gguf") for file in files) else ""
            raise FitcheckError(f"{path} has{only} no config.json. Give the folder of a transformers model.")
        path = found
    config = read_json_object(path)
    if "peft_type" in config:
        base = config.get("base_model_name_or_path")
        if not isinstance(base, str) or adapters > 3:
            raise FitcheckError(f"{name} is an adapter that names no base model. Give the base model instead.")
        model = find_model(base, adapters + 1)
        return model.model_copy(update={"origin": f"{model.origin}; the base of the adapter {name}"})
    check_config(config, path)
    return Model(id=name, origin=origin, config=config, location=location)


def check_config(config: dict[str, Any], name: object) -> None:
    if not isinstance(config.get("model_type"), str):
        raise FitcheckError(f'{name} has no "model_type", so it is not a model\'s config. Give its config.json.')
    _check_sizes(config, name)


def _check_sizes(config: dict[str, Any], name: object) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith(("_config", "coder")):
            _check_sizes(value, name)
        if key in _POSITIVE and not isinstance(value, list | None) and not (isinstance(value, int) and value > 0):
            raise FitcheckError(f"{name}: {key} is {str(value)[:40]!r}, not a whole number above 0. Fix the config.")
        for pattern, limit in _LIMITS:
            if isinstance(value, int) and value > limit and pattern.fullmatch(key):
                raise FitcheckError(
                    f"{name}: {key} is {value:,}, past fitcheck's limit of {limit:,}. Check the config."
                )
