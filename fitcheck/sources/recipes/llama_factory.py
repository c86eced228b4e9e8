"""LLaMA-Factory's YAML."""

from typing import Any

from fitcheck.sources.recipes import common, edits, reach, vocabulary
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, whole, word
from fitcheck.sources.recipes.source import Source

MODEL_KEYS = ("model_name_or_path",)
_LIGER_TYPES = (
    *("gemma", "gemma2", "gemma3", "gemma3_text", "glm", "glm4", "glm4v", "granite", "llama", "llava", "mistral"),
    *("mixtral", "mllama", "olmo2", "paligemma", "phi3", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe"),
    *("qwen3_next", "qwen3_5", "gpt_oss"),
)
"""The model types in LLaMA-Factory 0.9.5's liger_kernel.py. It skips Liger for all others."""

_SWITCHES = edits.Switches(
    {
        "batch_size": "per_device_train_batch_size",
        "grad_accum": "gradient_accumulation_steps",
        "eval_batch_size": "per_device_eval_batch_size",
        "seq_len": "cutoff_len",
        "double_quant": "double_quantization",
        "liger_kernels": "enable_liger_kernel",
        "lora_r": "lora_rank",
    },
    {
        ("no_lora", True): {"finetuning_type": "full", "quantization_bit": None},
        ("no_lora", False): {"finetuning_type": "lora"},
        ("grad_checkpoint", True): {"disable_gradient_checkpointing": None},
        ("grad_checkpoint", False): {"disable_gradient_checkpointing": True, "gradient_checkpointing": None},
        ("quant", "nf4"): {"quantization_bit": 4, "quantization_type": None, "quantization_method": None},
        ("quant", "fp4"): {"quantization_bit": 4, "quantization_type": "fp4", "quantization_method": None},
        ("quant", "int8"): {"quantization_bit": 8, "quantization_method": None},
        ("quant", "none"): {"quantization_bit": None},
        ("loss", "liger"): {"enable_liger_kernel": True},
        ("loss", "standard"): {"enable_liger_kernel": None},
        ("attn_impl", "sdpa"): {"flash_attn": "sdpa"},
        ("attn_impl", "eager"): {"flash_attn": "disabled"},
        ("attn_impl", "flash_attention_2"): {"flash_attn": "fa2"},
        **edits.AUTOCAST,
        **edits.optimizer_switches("optim"),
    },
)


def read(keys: Keys) -> None:
    keys.find(*MODEL_KEYS)
    stage, method = keys.get("stage", read=word, default="sft"), keys.get("finetuning_type", read=word, default="lora")
    keys.set("loop", "dpo" if stage == "dpo" else "trainer", "stage")
    keys.set("dpo_logits", "log-softmax" if stage == "dpo" else None)
    _batches(keys, stage)
    common.optimizer(keys, "optim")
    if keys.flag("use_muon"):
        keys.set("optimizer", "muon", "use_muon")
    _savers(keys, stage)
    _weights(keys, method)
    common.fsdp(keys, default_version=1)
    keys.finish(vocabulary.LLAMA_FACTORY)


def derive(keys: Keys, options: dict[str, Any]) -> None:
    if options.get("num_gpus", 1) > 1 and not keys.source.program.endswith(".py"):
        keys.set("alloc_conf", "expandable_segments:True")  # Its launcher sets that for torchrun.
    if options.get("parallel") == "zero3" and options.get("no_lora"):
        keys.set("precision", common.stored_dtype(keys.model))  # Nothing is upcast under ZeRO-3.


def _batches(keys: Keys, stage: str) -> None:
    keys.take("batch_size", "per_device_train_batch_size", default=8)
    keys.take("seq_len", "cutoff_len", default=2048)
    keys.take("grad_accum", "gradient_accumulation_steps", default=1)
    keys.set("pad_multiple", None if stage == "pt" else 8)
    keys.find("packing")  # Its rows are padded like any others. Only neat_packing keeps the samples apart.
    if keys.flag("neat_packing"):
        keys.set("packing", True, "neat_packing")
    common.evaluation(keys)


def _savers(keys: Keys, stage: str) -> None:
    common.attention(keys, keys.get("flash_attn", read=word), "flash_attn")
    checkpoints = not keys.flag("disable_gradient_checkpointing") or keys.flag("gradient_checkpointing")
    keys.set("grad_checkpoint", checkpoints, "disable_gradient_checkpointing")
    if keys.flag("enable_liger_kernel") and common.liger_applies(keys, "enable_liger_kernel", _LIGER_TYPES):
        keys.set("liger_kernels", True, "enable_liger_kernel")
        keys.set("loss", None if stage == "dpo" else "liger", "enable_liger_kernel")


def _weights(keys: Keys, method: str) -> None:
    """The checkpoint is loaded in its own dtype. What is trained is upcast to fp32, unless pure_bf16 is set."""
    common.mixed_precision(keys)
    common.unpack_checkpoint(keys)
    if keys.model.quantization.get("quant_method") == "fp8":
        keys.set("upcast", "layers")
        warning = "LLaMA-Factory unpacks FP8 weights to the dtype of their scales. That is taken to be fp32."
        keys.doubt("weight_scale_inv", reach.HALF_THE_WEIGHTS, warning)
    upcasts = not keys.flag("pure_bf16") and method == "full"
    keys.set("precision", "fp32" if upcasts else common.stored_dtype(keys.model))
    if not keys.flag("freeze_vision_tower", default=True):
        keys.set("train_vision", True, "freeze_vision_tower")
    if method == "full":
        keys.set("no_lora", True, "finetuning_type")
        return
    keys.take("lora_r", "lora_rank", default=8)
    keys.take("lora_dropout", "lora_dropout", read=float, default=0.0)
    common.lora_targets(keys, "lora_target", default="all")
    keys.take("dora", "use_dora", read=boolean)
    keys.take("modules_to_save", "additional_target", read=comma_list)
    bits = keys.get("quantization_bit", read=whole)
    if not bits or keys.model.quantization:  # It leaves a quantized checkpoint as it is.
        return
    if (how := keys.get("quantization_method", read=word, default="bnb")) not in ("bnb", "bitsandbytes"):
        warning = f"Quantizing with {how} is not modelled; bitsandbytes stands in for it."
        keys.doubt("quantization_method", reach.OTHER_WEIGHT, warning)
    kind = keys.get("quantization_type", read=word, default="nf4")
    keys.set("quant", "int8" if bits == 8 else kind, "quantization_bit")
    keys.set("double_quant", keys.flag("double_quantization", default=True) and bits != 8, "double_quantization")
    keys.set("kbit_prep", "none")


def edit(source: Source, changes: dict[str, Any]) -> edits.Edit:
    keys = _SWITCHES.edit(source, changes) | edits.parallel_edit(source, changes)
    if "loop" in changes and (changes["loop"] == "dpo") != (word(source.values.get("stage")) == "dpo"):
        keys["stage"] = "dpo" if changes["loop"] == "dpo" else "sft"
    is_full = keys.get("finetuning_type", source.values.get("finetuning_type")) == "full"
    if changes.get("precision") == "bf16" and is_full:
        keys["pure_bf16"] = True
    return keys
