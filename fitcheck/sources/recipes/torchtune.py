"""torchtune's YAML."""

import os
import re
from pathlib import PurePosixPath
from typing import Any

from fitcheck.sources.recipes import common, edits, reach, vocabulary
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, word
from fitcheck.sources.recipes.source import Source

_OPTIMIZERS = {
    "adamw": "adamw",
    "adam": "adamw",
    "pagedadamw": "paged-adamw",
    "pagedadamw8bit": "paged-adam8bit",
    "adamw8bit": "adam8bit",
    "sgd": "sgd",
}
_CHUNKED_LOSS = "torchtune.modules.loss.LinearCrossEntropyLoss"
_SWITCHES = edits.Switches(
    {
        "batch_size": "batch_size",
        "grad_accum": "gradient_accumulation_steps",
        "seq_len": "tokenizer.max_seq_len",
        "grad_checkpoint": "enable_activation_checkpointing",
        "offload_activations": "enable_activation_offloading",
        "packing": "dataset.packed",
        "precision": "dtype",
        "lora_r": "model.lora_rank",
    },
    {
        ("quant", "nf4"): {"model.quantize_base": True},
        ("loss", "chunked"): {"loss._component_": _CHUNKED_LOSS},
        ("optimizer", "adamw-fused"): {"optimizer._component_": "torch.optim.AdamW", "optimizer.fused": True},
        ("optimizer", "adam8bit"): {"optimizer._component_": "bitsandbytes.optim.AdamW8bit", "optimizer.fused": None},
        ("optimizer", edits.TORCHAO_8BIT): {
            "optimizer._component_": "torchao.optim.AdamW8bit",
            "optimizer.fused": None,
        },
    },
)


def model_name(source: Source) -> str | None:
    """The checkpoint's folder, else the id in the file's `tune download` comment, else the folder's name."""
    folder = source.values.get("checkpointer.checkpoint_dir")
    if folder and os.path.isfile(f"{folder}/config.json"):  # noqa: PTH113 - never raises
        return str(folder)
    if download := re.search(r"tune download\s+([\w.-]+/[\w.-]+)", source.text):
        return download[1]
    return PurePosixPath(str(folder)).name.replace("_", ".") if folder else None


def read(keys: Keys) -> None:
    loss = keys.get("loss._component_", default="none").rpartition(".")[2]
    keys.doubt(
        "torchtune's model code",
        reach.OTHER_MODEL_CODE,
        "torchtune runs model code of its own; transformers' stands in for it, so activations will differ somewhat.",
    )
    keys.set("loop", "dpo" if loss == "DPOLoss" else "plain", "loss._component_")
    if loss == "DPOLoss":
        keys.set("dpo_logits", "log-softmax")  # Both take log_softmax of all logits.
    else:
        keys.set("loss", "standard" if loss == "CrossEntropyLoss" else "chunked", "loss._component_")
    if loss == "CEWithChunkedOutputLoss":
        keys.doubt(loss, reach.MORE_ACTIVATION, f"{loss} keeps all logits in 16 bits, which is not modelled.")
    keys.take("batch_size", "batch_size", default=1)
    keys.take("grad_accum", "gradient_accumulation_steps", default=1)
    common.length(keys, "tokenizer.max_seq_len", default=None)
    keys.take("packing", "dataset.packed", read=boolean)
    keys.take("precision", "dtype", read=lambda value: common.DTYPES[word(value)], default="bf16")
    keys.take("grad_checkpoint", "enable_activation_checkpointing", read=boolean, default=False)
    keys.take("offload_activations", "enable_activation_offloading", read=boolean)
    _optimizer(keys)
    _adapters(keys)
    _sharding(keys)
    keys.finish(vocabulary.TORCHTUNE)


def _optimizer(keys: Keys) -> None:
    name = keys.get("optimizer._component_", read=word, default="adamw").rpartition(".")[2]
    if name not in _OPTIMIZERS:
        keys.doubt("optimizer", reach.OTHER_OPTIMIZER, f"The optimizer {name} is not modelled; adamw stands in for it.")
    fused = keys.flag("optimizer.fused") and name in ("adam", "adamw")
    keys.set("optimizer", "adamw-fused" if fused else _OPTIMIZERS.get(name, "adamw"), "optimizer._component_")


def _adapters(keys: Keys) -> None:
    builder = keys.get("model._component_", read=word, default="").rpartition(".")[2]
    if "lora" not in builder:
        keys.set("no_lora", True, "model._component_")
        keys.set("master_weights", False)
        return
    keys.take("lora_r", "model.lora_rank", default=8)
    keys.take("lora_dropout", "model.lora_dropout", read=float, default=0.0)
    targets = keys.get("model.lora_attn_modules", read=comma_list, default="q,v")
    targets = targets.replace("output", "o").replace("_proj", "")
    if keys.flag("model.apply_lora_to_mlp"):
        targets += ",gate,up,down"
    keys.set("lora_targets", targets, "model.lora_attn_modules")
    keys.take("dora", "model.use_dora", read=boolean)
    if keys.flag("model.quantize_base") or builder.startswith("qlora"):
        for option, value in {"quant": "nf4", "double_quant": True, "kbit_prep": "none"}.items():
            keys.set(option, value, "model._component_")


def _sharding(keys: Keys) -> None:
    """Without a launch line, the one in the comment that heads these files is taken."""
    offloads = keys.flag("fsdp_cpu_offload")
    reshards = keys.flag("fsdp_reshard_after_forward", default=True)
    if keys.source.program:
        distributed = "distributed" in keys.source.program
    else:
        cards = re.search(r"tune run\b.*--nproc[_-]per[_-]node[ =](\d{1,5})", keys.source.text)
        keys.set("num_gpus", int(cards[1]) if cards else None)
        distributed = cards is not None
    if distributed:
        keys.set("parallel", "fsdp2")
        keys.set("offload", "all" if offloads else None, "fsdp_cpu_offload")
        keys.set("sharding", None if reshards else "grad-op", "fsdp_reshard_after_forward")


def edit(source: Source, changes: dict[str, Any]) -> edits.Edit:
    keys = _SWITCHES.edit(source, changes)
    if changes.get("loop") == "dpo":
        keys["loss._component_"] = "torchtune.rlhf.loss.DPOLoss"
    elif "loop" in changes and str(source.values.get("loss._component_")).endswith("DPOLoss"):
        keys["loss._component_"] = _CHUNKED_LOSS
    if "lora" not in str(source.values.get("model._component_")):  # LoRA needs another builder and another recipe.
        return {key: value for key, value in keys.items() if not key.startswith("model.")}
    return keys
