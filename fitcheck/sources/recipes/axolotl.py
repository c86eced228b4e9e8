"""Axolotl's YAML."""

import re
from typing import Any

from fitcheck.sources.recipes import common, edits, evidence, reach, vocabulary
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, is_null, is_off, whole, word
from fitcheck.sources.recipes.source import Source
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.techniques.kernels import Liger

MODEL_KEYS = ("base_model",)
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_CUT_CROSS_ENTROPY = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
_ATTENTION_SWITCHES = {
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
    "flex_attention": "flex_attention",
    "xformers_attention": "xformers",
    "sage_attention": "sage",
}
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_PLUGIN_REACHES = {
    "KernelsPlugin": reach.LESS_IN_LAYERS,
    "DenseMixerPlugin": reach.MORE_ACTIVATION,
    "SpectrumPlugin": reach.LESS_TRAINED,
    "GrokfastPlugin": reach.MORE_GRADIENT,
    "ExpertParallelPlugin": reach.LESS_OF_ALL,
}
_HARMLESS_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "LMEvalPlugin", "SwanLabPlugin")

_UNQUANTIZED: edits.Edit = {"load_in_4bit": None, "load_in_8bit": None}
_SWITCHES = edits.Switches(
    {
        "batch_size": "micro_batch_size",
        "grad_accum": "gradient_accumulation_steps",
        "eval_batch_size": "eval_batch_size",
        "seq_len": "sequence_len",
        "grad_checkpoint": "gradient_checkpointing",
        "offload_activations": "activation_offloading",
        "attn_impl": "attn_implementation",
        "packing": "sample_packing",
        "lora_r": "lora_r",
    },
    {
        ("no_lora", True): _UNQUANTIZED | {"adapter": None},
        ("quant", "nf4"): _UNQUANTIZED | {"adapter": "qlora", "load_in_4bit": True},
        ("quant", "int8"): _UNQUANTIZED | {"adapter": "lora", "load_in_8bit": True},
        ("quant", "none"): _UNQUANTIZED,
        ("precision", "bf16"): {"bf16": True, "fp16": None},
        ("precision", "fp16"): {"fp16": True, "bf16": False},
        ("precision", "fp32"): {"bf16": False, "fp16": None},
        ("loss", "liger"): {"liger_fused_linear_cross_entropy": True, "chunked_cross_entropy": None},
        ("loss", "cce"): {"cut_cross_entropy": True, "liger_fused_linear_cross_entropy": None},
        ("liger_kernels", True): {"liger_rms_norm": True, "liger_glu_activation": True},
    }
    | edits.optimizer_switches("optimizer"),
)


def read(keys: Keys) -> None:
    keys.find(*MODEL_KEYS)
    preference = not is_off(keys.get("rl"))
    keys.set("loop", "dpo" if preference else "trainer", "rl")
    keys.set("dpo_logits", "selective" if preference else None)
    common.optimizer(keys, "optimizer")
    _savers(keys, preference)
    _batches(keys, preference)
    _dtypes(keys)
    _adapters(keys, preference)
    common.fsdp(keys, default_version=1, switched_on=bool(keys.source.section("fsdp_config")))
    keys.take("num_gpus", "num_processes")
    if not keys.source.started_as_module:
        keys.set("alloc_conf", "expandable_segments:True")  # The `axolotl` command sets it.
    keys.finish(vocabulary.AXOLOTL)


def derive(keys: Keys, options: dict[str, Any]) -> None:
    """Axolotl upcasts embeddings and norms while it loads. They stay so where all weights train with plain kernels."""
    is_sharded = options.get("parallel", "ddp") != "ddp"
    is_quantized = options.get("qlora") or options.get("quant", "none") != "none"
    if is_sharded or is_quantized or "upcast" in options or options.get("precision") == "fp32":
        return
    needs_16_bits = keys.reading.options["attn_impl"] == "flash_attention_2" or options.get("loss") == "cce"
    stays = options.get("no_lora") and not needs_16_bits
    keys.set("upcast", "embeddings" if stays else "embeddings-while-loading")


def _batches(keys: Keys, preference: bool) -> None:
    batch = keys.take("batch_size", "micro_batch_size", default=1)
    total = keys.get("batch_size", read=whole, default=1)
    keys.take("grad_accum", "gradient_accumulation_steps", default=max(1, total // max(1, batch)))
    keys.take("seq_len", "sequence_len", default=512)
    flash = keys.reading.options["attn_impl"] == "flash_attention_2"
    packs = keys.flag("sample_packing")
    flattens = keys.get("batch_flattening", read=word, default="false") != "false" and flash and not packs
    if packs or flattens:
        keys.set("packing", True, "sample_packing", "batch_flattening")
    if not keys.flag("multipack_real_batches", default=True) and packs and not flash:
        keys.set("flatten", True, "multipack_real_batches")  # FlashAttention needs the same in one row as in many.
    multiple = keys.get("pad_to_multiple_of", read=whole, default=64)
    if keys.flag("pad_to_sequence_len", default=True) and not preference:
        keys.set("pad_multiple", multiple, "pad_to_multiple_of")
    size = keys.get("eval_batch_size", read=whole, default=batch)
    if keys.get("val_set_size", read=float) or keys.find("test_datasets"):
        keys.set("eval_batch_size", size, "eval_batch_size")
    keys.find("test_datasets")


def _dtypes(keys: Keys) -> None:
    fp16 = keys.flag("fp16")
    if keys.get("bf16", read=word, default="auto") == "auto" and not keys.is_null("bf16"):
        autocast = "fp16" if fp16 else keys.gpu.half
    elif keys.flag("bf16"):
        autocast = "bf16"
    else:
        autocast = "fp16" if fp16 else "off"
    wants_bf16, wants_fp16 = keys.flag("bfloat16"), keys.flag("float16") or keys.flag("load_in_8bit")
    if wants_bf16 or autocast == "bf16":
        precision = "bf16"
    elif wants_fp16 or autocast == "fp16":
        precision = "fp16"
    else:
        precision = "fp32"
    keys.set("precision", precision, "bf16", "fp16")
    keys.set("autocast", autocast, "bf16", "fp16")
    keys.take("dequantize", "model_quantization_config_kwargs.dequantize", read=boolean)


def _adapters(keys: Keys, preference: bool) -> None:
    adapter = keys.get("adapter", read=word)
    eight_bit, four_bit = keys.flag("load_in_8bit"), keys.flag("load_in_4bit")
    if adapter is None and (eight_bit or four_bit):
        raise FitcheckError(f"{keys.source.name} quantizes the weights but has no adapter to train. Set adapter.")
    if adapter is None:
        keys.set("no_lora", True)
        return
    _quantization(keys, adapter, four_bit, eight_bit)
    keys.take("lora_r", "lora_r", default=8)
    keys.take("lora_dropout", "lora_dropout", read=float, default=0.0)
    if keys.flag("lora_target_linear"):  # Axolotl adds the listed modules to the linear layers.
        keys.set("lora_targets", "linear-modules", "lora_target_linear")
        listed = keys.get("lora_target_modules", read=comma_list, default="")
        if re.search("embed|head|wte", listed):
            common.doubt_adapters_on_embeddings(keys, "lora_target_modules")
    else:
        common.lora_targets(keys, "lora_target_modules", default="minimal")
    common.lora_on_experts(keys, "lora_target_parameters", keys.find("lora_target_modules") is not None)
    keys.take("modules_to_save", "lora_modules_to_save", read=comma_list)
    keys.take("dora", "peft_use_dora", read=boolean)
    unset = all(is_null(keys.source.values.get(name)) for name in _LORA_KERNELS)
    if unset and not (preference or eight_bit or keys.flag("trust_remote_code")):
        keys.reading.unmodelled["lora_mlp_kernel"] = reach.FUSED_LAYERS
        keys.reading.assumptions.append(
            "Axolotl turns on LoRA kernels of its own, which keep fewer activations. peft's layers stand in for them."
        )


def _quantization(keys: Keys, adapter: str, four_bit: bool, eight_bit: bool) -> None:
    kind = keys.get("bnb_config_kwargs.bnb_4bit_quant_type", read=word, default="nf4")
    double = keys.flag("bnb_config_kwargs.bnb_4bit_use_double_quant", default=True)
    if adapter == "qlora" and four_bit:
        keys.set("quant", kind, "load_in_4bit")
        keys.set("double_quant", double, "bnb_config_kwargs.bnb_4bit_use_double_quant")
    elif adapter == "lora" and eight_bit:
        keys.set("quant", "int8", "load_in_8bit")
    elif (four_bit or eight_bit) and not keys.model.quantization:
        key, needed = ("load_in_4bit", "qlora") if four_bit else ("load_in_8bit", "lora")
        keys.warn(f"Axolotl quantizes for {key} only with adapter: {needed}. Here it turns the layers to fp32.")
        keys.set("upcast", "layers", key)
        return
    if four_bit or eight_bit:
        skips = four_bit and keys.flag("embeddings_skip_upcast")
        keys.set("kbit_prep", "none" if skips else "axolotl", "embeddings_skip_upcast")


def _savers(keys: Keys, preference: bool) -> None:
    offloads = keys.get("gradient_checkpointing", read=word, default="").startswith("offload")
    keys.set("grad_checkpoint", offloads or keys.flag("gradient_checkpointing"), "gradient_checkpointing")
    if keys.get("activation_offloading", read=word, default="false") != "false" or offloads:
        keys.set("offload_activations", True, "activation_offloading", "gradient_checkpointing")
    if keys.source.section("selective_checkpointing") and not keys.flag("selective_checkpointing.offload"):
        warning = "Not modelled, and may raise memory: selective_checkpointing."
        keys.doubt("selective_checkpointing", reach.MORE_ACTIVATION, warning)
    switched = [name for key, name in _ATTENTION_SWITCHES.items() if keys.flag(key)]
    chosen = keys.get("attn_implementation", read=word, default=next(iter(switched), None))
    common.attention(keys, chosen, "attn_implementation", *_ATTENTION_SWITCHES)

    plugins = [name.rpartition(".")[2] for name in keys.get("plugins", read=comma_list, default="").split(",") if name]
    losses = {
        "cce": keys.flag("cut_cross_entropy", default=True) and "CutCrossEntropyPlugin" in plugins,
        "liger": keys.flag("liger_fused_linear_cross_entropy") and "LigerPlugin" in plugins,
    }
    if not preference:
        keys.set("loss", next((name for name, on in losses.items() if on), None), "plugins")
    if keys.flag("chunked_cross_entropy"):  # It chunks the upcast only: all logits are still made.
        keys.doubt(
            "chunked_cross_entropy", reach.LESS_ACTIVATION, "Not modelled, and may lower memory: chunked_cross_entropy."
        )
    values = keys.source.values
    has_kernels = "LigerPlugin" in plugins and keys.model.config.get("model_type") in Liger.model_types
    if has_kernels and values.get("liger_rms_norm") and values.get("liger_glu_activation"):
        keys.set("liger_kernels", True, "liger_rms_norm", "liger_glu_activation")
    for plugin in plugins:
        if plugin in ("KDPlugin", "DiffusionPlugin"):
            evidence.refuse(keys.source, f"{plugin} trains by another method")
        if plugin not in _HARMLESS_PLUGINS:
            keys.doubt(plugin, _PLUGIN_REACHES.get(plugin, reach.UNKNOWN), f"The plugin {plugin} is not modelled.")


def edit(source: Source, changes: dict[str, Any]) -> edits.Edit:
    keys: edits.Edit = {}
    if changes.get("no_lora") is False and is_null(source.values.get("adapter")):
        keys = {"adapter": "lora", "lora_r": 16, "lora_alpha": 32, "lora_target_linear": True}
    keys |= _SWITCHES.edit(source, changes) | edits.parallel_edit(source, changes)
    if changes.get("quant") == "none" and source.values.get("adapter") == "qlora":
        keys["adapter"] = "lora"
    if changes.get("kbit_prep") == "none":
        keys["embeddings_skip_upcast"] = True
    if "loop" in changes:
        keys["rl"] = "dpo" if changes["loop"] == "dpo" else None
    if "attn_impl" in changes:
        keys |= dict.fromkeys(_ATTENTION_SWITCHES)
    if "grad_accum" in changes:  # Axolotl refuses to be given both.
        keys["batch_size"] = None
    return keys | _plugin_edit(source, changes)


def _plugin_edit(source: Source, changes: dict[str, Any]) -> edits.Edit:
    listed = source.values.get("plugins")
    before = [str(name) for name in listed] if isinstance(listed, list) else []
    plugins = list(before)
    if changes.get("loss") in ("liger", "standard"):
        plugins = [name for name in plugins if "CutCrossEntropy" not in name]
    if changes.get("loss") == "liger" or changes.get("liger_kernels"):
        plugins.append(_LIGER)
    if changes.get("loss") == "cce":
        plugins.append(_CUT_CROSS_ENTROPY)
    plugins = list(dict.fromkeys(plugins))
    return {"plugins": plugins or None} if plugins != before else {}
