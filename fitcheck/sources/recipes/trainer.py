"""TrainingArguments and TRL's configs, as YAML, JSON, objects or the flags of a launch script."""

from typing import Any

from fitcheck.sources.recipes import common, edits, evidence, reach, vocabulary
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, whole, word
from fitcheck.sources.recipes.source import Source, Tool
from fitcheck.spec.techniques.kernels import Liger

MODEL_KEYS = ("model_name_or_path", "model_name", "model_id", "model_path", "model")
_LENGTHS = ("max_length", "max_seq_length", "max_seq_len", "model_max_length", "block_size")
_DTYPE_KEYS = ("model_init_kwargs.dtype", "model_init_kwargs.torch_dtype", "dtype", "torch_dtype")
_ATTENTION_KEYS = ("model_init_kwargs.attn_implementation", "attn_implementation")
_ADAPTER_SWITCHES = ("use_peft", "use_lora", "lora_enable", "use_peft_lora")
_CUDNN_ATTENTION = (9, 10)
"""The generations of card on which TRL pads SDPA's batches to a multiple of 128."""

_SWITCHES = edits.Switches(
    {
        "batch_size": "per_device_train_batch_size",
        "grad_accum": "gradient_accumulation_steps",
        "eval_batch_size": "per_device_eval_batch_size",
        "grad_checkpoint": "gradient_checkpointing activation_checkpointing",
        "liger_kernels": "use_liger_kernel",
    },
    edits.AUTOCAST | edits.optimizer_switches("optim"),
)
_MODEL_SWITCHES = edits.Switches(
    {
        "attn_impl": " ".join(reversed(_ATTENTION_KEYS)),
        "seq_len": " ".join(_LENGTHS),
        "lora_r": "lora_r lora_rank",
        "double_quant": "use_bnb_nested_quant",
        "offload_activations": "activation_offloading",
        "packing": "packing",
    },
    {
        ("quant", "nf4"): {"load_in_4bit": True, "load_in_8bit": None, "bnb_4bit_quant_type": None},
        ("quant", "fp4"): {"load_in_4bit": True, "load_in_8bit": None, "bnb_4bit_quant_type": "fp4"},
        ("quant", "int8"): {"load_in_8bit": True, "load_in_4bit": None},
        ("quant", "none"): {"load_in_4bit": None, "load_in_8bit": None},
        ("no_lora", True): {"load_in_4bit": None, "load_in_8bit": None},
    },
)
"""These are keys of TRL's scripts, which a script of the user's own may lack."""


def read(keys: Keys) -> None:
    trl = keys.source.tool is Tool.TRL
    # No key chooses the method, so the option cannot be written into the file.
    dpo = keys.given["loop"] == "dpo" if "loop" in keys.given else evidence.is_dpo(keys.source)
    keys.find(*MODEL_KEYS)
    if dpo:
        keys.set("loop", "dpo")
    else:
        keys.set("loop", "sft" if trl else "trainer")
    keys.take("batch_size", "per_device_train_batch_size", default=8)
    keys.take("grad_accum", "gradient_accumulation_steps", default=1)
    common.length(keys, *_LENGTHS, default=1024 if trl else None)
    if common.evaluation(keys) and not keys.source.program.startswith("trl ") and not dpo:
        keys.reading.assumptions.append(
            "The script sets no compute_metrics. If it does, add --eval-samples N: Trainer then gathers all logits."
        )
    common.optimizer(keys, "optim")
    common.mixed_precision(keys, bf16_by_default=trl)
    _model(keys, trl)
    _batches(keys, trl, dpo)
    _savers(keys, trl or dpo)
    _adapters(keys, trl)
    # Only transformers 4 has this key, and its default was the first version.
    common.fsdp(keys, default_version=1 if keys.find("fsdp_transformer_layer_cls_to_wrap") else 2)
    keys.take("num_gpus", "num_processes")
    keys.take("alloc_conf", "env.pytorch_cuda_alloc_conf", "env.pytorch_alloc_conf", read=str)
    keys.finish(vocabulary.TRL)


def _model(keys: Keys, trl: bool) -> None:
    stored = common.stored_dtype(keys.model)
    dtypes = common.DTYPES | {"auto": stored}
    keys.take("precision", *_DTYPE_KEYS, read=lambda value: dtypes[word(value)], default="fp32" if trl else stored)
    flash = "flash_attention_2" if keys.flag("use_flash_attn", "use_flash_attention_2", "flash_attn") else None
    common.attention(keys, keys.get(*_ATTENTION_KEYS, read=word, default=flash), *reversed(_ATTENTION_KEYS))
    if trl:
        common.unpack_checkpoint(keys)


def _batches(keys: Keys, trl: bool, dpo: bool) -> None:
    packs, flattens = keys.flag("packing"), keys.flag("padding_free") and not dpo
    keeps_samples_apart = keys.get("packing_strategy", read=word, default="bfd") != "wrapped"
    layer_types = set(map(str, keys.model.text_config.get("layer_types") or ()))
    if packs and keeps_samples_apart and layer_types - {"full_attention", "sliding_attention"}:
        flattens = True  # The kernels of linear attention take one row.
    if flattens or (packs and keeps_samples_apart):
        keys.set("packing", True, "packing", "padding_free")
    if flattens:
        keys.set("flatten", True, "padding_free")
    if keys.get("pad_to_multiple_of", read=word, default="auto") != "auto":
        keys.take("pad_multiple", "pad_to_multiple_of", read=whole)
    elif trl and not keys.is_null("pad_to_multiple_of") and keys.gpu.capability[0] in _CUDNN_ATTENTION:
        keys.set("pad_multiple", 128 if keys.reading.options["attn_impl"] == "sdpa" else None)


def _savers(keys: Keys, trl: bool) -> None:
    names = ("gradient_checkpointing", "activation_checkpointing")
    if any(keys.flag(name) for name in names):
        keys.set("grad_checkpoint", True, *names)
    else:
        keys.take("grad_checkpoint", *names, read=boolean, default=trl)
    keys.take("offload_activations", "activation_offloading", read=boolean)
    if keys.flag("use_liger_kernel", "use_liger") and common.liger_applies(keys, "use_liger_kernel", Liger.model_types):
        keys.set("liger_kernels", True, "use_liger_kernel")
        keys.set("loss", None if trl else "liger", "use_liger_kernel")  # TRL keeps its own chunked loss.


def _adapters(keys: Keys, trl: bool) -> None:
    rank = keys.get("lora_r", "lora_rank", read=whole)
    dropout = keys.get("lora_dropout", read=float, default=0.05 if trl else 0.0)
    saved = keys.get("lora_modules_to_save", "modules_to_save", read=comma_list)
    dora = keys.get("use_dora", read=boolean)
    has_modules = keys.find("lora_target_modules", "target_modules") is not None
    keys.find("lora_target_parameters")
    quant = _quantization(keys)
    if not keys.flag(*_ADAPTER_SWITCHES, default=not trl and rank is not None):
        keys.set("no_lora", True, *_ADAPTER_SWITCHES)
        if keys.source.syntax == "python":
            keys.reading.assumptions.append("All weights are trained. For LoRA, add the LoraConfig to the recipes.")
        if quant:
            warning = "The weights are quantized, but no adapter is switched on. They are counted unquantized."
            keys.doubt("load_in_4bit", reach.LESS_STATE, warning)
        return
    keys.set("lora_r", 16 if rank is None else rank, "lora_r", "lora_rank")
    keys.set("lora_dropout", dropout, "lora_dropout")
    common.lora_targets(keys, "lora_target_modules", "target_modules", default="minimal")
    common.lora_on_experts(keys, "lora_target_parameters", has_modules)
    keys.set("modules_to_save", saved, "lora_modules_to_save", "modules_to_save")
    keys.set("dora", dora, "use_dora")
    if quant:
        keys.set("quant", quant, "load_in_4bit", "load_in_8bit")
        keys.set("double_quant", quant != "int8" and keys.flag("use_bnb_nested_quant"), "use_bnb_nested_quant")
        keys.set("kbit_prep", "none" if trl else None)


def _quantization(keys: Keys) -> str | None:
    kind = keys.get("bnb_4bit_quant_type", read=word, default="nf4")
    four_bit, eight_bit = keys.flag("load_in_4bit"), keys.flag("load_in_8bit")
    keys.find("use_bnb_nested_quant")
    if four_bit:
        return str(kind)
    return "int8" if eight_bit else None


def edit(source: Source, changes: dict[str, Any]) -> edits.Edit:
    keys = _SWITCHES.edit(source, changes) | edits.parallel_edit(source, changes)
    if changes.get("loss") in ("liger", "standard") and source.tool is Tool.TRAINER:
        keys["use_liger_kernel"] = changes["loss"] == "liger"
    of_the_model = _MODEL_SWITCHES.edit(source, changes)
    if "no_lora" in changes:
        of_the_model[next((key for key in _ADAPTER_SWITCHES if key in source.values), "use_peft")] = not changes[
            "no_lora"
        ]
    if changes.get("precision") in common.LONG_DTYPES:
        key = next((key for key in _DTYPE_KEYS if key in source.values), "dtype")
        of_the_model[key] = common.LONG_DTYPES[changes["precision"]]
    if source.tool is Tool.TRAINER or source.syntax == "python":  # It has only the keys that it shows.
        of_the_model = {key: value for key, value in of_the_model.items() if key in source.values}
    return keys | of_the_model
