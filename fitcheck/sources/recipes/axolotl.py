"""Axolotl's YAML."""

from fitcheck.sources.recipes import common
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, whole, word
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.recipe import RecipeReading


def read(keys: Keys, half: str) -> RecipeReading:
    keys.reading.model = keys.get("base_model", read=str)
    method = keys.get("rl", read=word)
    common.refuse_other_methods(keys, "rl", method, (None, "dpo", "ipo"))
    keys.set("loop", "dpo" if method else "trainer", "rl")
    batch = keys.take("batch_size", "micro_batch_size", default=1)
    keys.take("seq_len", "sequence_len", default=512)
    keys.take(
        "grad_accum",
        "gradient_accumulation_steps",
        default=max(1, keys.get("batch_size", read=whole, default=1) // max(1, batch)),
    )
    common.batch_shape(keys, keys.flag("sample_packing"), "sample_packing")
    size = keys.get("eval_batch_size", read=whole, default=batch)
    if keys.get("val_set_size", read=float) or keys.get("test_datasets"):
        keys.set("eval_batch_size", size, "eval_batch_size")
    common.optimizer(keys, "optimizer")
    _weights(keys, half)
    _savers(keys, preference=method is not None)
    common.fsdp(keys, switched_on=isinstance(keys.values.get("fsdp_config"), dict))
    keys.refer("deepspeed")
    return keys.finish()


def _weights(keys: Keys, half: str) -> None:
    bf16, fp16 = keys.get("bf16", read=word, default="auto"), keys.flag("fp16")
    mode = ("fp16" if fp16 else half) if bf16 == "auto" else "bf16" if keys.flag("bf16") else "fp16" if fp16 else "off"
    eight_bit, four_bit = keys.flag("load_in_8bit"), keys.flag("load_in_4bit")
    stored = (
        "bf16"
        if keys.flag("bfloat16") or mode == "bf16"
        else "fp16"
        if keys.flag("float16") or eight_bit or mode == "fp16"
        else "fp32"
    )
    keys.set("precision", stored, "bf16", "fp16")
    keys.set("autocast", mode, "bf16", "fp16")
    if "dequantize" in str(keys.get("model_quantization_config_kwargs")):
        keys.set("dequantize", True, "model_quantization_config_kwargs")
    adapter = keys.get("adapter", read=word)
    common.refuse_other_methods(keys, "adapter", adapter, (None, "lora", "qlora"))
    if adapter is None and (eight_bit or four_bit):
        raise FitcheckError(f"{keys.document.path} quantizes the weights but has no adapter to train. Set adapter.")
    if adapter is None:
        keys.set("no_lora", True)
        keys.find("lora_r", "lora_dropout", "lora_target_linear", "lora_target_modules")
        return
    if eight_bit or four_bit:
        keys.set("quant", "nf4" if four_bit else "int8", "load_in_4bit", "load_in_8bit")
        keys.set("double_quant", four_bit)
        keys.set("kbit_prep", "axolotl")
    keys.take("lora_r", "lora_r", default=8)
    keys.take("lora_dropout", "lora_dropout", read=float, default=0.0)
    common.lora_targets(keys, "lora_target_modules", default="minimal")
    if keys.flag("lora_target_linear"):
        keys.set("lora_targets", "all-linear", "lora_target_linear")
    elif keys.get("lora_target_parameters"):
        named = keys.reading.options["lora_targets"] if keys.get("lora_target_modules") else ""
        keys.set("lora_targets", f"{named},experts".lstrip(","), "lora_target_parameters")
    keys.find("lora_target_parameters")
    keys.take("modules_to_save", "lora_modules_to_save", read=comma_list)
    keys.take("dora", "peft_use_dora", read=boolean)


def _savers(keys: Keys, preference: bool) -> None:
    checkpointing = keys.get("gradient_checkpointing", read=word, default="false")
    keys.set(
        "grad_checkpoint",
        checkpointing.startswith("offload") or keys.flag("gradient_checkpointing"),
        "gradient_checkpointing",
    )
    if checkpointing.startswith("offload") or keys.get("activation_offloading", read=word, default="false") != "false":
        keys.set("offload_activations", True, "activation_offloading", "gradient_checkpointing")
    switches = {"flash_attention": "flash_attention_2", "sdp_attention": "sdpa", "eager_attention": "eager"}
    switched = [name for key, name in switches.items() if keys.flag(key)]
    common.attention(
        keys,
        keys.get("attn_implementation", read=word, default=next(iter(switched), None)),
        "attn_implementation",
        *switches,
    )
    plugins = keys.get("plugins", read=comma_list, default="").split(",")
    liger, cce = (any(name in plugin for plugin in plugins) for name in ("LigerPlugin", "CutCrossEntropyPlugin"))
    losses = {
        "cce": keys.flag("cut_cross_entropy", default=True) and cce,
        "liger": keys.flag("liger_fused_linear_cross_entropy") and liger,
        "chunked": keys.flag("chunked_cross_entropy"),
    }
    if not preference:
        keys.set("loss", next((name for name, on in losses.items() if on), None), "plugins", "chunked_cross_entropy")
    if liger and keys.values.get("liger_rms_norm") and keys.values.get("liger_glu_activation"):
        keys.find("liger_rms_norm", "liger_glu_activation", "liger_rope", "liger_layer_norm")
        keys.set("liger_kernels", True, "liger_rms_norm")
    if others := [
        plugin.rpartition(".")[2] for plugin in plugins if plugin and "Liger" not in plugin and "CutCross" not in plugin
    ]:
        keys.warn(f"Plugins that are not modelled: {', '.join(others)}.")
