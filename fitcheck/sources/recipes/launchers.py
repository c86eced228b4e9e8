"""accelerate's config and DeepSpeed's JSON."""

from collections.abc import Callable
from typing import Any

from fitcheck.sources.recipes import common
from fitcheck.sources.recipes.keys import Keys, boolean, whole, word
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.recipe import RecipeReading

_ZERO_SIZES = {
    "zero_reduce_bucket": "reduce_bucket_size",
    "zero_prefetch_bucket": "stage3_prefetch_bucket_size",
    "zero_persist": "stage3_param_persistence_threshold",
    "zero_max_live": "stage3_max_live_parameters",
    "zero_max_reuse": "stage3_max_reuse_distance",
}


def _unless_auto(read: Callable[[Any], Any], auto: Any = None) -> Callable[[Any], Any]:
    """ "auto" leaves the value to Trainer."""
    return lambda value: auto if word(value) == "auto" else read(value)


def read_accelerate(keys: Keys, half: str) -> RecipeReading:
    kind = keys.get("distributed_type", read=word, default="no")
    if kind not in ("no", "false", "multi_gpu", "fsdp", "deepspeed"):
        raise Unsupported(
            f"{keys.document.path}: distributed_type {kind} is not modelled. Use MULTI_GPU, FSDP or DEEPSPEED."
        )
    processes, machines = keys.take("num_gpus", "num_processes"), keys.get("num_machines", read=whole, default=1)
    if processes and machines > 1:
        keys.set("gpus_per_node", max(1, processes // machines), "num_machines")
    if (mode := keys.get("mixed_precision", read=word, default="no")) not in ("no", "false"):
        keys.set("autocast", "fp16" if mode == "fp16" else "bf16", "mixed_precision")
        if mode not in ("bf16", "fp16"):
            keys.warn(f"mixed_precision {mode} is not modelled; bf16 stands in for it.")
    common.fsdp(keys, switched_on=kind == "fsdp")
    if kind == "deepspeed" and keys.get("deepspeed_config.deepspeed_config_file"):
        keys.refer("deepspeed_config.deepspeed_config_file")
    elif kind == "deepspeed":
        _stage(
            keys,
            "deepspeed_config.zero_stage",
            "deepspeed_config.offload_optimizer_device",
            "deepspeed_config.offload_param_device",
            2,
        )
        keys.take("grad_accum", "deepspeed_config.gradient_accumulation_steps", read=_unless_auto(whole))
    harmless = (
        "compute_environment|same_network|main_training_function|gpu_ids|machine_rank|downcast_bf16|enable_cpu_affinity"
    )
    return keys.finish(
        harmless + r"|deepspeed_config\.(zero3_init_flag|gradient_clipping|deepspeed_multinode_launcher)"
    )


def read_deepspeed(keys: Keys, half: str) -> RecipeReading:
    zero = "zero_optimization."
    if _stage(keys, f"{zero}stage", f"{zero}offload_optimizer.device", f"{zero}offload_param.device", 0):
        for option, name in _ZERO_SIZES.items():
            keys.take(option, zero + name, read=_unless_auto(whole, common.AUTO))
        keys.take("zero_overlap", f"{zero}overlap_comm", read=boolean)
    keys.take("batch_size", "train_micro_batch_size_per_gpu", read=_unless_auto(whole))
    keys.take("grad_accum", "gradient_accumulation_steps", read=_unless_auto(whole))
    for mode in ("fp16", "bf16"):
        if keys.get(f"{mode}.enabled", read=_unless_auto(boolean)):
            keys.set("autocast", mode, f"{mode}.enabled")
    if name := keys.get("optimizer.type", read=word):
        keys.set("optimizer", "adamw-fused", "optimizer.type")  # DeepSpeed's own Adam is fused.
        if "adam" not in name:
            keys.warn(f"DeepSpeed's optimizer {name} is not modelled; Adam stands in for it.")
    unchanged = "contiguous_gradients|allgather_.*|reduce_scatter|round_robin_gradients|sub_group_size|.*pin_memory"
    return keys.finish(
        rf"train_batch_size|gradient_clipping|steps_per_print|zero_allow_untested_optimizer|(fp16|bf16|optimizer)\..*|{zero}({unchanged})"
    )


def _stage(keys: Keys, stage_key: str, optimizer_key: str, parameter_key: str, default: int) -> int:
    stage = int(keys.get(stage_key, read=whole, default=default))
    devices = [keys.get(key, read=word, default="none") for key in (optimizer_key, parameter_key)]
    if stage:
        keys.set("parallel", f"zero{stage}", stage_key)
        offload = "all" if stage == 3 and devices[1] != "none" else "optimizer" if devices[0] != "none" else None
        keys.set("offload", offload, optimizer_key, parameter_key)
    if "nvme" in devices:
        keys.warn("Offloading to NVMe is counted as host RAM.")
    return stage
