"""A change of options as a tool's own keys, and those keys as lines for the user's file."""

import json
import shlex
from typing import Any, NamedTuple

import yaml

from fitcheck.sources.recipes import common
from fitcheck.sources.recipes.source import Source, Tool

Edit = dict[str, Any]
"""New values by key. None removes a key."""
TORCHAO_8BIT = "torchao's adam8bit"
"""What --optimizer adam8bit is written as under FSDP2, where bitsandbytes' optimizers do not work."""


class Switches(NamedTuple):
    """How a tool is told to change an option."""

    copied: dict[str, str]
    """The keys that take an option's value as it is. Of several, the one in the file is used, else the first."""
    by_value: dict[tuple[str, Any], Edit]

    def edit(self, source: Source, changes: dict[str, Any]) -> Edit:
        keys: Edit = {}
        for (option, value), switched in self.by_value.items():
            if option in changes and changes[option] == value:
                keys |= switched
        for option, spellings in self.copied.items():
            if option in changes:
                names = spellings.split()
                keys[next((name for name in names if name in source.values), names[0])] = changes[option]
        return keys


def optimizer_switches(key: str) -> dict[tuple[str, Any], Edit]:
    names = {option: name for name, option in reversed(common.OPTIMIZERS.items()) if name != "muon"}
    names[TORCHAO_8BIT] = "adamw_torch_8bit"
    return {("optimizer", option): {key: name} for option, name in names.items()}


AUTOCAST: dict[tuple[str, Any], Edit] = {
    ("autocast", "bf16"): {"bf16": True, "fp16": None},
    ("autocast", "fp16"): {"fp16": True, "bf16": False},
    ("autocast", "off"): {"bf16": False, "fp16": None},
}


def parallel_edit(source: Source, changes: dict[str, Any]) -> Edit:
    """For the tools that take `deepspeed` and `fsdp`. A DeepSpeed file that is there already is changed by itself."""
    parallel, offload = changes.get("parallel"), changes.get("offload", "none")
    is_axolotl = source.tool is Tool.AXOLOTL
    neither: Edit = dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "fsdp_version"))
    if parallel in ("zero1", "zero2", "zero3"):
        if source.values.get("deepspeed") or source.section("deepspeed"):
            return {}
        zero = {"stage": int(parallel[-1])} | zero_offload(offload, removing=False)
        automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        precisions = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
        return neither | {"deepspeed": {"zero_optimization": zero} | automatic | precisions}
    if parallel in ("fsdp", "fsdp2"):
        version = 2 if parallel == "fsdp2" else 1
        if is_axolotl:
            config = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "offload_params": offload == "all"}
            return neither | {"fsdp_version": version, "fsdp_config": config}
        words = "full_shard auto_wrap offload" if offload == "all" else "full_shard auto_wrap"
        return neither | {"fsdp": words, "fsdp_config": {"version": version}}
    return neither if parallel == "ddp" else {}


def zero_offload(offload: str, removing: bool) -> Edit:
    on_host = {"offload_optimizer": offload != "none", "offload_param": offload == "all"}
    return {name: {"device": "cpu"} if on else None for name, on in on_host.items() if on or removing}


def lines_for(source: Source, edit: Edit) -> list[str]:
    """Only what differs from the file. A key that the command line sets is changed there."""
    lines = []
    for key, value in edit.items():
        if value is None:
            if key in source.values or source.section(key):
                lines.append(f"# remove {key}")
        elif key not in source.values or str(source.values[key]) != str(value):
            lines.append(_line(source, key, value))
    return lines


def _line(source: Source, key: str, value: Any) -> str:
    if source.syntax == "python":
        return f"{key}={value!r}"
    if source.syntax == "flags" or key in source.overridden:
        if source.tool in (Tool.LLAMA_FACTORY, Tool.TORCHTUNE) and source.syntax != "flags":
            return shlex.quote(f"{key}={_flow(value)}")
        if isinstance(value, list):
            return shlex.join([f"--{key}", *value])
        if source.tool is Tool.AXOLOTL:
            key = key.replace("_", "-")
            if isinstance(value, bool):
                return f"--{key}" if value else f"--no-{key}"
        return shlex.join([f"--{key}", value if isinstance(value, str) else json.dumps(value)])
    *sections, leaf = key.split(".")
    line = f'"{leaf}": {json.dumps(value)}' if source.syntax == "json" else f"{leaf}: {_flow(value)}"
    return f"{line}  # under {'.'.join(sections)}" if sections else line


def _flow(value: Any) -> str:
    """YAML on one line."""
    return str(yaml.safe_dump([value], default_flow_style=True, width=1000, sort_keys=False)).strip()[1:-1]
