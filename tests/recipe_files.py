"""Recipes for each tool, and the means to read them."""

from pathlib import Path

from fitcheck.analysis.request import resolve

MODEL = "Qwen/Qwen3-8B"
TRL = f"model_name_or_path: {MODEL}\nuse_peft: true\ndtype: bfloat16\nper_device_train_batch_size: 1\n"
TRAINER = f"model_name_or_path: {MODEL}\nper_device_train_batch_size: 1\nmax_seq_length: 512\nlora_r: 8\n"
AXOLOTL = f"base_model: {MODEL}\nadapter: lora\nlora_r: 8\nlora_target_linear: true\n"
FACTORY = f"model_name_or_path: {MODEL}\nstage: sft\ndo_train: true\nfinetuning_type: lora\nbf16: true\n"
TORCHTUNE = f"""\
# tune download {MODEL} --output-dir /tmp/qwen
model: {{_component_: torchtune.models.qwen3.lora_qwen3_8b, lora_attn_modules: [q_proj, output_proj], lora_rank: 4}}
checkpointer: {{checkpoint_dir: /tmp/qwen}}
tokenizer: {{max_seq_len: 768}}
loss: {{_component_: torchtune.modules.loss.LinearCrossEntropyLoss}}
"""


def read(files, recipes=None, **options):
    """Writes the files into the working folder. The recipes are all of them, unless they are named."""
    for name, content in files.items():
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(None, options, list(recipes or files))


def assert_has(job, **expected):
    assert job.model_dump(include=set(expected)) == expected
