"""LLaMA-Factory's YAML."""

from fitcheck.sources.recipes import common
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, whole, word
from fitcheck.spec.recipe import RecipeReading


def read(keys: Keys, half: str) -> RecipeReading:
    keys.reading.model = keys.get("model_name_or_path", read=str)
    stage, method = keys.get("stage", read=word, default="sft"), keys.get("finetuning_type", read=word, default="lora")
    common.refuse_other_methods(keys, "stage", stage, ("pt", "sft", "dpo"))
    common.refuse_other_methods(keys, "finetuning_type", method, ("lora", "full"))
    keys.set("loop", "trainer", "stage")
    batch = keys.take("batch_size", "per_device_train_batch_size", default=8)
    if stage == "dpo":
        keys.set("batch_size", 2 * batch, "per_device_train_batch_size")
        keys.warn(
            "LLaMA-Factory's DPO is read as a step on chosen and rejected together; its reference pass is not modelled."
        )
    keys.take("seq_len", "cutoff_len", default=2048)
    keys.take("grad_accum", "gradient_accumulation_steps", default=1)
    common.batch_shape(keys, keys.flag("packing", "neat_packing", default=stage == "pt"), "packing", "neat_packing")
    common.evaluation(keys)
    common.optimizer(keys, "optim")
    if keys.flag("use_muon"):
        keys.set("optimizer", "muon", "use_muon")
    common.attention(keys, keys.get("flash_attn", read=word), "flash_attn")
    keys.set("grad_checkpoint", not keys.flag("disable_gradient_checkpointing"), "disable_gradient_checkpointing")
    keys.find("gradient_checkpointing", "val_size", "freeze_multi_modal_projector")
    if keys.flag("enable_liger_kernel"):
        keys.set("liger_kernels", True, "enable_liger_kernel")
        keys.set("loss", "liger" if stage != "dpo" else None, "enable_liger_kernel")
    if not keys.flag("freeze_vision_tower", default=True):
        keys.set("train_vision", True, "freeze_vision_tower")
    _weights(keys, method, half)
    common.fsdp(keys)
    keys.refer("deepspeed")
    return keys.finish()


def _weights(keys: Keys, method: str, half: str) -> None:
    """What is trained is upcast to fp32, unless pure_bf16 is set."""
    mode, pure = common.mixed_precision(keys), keys.flag("pure_bf16")
    stored = "bf16" if pure else "fp32" if method == "full" else half if mode == "off" else mode
    keys.set("precision", stored, "pure_bf16", mode)
    if method == "full":
        keys.set("no_lora", True, "finetuning_type")
        keys.find("lora_rank", "lora_target", "lora_dropout")
        return
    keys.take("lora_r", "lora_rank", default=8)
    keys.take("lora_dropout", "lora_dropout", read=float, default=0.0)
    common.lora_targets(keys, "lora_target", default="all")
    keys.take("dora", "use_dora", read=boolean)
    keys.take("modules_to_save", "additional_target", read=comma_list)
    if bits := keys.get("quantization_bit", read=whole):
        if (how := keys.get("quantization_method", read=word, default="bnb")) not in ("bnb", "bitsandbytes"):
            keys.warn(f"Quantizing with {how} is not modelled; bitsandbytes stands in for it.")
        kind, double = (
            keys.get("quantization_type", read=word, default="nf4"),
            keys.flag("double_quantization", default=True),
        )
        keys.set("quant", "int8" if bits == 8 else kind, "quantization_bit")
        keys.set("double_quant", double and bits != 8, "double_quantization")
        keys.set("kbit_prep", "none")
