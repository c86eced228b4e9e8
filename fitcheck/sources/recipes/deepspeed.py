"""DeepSpeed's JSON."""

from collections.abc import Callable
from typing import Any

from fitcheck.sources.recipes import edits, reach, vocabulary
from fitcheck.sources.recipes.keys import Keys, boolean, is_null, whole, word
from fitcheck.sources.recipes.source import Source
from fitcheck.spec.errors import FitcheckError

_ZERO = "zero_optimization."
_ZERO_SIZES = {
    "zero_reduce_bucket": "reduce_bucket_size",
    "zero_prefetch_bucket": "prefetch_bucket_size",
    "zero_persist": "param_persistence_threshold",
    "zero_max_live": "max_live_parameters",
    "zero_max_reuse": "max_reuse_distance",
}
_BATCH_KEYS = {"batch_size": "train_micro_batch_size_per_gpu", "grad_accum": "gradient_accumulation_steps"}


def unless_auto(read: Callable[[Any], Any], auto: Any = None) -> Callable[[Any], Any]:
    """A value of "auto" is left to Trainer."""
    return lambda value: auto if word(value) == "auto" else read(value)


def read(keys: Keys) -> None:
    stage = keys.get(f"{_ZERO}stage", read=whole, default=0)
    devices = []
    for name, older in (("offload_optimizer", "cpu_offload"), ("offload_param", "cpu_offload_param")):
        by_older_key = "cpu" if keys.flag(_ZERO + older, f"{_ZERO}{older}s") else "none"
        devices.append(keys.get(f"{_ZERO}{name}.device", read=word, default=by_older_key))
    set_stage(keys, stage, *devices, because=(f"{_ZERO}stage",))
    automatic = _automatic_sizes(keys)
    for option, name in _ZERO_SIZES.items():
        names = (f"{_ZERO}stage3_{name}", _ZERO + name)
        size = keys.get(*names, read=unless_auto(whole, automatic.get(option)))
        keys.set(option, size if stage else None, *names)
    overlaps = keys.get(f"{_ZERO}overlap_comm", read=boolean)
    keys.set("zero_overlap", overlaps if stage else None, f"{_ZERO}overlap_comm")
    for option, name in _BATCH_KEYS.items():
        keys.take(option, name, read=unless_auto(whole))
    keys.get("train_batch_size", read=unless_auto(whole))
    for mode in ("fp16", "bf16"):
        if keys.get(f"{mode}.enabled", read=unless_auto(boolean)):
            keys.set("autocast", mode, f"{mode}.enabled")
    if name := keys.get("optimizer.type", read=word, default=""):
        keys.set("optimizer", "adamw-fused", "optimizer.type")  # DeepSpeed's own Adam is fused.
        if "adam" not in name:
            warning = f"DeepSpeed's optimizer {name} is not modelled; Adam stands in for it."
            keys.doubt("optimizer.type", reach.OTHER_OPTIMIZER, warning)
    keys.finish(vocabulary.DEEPSPEED)


def set_stage(keys: Keys, stage: int, *devices: str, because: tuple[str, ...]) -> None:
    """`devices` are where the optimizer and the parameters are kept."""
    optimizer_device, parameter_device = devices
    if not stage:
        return
    keys.set("parallel", f"zero{stage}", *because)
    if stage == 3 and parameter_device != "none":
        keys.set("offload", "all", *because)
        if optimizer_device == "none":
            warning = "Offloading the parameters but not the optimizer is not modelled. Both are counted on the host."
            keys.doubt("offload_param", reach.MORE_OFFLOADED, warning)
    elif optimizer_device != "none":
        keys.set("offload", "optimizer", *because)
    if "nvme" in devices:
        keys.reading.assumptions.append("What is offloaded to NVMe is counted as host RAM.")


def _automatic_sizes(keys: Keys) -> dict[str, int]:
    """What Trainer makes of "auto"."""
    config = keys.model.text_config
    hidden = next((config[key] for key in ("hidden_size", "d_model", "n_embd") if key in config), None)
    if not isinstance(hidden, int):
        return {}
    return {"zero_reduce_bucket": hidden**2, "zero_prefetch_bucket": int(0.9 * hidden**2), "zero_persist": 10 * hidden}


def derive(keys: Keys, options: dict[str, Any]) -> None:
    """train_batch_size is the batch of each card, times the accumulation, times the cards."""
    total = keys.get("train_batch_size", read=unless_auto(whole))
    if total is None or keys.reading.options.keys() >= _BATCH_KEYS.keys():
        return
    if "batch_size" in keys.reading.options or ("batch_size" in options and "grad_accum" not in keys.reading.options):
        unknown, known = "grad_accum", options["batch_size"]
    else:
        unknown, known = "batch_size", options.get("grad_accum", 1)
    cards = options.get("num_gpus", 1)
    if not (isinstance(known, int) and isinstance(cards, int)) or known < 1 or cards < 1:
        return  # The job's own checks name the bad value.
    if total % (known * cards):
        raise FitcheckError(
            f"{keys.source.name}: train_batch_size {total} is no multiple of {known} on each of {cards} cards. "
            "Change it, or --num-gpus."
        )
    keys.set(unknown, total // (known * cards), "train_batch_size")


def edit(source: Source, changes: dict[str, Any]) -> edits.Edit:
    def is_stated(key: str) -> bool:
        return not is_null(source.values.get(key)) and source.values[key] != "auto"

    keys = {key: changes[option] for option, key in _BATCH_KEYS.items() if option in changes and is_stated(key)}
    if changes.keys() & _BATCH_KEYS.keys() and is_stated("train_batch_size"):
        keys["train_batch_size"] = "auto"
    if changes.get("parallel") in ("zero1", "zero2", "zero3"):
        keys[f"{_ZERO}stage"] = int(changes["parallel"][-1])
    if "offload" in changes:
        keys |= {_ZERO + name: value for name, value in edits.zero_offload(changes["offload"], removing=True).items()}
        keys[f"{_ZERO}cpu_offload"] = None
    return keys
