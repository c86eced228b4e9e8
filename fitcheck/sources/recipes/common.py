"""The keys of TrainingArguments and peft that several tools pass through."""

import re
from collections.abc import Collection

from fitcheck.sources.recipes import lora_pattern, reach
from fitcheck.sources.recipes.keys import Keys, comma_list, whole, word
from fitcheck.sources.recipes.source import Source, Tool
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.model import Model

OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_hf": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_apex_fused": "adamw-fused",
    "adamw_bnb_8bit": "adam8bit",
    "adamw_8bit": "adam8bit",
    "adamw_torch_8bit": "adam8bit",
    "paged_adamw_8bit": "paged-adam8bit",
    "paged_adamw_32bit": "paged-adamw",
    "sgd": "sgd",
    "adafactor": "adafactor",
    "muon": "muon",
}
_BITSANDBYTES = re.compile(r"bnb|^bitsandbytes\.|^paged_|^ademamix|^(adamw|lion)_(8|32)bit$")
"""The names of its optimizers in transformers' OptimizerNames, and in torchtune."""
LONG_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
DTYPES = {name: short for short, long in LONG_DTYPES.items() for name in (short, long)}
_SHARDINGS = {
    "full": ("full_shard", "1", "true"),
    "grad-op": ("shard_grad_op", "2", "false"),
    "none": ("no_shard", "3"),
    "hybrid": ("hybrid_shard", "hybrid_shard_zero2", "4", "5"),
}


def stored_dtype(model: Model) -> str:
    """What transformers makes of dtype="auto"."""
    return DTYPES.get(str(model.config.get("dtype") or model.config.get("torch_dtype")), "bf16")


def unpack_checkpoint(keys: Keys) -> None:
    """For the tools that load FP8 and MXFP4 checkpoints in 16 bits."""
    if keys.model.quantization.get("quant_method") in ("fp8", "mxfp4"):
        keys.set("dequantize", True)


def length(keys: Keys, *names: str, default: int | None) -> None:
    if keys.find(*names) is None and (name := next((name for name in names if keys.is_null(name)), None)):
        raise FitcheckError(
            f"{keys.source.name}: {name} is null, so nothing is truncated and the data decides the length. "
            "Give the longest sample's tokens with --seq-len."
        )
    keys.take("seq_len", *names, default=default)


def optimizer(keys: Keys, key: str) -> None:
    name = keys.get(key, read=word, default="adamw_torch_fused")
    nearest = OPTIMIZERS.get(name) or ("adam8bit" if re.search("[48]bit", name) else "adamw")
    if name not in OPTIMIZERS:
        keys.doubt(key, reach.OTHER_OPTIMIZER, f"The optimizer {name} is not modelled; {nearest} stands in for it.")
    keys.set("optimizer", nearest, key)


def refuse_bitsandbytes_under_fsdp2(source: Source) -> None:
    """Its kernels cannot read the DTensors that FSDP2 makes of the weights."""
    for key in ("optim", "optimizer", "optimizer._component_"):
        name = source.values.get(key)
        if _BITSANDBYTES.search(word(name)):
            other = "torchao.optim.AdamW8bit" if source.tool is Tool.TORCHTUNE else "adamw_torch_8bit"
            raise FitcheckError(
                f"{source.name}: {str(name)[:60]} is an optimizer of bitsandbytes, and those do not work under FSDP2. "
                f"Set {key} to {other}, which is --optimizer adam8bit there."
            )


def attention(keys: Keys, name: str | None, *because: str) -> None:
    if name in (None, "auto", "sdpa"):
        nearest = "sdpa"
    elif name in ("eager", "disabled"):
        nearest = "eager"
    elif re.search(r"flash[-_]att|^fa\d$", name or ""):  # Every release of FlashAttention keeps the same tensors.
        nearest = "flash_attention_2"
    else:
        nearest = "sdpa"
        keys.doubt(because[0], reach.OTHER_LAYERS, f"The attention {name} is not modelled; sdpa stands in for it.")
    keys.set("attn_impl", nearest, *because)


def liger_applies(keys: Keys, key: str, model_types: Collection[str]) -> bool:
    model_type = str(keys.model.config.get("model_type"))
    if model_type not in model_types:
        keys.warn(f"{key} does nothing: {keys.source.tool} skips Liger for {model_type}.")
    return model_type in model_types


def lora_targets(keys: Keys, *names: str, default: str) -> None:
    value = keys.get(*names, read=comma_list, default=default)
    if re.search(r"[\\|*+?(\[$]", value):
        value = _targets_of_pattern(keys, names[0], value)
    keys.set("lora_targets", "linear-modules" if word(value) == "all" else value, *names)


def _targets_of_pattern(keys: Keys, key: str, pattern: str) -> str:
    """Where the pattern is not wholly understood, the larger reading is taken."""
    found = lora_pattern.match(pattern, keys.model.text_config.get("num_hidden_layers") or 1)
    if found is None:
        keys.doubt(key, reach.LESS_TRAINED, f"The pattern in {key} is read as all linear layers, which may be more.")
        may_reach_the_ends = re.search("embed|head|wte", pattern) is not None
        targets = "all-linear"
    else:
        may_reach_the_ends = found.on_embeddings
        targets = "all-linear" if found.takes_any_layer else ",".join(found.projections)
        if found.in_every_layer:
            keys.warn(f"The pattern in {key} is read as {targets}.")
        else:
            keys.doubt(key, reach.LESS_TRAINED, f"The pattern in {key} is read as {targets}, in every layer.")
    if may_reach_the_ends:
        doubt_adapters_on_embeddings(keys, key)
    return targets


def doubt_adapters_on_embeddings(keys: Keys, key: str) -> None:
    warning = f"Not modelled, and may raise memory: the adapters that {key} puts on the embeddings or the head."
    keys.doubt(f"{key} on the embeddings", reach.ADAPTED_HEAD, warning)


def lora_on_experts(keys: Keys, key: str, has_modules: bool) -> None:
    """peft's target_parameters, which in practice name a model's fused experts."""
    if keys.find(key):
        modules = keys.reading.options["lora_targets"]
        if modules in ("all-linear", "linear-modules"):
            keys.set("lora_targets", "all-linear", key)
        else:
            keys.set("lora_targets", f"{modules},experts" if has_modules else "experts", key)


def evaluation(keys: Keys) -> bool:
    strategy = keys.get("eval_strategy", "evaluation_strategy", read=word, default="no")
    size = keys.get("per_device_eval_batch_size", read=whole, default=8)
    evaluates = keys.flag("do_eval") or strategy not in ("no", "false")
    if evaluates:
        keys.set("eval_batch_size", size, "per_device_eval_batch_size")
    return evaluates


def mixed_precision(keys: Keys, bf16_by_default: bool = False) -> None:
    fp16 = keys.flag("fp16")
    if keys.flag("bf16", default=bf16_by_default and not fp16):
        keys.set("autocast", "bf16", "bf16")
    elif fp16:
        keys.set("autocast", "fp16", "fp16")
    else:
        keys.set("autocast", "off")


def fsdp(keys: Keys, default_version: int, switched_on: bool = False) -> None:
    """`fsdp` and `fsdp_config`, as Trainer, Axolotl and accelerate spell them."""

    def names(*bare: str) -> list[str]:
        return [prefix + name for name in bare for prefix in ("fsdp_", "fsdp_config.", "fsdp_config.fsdp_")]

    words = re.split(r"[,\s]+", word(keys.get("fsdp", read=comma_list, default="false")))
    version = keys.get(*names("version"), read=whole)
    strategy = keys.get(*names("sharding_strategy", "reshard_after_forward"), read=word)
    offloads = keys.flag(*names("offload_params", "cpu_offload")) or "offload" in words
    checkpoints = keys.flag(*names("activation_checkpointing"))
    loads_on_one_rank = keys.flag(*names("cpu_ram_efficient_loading"))
    wrapping = keys.get(*names("auto_wrap_policy"), read=word, default="transformer_based_wrap")
    if not switched_on and words == ["false"]:
        return
    stated = [strategy, *(item for item in words if "shard" in item)]
    sharding = next((name for item in stated for name, spellings in _SHARDINGS.items() if item in spellings), "full")
    because = ("fsdp", *names("version"), "distributed_type")
    if sharding == "none":
        keys.set("parallel", "ddp", *because)
        return
    if version is None:
        version = 1 if sharding == "hybrid" else default_version  # Only the first version has that strategy.
    keys.set("parallel", "fsdp2" if version == 2 else "fsdp", *because)
    keys.set("sharding", sharding, *names("sharding_strategy", "reshard_after_forward"), "fsdp")
    if offloads:
        keys.set("offload", "all", *names("offload_params", "cpu_offload"), "fsdp")
    if checkpoints:
        keys.set("grad_checkpoint", True, *names("activation_checkpointing"))
    if loads_on_one_rank:
        keys.set("ram_efficient_loading", True, *names("cpu_ram_efficient_loading"))
    if wrapping != "transformer_based_wrap":
        warning = f"FSDP is modelled as wrapping by layer, which {wrapping} does not do."
        keys.doubt("auto_wrap_policy", reach.MORE_SHARDED, warning)
