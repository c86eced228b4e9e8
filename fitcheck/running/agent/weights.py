"""Gives `from_pretrained` a hollow checkpoint wherever it has a config and no weights."""

import copy
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...nullgpu import hollow
from ...spec.errors import FitcheckError
from . import channel, launchers
from .patches import around

_HUB_OPTIONS = ("cache_dir", "revision", "token", "local_files_only", "subfolder")
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")
_SMALLEST_IN_16_BITS = 10**9
"""Models with fewer parameters, whose config names no dtype, were mostly published in fp32."""


def adapt_transformers(module: Any) -> None:
    if hasattr(module.PreTrainedModel, "set_use_kernels"):
        around(module.PreTrainedModel, "set_use_kernels")(_with_kernels_if_there)

    @around(module.PreTrainedModel, "from_pretrained")
    def from_pretrained(load: Any, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if kwargs.get("device_map") in _SPREADING:
            launchers.uses_every_card()
        if name is None or kwargs.get("gguf_file") or kwargs.get("state_dict") is not None:
            return load(cls, name, *args, **kwargs)
        channel.tell("model", str(name))
        find = _finder(str(name), kwargs)
        config_file = find("config.json")
        if config_file is None or _has_weights(find, "model", "pytorch_model", kwargs.get("variant")):
            return load(cls, name, *args, **kwargs)
        config = copy.deepcopy(kwargs.get("config")) or cls.config_class.from_pretrained(config_file.parent)
        config._attn_implementation = "eager"
        with torch.device("meta"):
            skeleton = cls(config)
        skeleton.tie_weights()
        folder = _hollow_folder(name, config_file, skeleton, "model", kwargs)
        model = load(cls, folder, *args, **_without_hub_options(kwargs))
        loaded = model[0] if isinstance(model, tuple) else model
        loaded.name_or_path = loaded.config._name_or_path = str(name)  # Trainers look for the tokenizer there.
        return model


def _with_kernels_if_there(set_use_kernels: Any, model: Any, wanted: bool, *args: Any, **kwargs: Any) -> None:
    """Recent releases fetch kernels from the Hub as they load. Like the weights, those may be out of reach here."""
    try:
        set_use_kernels(model, wanted, *args, **kwargs)
    except (OSError, ValueError):
        if not wanted:
            raise
        channel.assume("transformers could not fetch its Hub kernels, so the plain layers ran.")
        set_use_kernels(model, False, *args, **kwargs)


def adapt_diffusers(module: Any) -> None:
    @around(module.ModelMixin, "from_pretrained")
    def from_pretrained(load: Any, cls: Any, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        name, stem = pretrained_model_name_or_path, "diffusion_pytorch_model"
        channel.tell("model", str(name))
        find = _finder(str(name), kwargs)
        config_file = find("config.json")
        if config_file is None or _has_weights(find, stem, stem, kwargs.get("variant")):
            return load(cls, name, **kwargs)
        with torch.device("meta"):
            skeleton = cls.from_config(json.loads(config_file.read_text()))
        return load(cls, _hollow_folder(name, config_file, skeleton, stem, kwargs), **_without_hub_options(kwargs))


def _finder(name: str, kwargs: dict[str, Any]) -> Callable[[str], Path | None]:
    """Looks for a file of the model, in its folder or on the Hub."""
    options = {option: kwargs[option] for option in _HUB_OPTIONS if kwargs.get(option)}

    def in_folder(filename: str) -> Path | None:
        path = Path(name, options.get("subfolder", ""), filename)
        return path if path.is_file() else None

    def on_hub(filename: str) -> Path | None:
        try:
            return Path(sys.modules["huggingface_hub"].hf_hub_download(name, filename, **options))
        except (OSError, ValueError, sys.modules["huggingface_hub.errors"].EntryNotFoundError):
            return None

    return in_folder if Path(name).exists() else on_hub


def _has_weights(find: Callable[[str], Path | None], stem: str, older_stem: str, variant: str | None) -> bool:
    """Older files count only if they are real: a download of one is a hole with no header."""
    infix = f".{variant}" if variant else ""
    for name, suffix in ((stem, "safetensors"), (older_stem, "bin")):
        index = find(f"{name}.{suffix}.index{infix}.json")
        files = set(json.loads(index.read_text())["weight_map"].values()) if index else {f"{name}{infix}.{suffix}"}
        if all(_can_be_loaded(find(file)) for file in files):
            return True
    return False


def _can_be_loaded(path: Path | None) -> bool:
    if path is None:
        return False
    with path.open("rb") as file:
        start = file.read(8)
    return any(start) and start != b"version "  # A clone without Git LFS holds only pointers.


def _hollow_folder(name: Any, config_file: Path, skeleton: Any, stem: str, kwargs: dict[str, Any]) -> str:
    config = json.loads(config_file.read_text(encoding="utf-8-sig"))
    skeleton.to(_stored_dtype(name, config, skeleton, kwargs))
    try:
        entries = hollow.entries_of(skeleton, config.get("quantization_config"))
    except FitcheckError as error:
        channel.refuse(f"{name}: {error}")
    folder = Path(tempfile.mkdtemp(prefix="hollow-", dir=channel.folder()))
    for file in config_file.parent.iterdir():
        if not any(word in file.name for word in (".safetensors", ".bin")):
            (folder / file.name).symlink_to(file.resolve())
    hollow.write_checkpoint(folder, entries, stem)
    channel.tell("hollow")
    return str(folder)


def _stored_dtype(name: Any, config: dict[str, Any], skeleton: Any, kwargs: dict[str, Any]) -> torch.dtype:
    parts = (config, config.get("text_config") or {})
    named = [part[key] for part in parts for key in ("dtype", "torch_dtype") if part.get(key)]
    if named:
        return getattr(torch, named[0])
    is_large = sum(parameter.numel() for parameter in skeleton.parameters()) >= _SMALLEST_IN_16_BITS
    dtype = torch.bfloat16 if is_large else torch.float32
    if (kwargs.get("dtype") or kwargs.get("torch_dtype")) in (None, "auto"):
        channel.warn(
            f"Neither the command nor the config of {name} names a dtype. Its weights are taken to be {dtype}."
        )
    return dtype


def _without_hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    left_out = (*_HUB_OPTIONS, "variant", "use_safetensors")
    return {name: value for name, value in kwargs.items() if name not in left_out}
