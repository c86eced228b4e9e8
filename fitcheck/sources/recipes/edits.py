"""A change of options, as lines for a tool's own recipe."""

from typing import Any

_TRAINER = {
    "batch_size": "per_device_train_batch_size: {}",
    "grad_accum": "gradient_accumulation_steps: {}",
    "precision=fp16": "fp16: true",
}
_HUGGING_FACE = _TRAINER | {
    "seq_len": "max_length: {}",
    "grad_checkpoint": "gradient_checkpointing: {}",
    "quant=nf4": "load_in_4bit: true",
    "double_quant": "use_bnb_nested_quant: {}",
    "loss=liger": "use_liger_kernel: true",
    "optimizer=adam8bit": "optim: adamw_bnb_8bit",
}
_LINES = {
    "Trainer": _HUGGING_FACE,
    "TRL": _HUGGING_FACE,
    "Axolotl": _TRAINER
    | {
        "batch_size": "micro_batch_size: {}",
        "seq_len": "sequence_len: {}",
        "grad_checkpoint": "gradient_checkpointing: {}",
        "quant=nf4": "adapter: qlora\nload_in_4bit: true",
        "double_quant": "",
        "kbit_prep": "",
        "loss=liger": "plugins: [axolotl.integrations.liger.LigerPlugin]\nliger_fused_linear_cross_entropy: true",
        "optimizer=adam8bit": "optimizer: adamw_bnb_8bit",
    },
    "LLaMA-Factory": _TRAINER
    | {
        "seq_len": "cutoff_len: {}",
        "grad_checkpoint=true": "disable_gradient_checkpointing: false",
        "grad_checkpoint=false": "disable_gradient_checkpointing: true",
        "quant=nf4": "quantization_bit: 4",
        "double_quant": "double_quantization: {}",
        "kbit_prep": "",
        "loss=liger": "enable_liger_kernel: true",
        "optimizer=adam8bit": "optim: adamw_bnb_8bit",
    },
    "torchtune": {
        "batch_size": "batch_size: {}",
        "seq_len": "tokenizer.max_seq_len: {}",
        "grad_checkpoint": "enable_activation_checkpointing: {}",
        "quant=nf4": "model.quantize_base: true",
        "double_quant": "",
        "kbit_prep": "",
    },
}


def lines_for(tool: str, changes: dict[str, Any]) -> list[str]:
    """A change that the tool has no key for becomes a comment."""
    known, lines = _LINES.get(tool), []
    for name, value in changes.items() if known else ():
        shown = str(value).lower()
        template = (known or {}).get(
            f"{name}={shown}", (known or {}).get(name, f"# {tool} has no key for {name}: {{}}")
        )
        if value is not None and name != "gpu":
            lines += template.format(shown).splitlines()
    return lines
