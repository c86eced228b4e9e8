"""How many cards there are and how they share the job: accelerate's config, and the flags of the launchers."""

from typing import Any

from fitcheck.sources.recipes import common, deepspeed, reach, vocabulary
from fitcheck.sources.recipes.keys import Keys, whole, word
from fitcheck.sources.recipes.source import UNKNOWN

_ALL_CARDS = ("gpu", "auto", "all", "")


def read(keys: Keys) -> None:
    kind = keys.get("distributed_type", read=word)
    _cards(keys, is_single=kind in ("no", "false"))
    keys.take("alloc_conf", "alloc_conf", read=str)
    if (mode := keys.get("mixed_precision", read=word, default="no")) not in ("no", "false"):
        keys.set("autocast", "fp16" if mode == "fp16" else "bf16", "mixed_precision")
        if mode not in ("bf16", "fp16"):
            warning = f"mixed_precision {mode} is not modelled; bf16 stands in for it."
            keys.doubt("mixed_precision", reach.OTHER_LAYERS, warning)
    common.fsdp(keys, default_version=1, switched_on=keys.flag("use_fsdp") or kind == "fsdp")

    def names(name: str) -> tuple[str, str]:
        return name, f"deepspeed_config.{name}"

    uses_deepspeed = keys.flag("use_deepspeed") or kind == "deepspeed"
    stage = keys.get(*names("zero_stage"), read=whole, default=2)
    devices = [keys.get(*names(f"offload_{part}_device"), read=word, default="none") for part in ("optimizer", "param")]
    accumulation = keys.get(*names("gradient_accumulation_steps"), read=deepspeed.unless_auto(whole))
    if uses_deepspeed and not keys.find(*names("deepspeed_config_file")):
        deepspeed.set_stage(keys, stage, *devices, because=(*names("zero_stage"), "distributed_type"))
        keys.set("grad_accum", accumulation, *names("gradient_accumulation_steps"))
    keys.finish(vocabulary.LAUNCHERS)


def _count(value: Any) -> int | None:
    """None where the machine decides."""
    text = word(value)
    if text in _ALL_CARDS or UNKNOWN in text:
        return None
    return whole(text.rpartition(":")[2])  # torchrun's --nnodes may be a range.


def _listed(value: Any) -> int | None:
    """Cards as `0,1`, or as DeepSpeed's `host:0,1@other:0,1`."""
    text = word(value)
    if text in _ALL_CARDS or UNKNOWN in text:
        return None
    return len([card for card in text.replace("@", ",").split(",") if card])


def _cards(keys: Keys, is_single: bool) -> None:
    per_machine_keys = ("nproc_per_node", "nproc", "num_gpus")
    machine_keys = ("nnodes", "num_nodes", "num_machines")
    list_keys = ("include", "gpu_ids", "visible_devices")
    per_machine, total = keys.get(*per_machine_keys, read=_count), keys.get("num_processes", read=_count)
    machines = keys.get(*machine_keys, read=_count)
    visible = next(filter(None, [keys.get(name, read=_listed) for name in list_keys]), None)
    launcher = keys.get("launcher", default="")
    if is_single:
        keys.set("num_gpus", 1, "distributed_type")
    elif total:
        keys.set("num_gpus", total, "num_processes")
    elif per_machine:
        keys.set("num_gpus", per_machine * (machines or 1), *per_machine_keys)
    elif launcher == "torchrun" and not keys.find(*per_machine_keys):
        keys.set("num_gpus", machines or 1)
    elif visible and (launcher or not keys.source.program.endswith(".py")):
        keys.set("num_gpus", visible * (machines or 1), *list_keys)
    elif visible and visible > 1:
        warning = (
            f"{keys.source.program} sees {visible} cards and has no launcher, so it replicates or splits the model in "
            "one process. One card is modelled."
        )
        keys.doubt("CUDA_VISIBLE_DEVICES", reach.UNKNOWN, warning)
    if machines and machines > 1 and "num_gpus" in keys.reading.options:
        keys.set("gpus_per_node", max(1, keys.reading.options["num_gpus"] // machines), *machine_keys)
    if machines is None and keys.find(*machine_keys):
        keys.warn("Only running the script would tell how many machines there are. One is taken; give --num-gpus.")
