"""TrainingArguments and TRL's configs, as YAML, JSON or the flags of a launch script."""

import re

from fitcheck.sources.recipes import common
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, word
from fitcheck.spec.recipe import RecipeReading

_TRL_KEYS = {
    "use_peft",
    "packing",
    "dataset_text_field",
    "activation_offloading",
    "loss_type",
    "lora_target_modules",
    "max_length",
}
_LENGTHS = ("max_length", "max_seq_length", "max_seq_len", "model_max_length", "block_size")


def read(keys: Keys, half: str) -> RecipeReading:
    launched = keys.document.text if keys.document.is_script else ""
    dpo = "beta" in keys.values or re.search(r"\btrl\s+dpo\b|dpo\w*\.py", launched)
    trl = bool(dpo or _TRL_KEYS & keys.values.keys() or re.search(r"\btrl\b|\bsft\.py", launched))
    keys.reading.tool = "TRL" if trl else "Trainer"
    keys.reading.model = keys.get("model_name_or_path", "model_name", "model_id", "model", read=str)
    keys.set("loop", "dpo" if dpo else "sft" if trl else "trainer")
    keys.take("batch_size", "per_device_train_batch_size", default=8)
    keys.take("grad_accum", "gradient_accumulation_steps", default=1)
    if keys.take("seq_len", *_LENGTHS, default=1024 if trl else None) is None:
        keys.warn("The file sets no sequence length; give --seq-len.")
    common.batch_shape(keys, keys.flag("packing", "padding_free"), "packing", "padding_free")
    common.evaluation(keys)
    common.optimizer(keys, "optim")
    common.mixed_precision(keys, bf16_by_default=trl)
    keys.take(
        "precision",
        "dtype",
        "torch_dtype",
        read=lambda value: common.DTYPES[word(value)],
        default="fp32" if trl else common.AUTO,
    )
    common.attention(keys, keys.get("attn_implementation", read=word), "attn_implementation")
    keys.take("grad_checkpoint", "gradient_checkpointing", "activation_checkpointing", read=boolean, default=trl)
    if keys.flag("no_gradient_checkpointing", "no_activation_checkpointing"):
        keys.set("grad_checkpoint", False, "no_gradient_checkpointing", "no_activation_checkpointing")
    keys.take("offload_activations", "activation_offloading", read=boolean)
    if keys.flag("use_liger_kernel"):
        keys.set("liger_kernels", True, "use_liger_kernel")
        keys.set("loss", None if trl else "liger", "use_liger_kernel")
    _adapters(keys, trl)
    common.fsdp(keys)
    keys.refer("deepspeed")
    return keys.finish("loss_type|lora_task_type|eos_token")


def _adapters(keys: Keys, trl: bool) -> None:
    if not keys.flag(
        "use_peft", "use_lora", "lora_enable", default=not trl and bool({"lora_r", "lora_rank"} & keys.values.keys())
    ):
        keys.set("no_lora", True, "use_peft")
        return
    keys.take("lora_r", "lora_r", "lora_rank", default=16)
    keys.take("lora_dropout", "lora_dropout", read=float, default=0.05 if trl else 0.0)
    common.lora_targets(keys, "lora_target_modules", "target_modules", default="minimal")
    keys.take("modules_to_save", "lora_modules_to_save", read=comma_list)
    keys.take("dora", "use_dora", read=boolean)
    kind, double = keys.get("bnb_4bit_quant_type", read=word, default="nf4"), keys.flag("use_bnb_nested_quant")
    if keys.flag("load_in_4bit"):
        keys.set("quant", kind, "load_in_4bit")
        keys.set("double_quant", double, "use_bnb_nested_quant")
    elif keys.flag("load_in_8bit"):
        keys.set("quant", "int8", "load_in_8bit")
    if trl and "quant" in keys.reading.options:
        keys.set("kbit_prep", "none")
