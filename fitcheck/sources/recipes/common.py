"""The keys of TrainingArguments and peft that several tools pass through."""

import re
from typing import Any

from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, whole, word
from fitcheck.spec.errors import Unsupported

AUTO = "auto"
"""A value that depends on the model or the card, and is filled in when recipes are combined."""

_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_hf": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_apex_fused": "adamw-fused",
    "adamw_bnb_8bit": "adam8bit",
    "adamw_8bit": "adam8bit",
    "paged_adamw_8bit": "paged-adam8bit",
    "paged_adamw_32bit": "paged-adamw",
    "sgd": "sgd",
    "adafactor": "adafactor",
    "muon": "muon",
}
DTYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "bf16": "bf16",
    "fp16": "fp16",
    "fp32": "fp32",
    "auto": AUTO,
}


def optimizer(keys: Keys, *names: str) -> None:
    name = keys.get(*names, read=word, default="adamw_torch_fused")
    nearest = _OPTIMIZERS.get(name) or ("adam8bit" if re.search("[48]bit", name) else "adamw")
    if name not in _OPTIMIZERS:
        keys.warn(f"The optimizer {name} is not modelled; {nearest} stands in for it.")
    keys.set("optimizer", nearest, *names)


def attention(keys: Keys, name: str | None, *because: str) -> None:
    flash = name in ("fa2", "flash_attention_2")
    known = flash or name in (None, "auto", "sdpa", "eager", "disabled")
    nearest = (
        "flash_attention_2"
        if flash or re.search("flash|fa3", name or "")
        else "eager"
        if name in ("eager", "disabled")
        else "sdpa"
    )
    if not known:
        keys.warn(f"The attention {name} is not modelled; {nearest} stands in for it.")
    keys.set("attn_impl", nearest, *because)


def lora_targets(keys: Keys, *names: str, default: str) -> None:
    """A regular expression is reduced to the projections that it names."""
    value = keys.get(*names, read=comma_list, default=default)
    if re.search(r"[\\|*(\[$]", value):
        named = [
            name
            for name in ("q", "k", "v", "o", "gate", "up", "down")
            if re.search(rf"(?<![a-z]){name}(?![a-z])", value)
        ]
        keys.warn(f"The pattern in {names[0]} is read as {', '.join(named) or 'all linear layers'}.")
        value = ",".join(named) or "all-linear"
    keys.set("lora_targets", "all-linear" if word(value) == "all" else value, *names)


def evaluation(keys: Keys) -> None:
    strategy = keys.get("eval_strategy", "evaluation_strategy", read=word, default="no")
    size = keys.get("per_device_eval_batch_size", read=whole, default=8)
    if strategy not in ("no", "false") or keys.flag("do_eval"):
        keys.set("eval_batch_size", size, "per_device_eval_batch_size")
        keys.warn(
            "If the script sets compute_metrics, add --eval-samples N: Trainer then gathers all logits on the GPU."
        )


def batch_shape(keys: Keys, packing: bool, *because: str) -> None:
    """Without packing, a collator pads every batch of more than one sample."""
    if packing:
        keys.set("packing", True, *because)
    elif keys.reading.options.get("batch_size", 1) > 1:
        keys.set("padded", True)


def mixed_precision(keys: Keys, bf16_by_default: bool = False) -> str:
    fp16 = keys.flag("fp16")
    mode = "bf16" if keys.flag("bf16", default=bf16_by_default and not fp16) else "fp16" if fp16 else "off"
    keys.set("autocast", mode, mode)
    return mode


def refuse_other_methods(keys: Keys, name: str, value: Any, modelled: tuple[Any, ...]) -> None:
    if value not in modelled:
        raise Unsupported(
            f"{keys.document.path}: {name} is {value}, which is not modelled. fitcheck covers SFT and DPO, "
            "with LoRA or all weights."
        )


def fsdp(keys: Keys, switched_on: bool = False) -> None:
    """`fsdp` and `fsdp_config`, as Trainer, Axolotl and accelerate spell them."""

    def names(*bare: str) -> list[str]:
        return [f"fsdp_config.{prefix}{name}" for name in bare for prefix in ("", "fsdp_")]

    words = word(comma_list(keys.get("fsdp", default="")))
    if not switched_on and words in ("", "false"):
        return
    version = keys.get("fsdp_version", *names("version"), read=whole, default=1)
    keys.set("parallel", "fsdp2" if version == 2 else "fsdp", "fsdp", "fsdp_config")
    strategy = words + keys.get(*names("sharding_strategy", "reshard_after_forward"), read=word, default="")
    if "no_shard" in strategy or strategy == "3":
        keys.set("parallel", "ddp", "fsdp", "fsdp_config")
        return
    sharding = (
        "hybrid"
        if re.search("hybrid|^[45]$", strategy)
        else "grad-op"
        if re.search("grad_op|false|^2$", strategy)
        else "full"
    )
    keys.set("sharding", sharding, "fsdp", "fsdp_config")
    if "offload" in words or keys.flag(*names("offload_params")):
        keys.set("offload", "all", "fsdp_config")
    if keys.get(*names("activation_checkpointing"), read=boolean):
        keys.set("grad_checkpoint", True, "fsdp_config")
    keys.find(*names("transformer_layer_cls_to_wrap", "state_dict_type", "sync_module_states", "use_orig_params"))
    keys.find(*names("cpu_ram_efficient_loading", "limit_all_gathers", "backward_prefetch", "backward_prefetch_policy"))
    if keys.get(*names("auto_wrap_policy"), read=word) not in (None, "transformer_based_wrap"):
        keys.warn("FSDP is modelled as wrapping by layer, which this auto_wrap_policy does not do.")
