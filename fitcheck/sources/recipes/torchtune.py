"""torchtune's YAML."""

import os
import re
from pathlib import PurePosixPath

from fitcheck.sources.recipes import common
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, word
from fitcheck.spec.recipe import RecipeReading

_OPTIMIZERS = {
    "adamw": "adamw",
    "adam": "adamw",
    "pagedadamw": "paged-adamw",
    "pagedadamw8bit": "paged-adam8bit",
    "adamw8bit": "adam8bit",
    "sgd": "sgd",
}


def read(keys: Keys, half: str) -> RecipeReading:
    builder = keys.get("model._component_", read=word, default="").rpartition(".")[2]
    loss = keys.get("loss._component_", read=str, default="none").rpartition(".")[2]
    common.refuse_other_methods(
        keys, "the loss", loss, ("LinearCrossEntropyLoss", "CEWithChunkedOutputLoss", "CrossEntropyLoss", "DPOLoss")
    )
    keys.warn(
        "torchtune runs model code of its own; transformers' stands in for it, so activations will differ somewhat."
    )
    keys.reading.model = _model(keys)
    keys.set("loop", "dpo" if loss == "DPOLoss" else "plain", "loss._component_")
    keys.set("loss", "standard" if loss == "CrossEntropyLoss" else "chunked", "loss._component_")
    keys.take("batch_size", "batch_size", default=1)
    keys.take("grad_accum", "gradient_accumulation_steps", default=1)
    if keys.take("seq_len", "tokenizer.max_seq_len") is None:
        keys.warn("tokenizer.max_seq_len is not set, so the data decides the length; give --seq-len.")
    common.batch_shape(keys, keys.flag("dataset.packed"), "dataset.packed")
    keys.take("precision", "dtype", read=lambda value: common.DTYPES[word(value)], default="bf16")
    keys.take("grad_checkpoint", "enable_activation_checkpointing", read=boolean, default=False)
    keys.take("offload_activations", "enable_activation_offloading", read=boolean)
    name = keys.get("optimizer._component_", read=word, default="adamw").rpartition(".")[2]
    if name not in _OPTIMIZERS:
        keys.warn(f"The optimizer {name} is not modelled; adamw stands in for it.")
    fused = keys.flag("optimizer.fused") and name.startswith("adam") and "8bit" not in name
    keys.set("optimizer", "adamw-fused" if fused else _OPTIMIZERS.get(name, "adamw"), "optimizer._component_")
    _adapters(keys, builder)
    if cards := re.search(r"tune run\b.*--nproc_per_node[ =](\d+)", keys.document.text):
        keys.set("num_gpus", int(cards[1]))
        keys.set("parallel", "fsdp2")
        keys.set("offload", "all" if keys.flag("fsdp_cpu_offload") else None, "fsdp_cpu_offload")
    return keys.finish(r"device|batch_size_val|(checkpointer|tokenizer|dataset|profiler)(\..*)?")


def _model(keys: Keys) -> str | None:
    """The id in the `tune download` line that heads these files, else the checkpoint's folder or its name."""
    folder = keys.get("checkpointer.checkpoint_dir", read=str)
    if folder and os.path.isfile(f"{folder}/config.json"):  # noqa: PTH113 - never raises
        return str(folder)
    download = re.search(r"tune download\s+([\w.-]+/[\w.-]+)", keys.document.text)
    return download[1] if download else folder and PurePosixPath(folder).name.replace("_", ".")


def _adapters(keys: Keys, builder: str) -> None:
    if "lora" not in builder:
        keys.set("no_lora", True, "model._component_")
        keys.set("master_weights", False)
        return
    keys.take("lora_r", "model.lora_rank", default=8)
    keys.take("lora_dropout", "model.lora_dropout", read=float, default=0.0)
    targets = (
        keys.get("model.lora_attn_modules", read=comma_list, default="q,v").replace("output", "o").replace("_proj", "")
    )
    keys.set(
        "lora_targets", targets + ",gate,up,down" * keys.flag("model.apply_lora_to_mlp"), "model.lora_attn_modules"
    )
    keys.take("dora", "model.use_dora", read=boolean)
    if keys.flag("model.quantize_base") or builder.startswith("qlora"):
        for option, value in {"quant": "nf4", "double_quant": True, "kbit_prep": "none"}.items():
            keys.set(option, value, "model._component_")
