import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fitcheck.analysis.request import resolve
from fitcheck.spec.errors import FitcheckError

AXOLOTL = """\
base_model: Qwen/Qwen3-8B
load_in_4bit: true
adapter: qlora
lora_r: 32
lora_target_linear: true
sequence_len: 4096
sample_packing: true
micro_batch_size: 2
optimizer: paged_adamw_32bit
gradient_checkpointing: true
flash_attention: true
plugins: [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]
learning_rate: 0.0002
"""
SCRIPT = """\
#!/bin/bash
LENGTH=512
touch ran
torchrun --nproc_per_node 4 sft.py \\
  --model_name_or_path Qwen/Qwen3-8B --max_length $LENGTH \\
  --use_peft --lora_r=64 --lora_target_modules q_proj k_proj | tee log
"""
TORCHTUNE = """\
# tune download Qwen/Qwen3-8B --output-dir /tmp/qwen
model: {_component_: torchtune.models.qwen3.lora_qwen3_8b, lora_attn_modules: [q_proj, output_proj], lora_rank: 4}
checkpointer: {checkpoint_dir: /tmp/qwen}
tokenizer: {max_seq_len: 768}
loss: {_component_: torchtune.modules.loss.LinearCrossEntropyLoss}
"""
FACTORY = "model_name_or_path: Qwen/Qwen3-8B\nstage: sft\nfinetuning_type: lora\nbf16: true\n"
ADAPTER = '{"peft_type": "LORA", "base_model_name_or_path": "Qwen/Qwen3-8B", "r": 12, "use_dora": true}'


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read_files(files, recipes=None, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return resolve(None, options, [tmp_path / name for name in recipes or files])

    return read_files


def assert_has(job, **expected):
    assert job.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("name", "text", "tool", "expected"),
    [
        (
            "a.yml",
            AXOLOTL,
            "Axolotl",
            {"quant": "nf4", "double_quant": True, "lora_r": 32, "lora_targets": "all-linear", "seq_len": 4096}
            | {"batch_size": 2, "packing": True, "loss": "cce", "optimizer": "paged-adamw", "autocast": "bf16"},
        ),
        ("a.yml", "base_model: Qwen/Qwen3-8B", "Axolotl", {"seq_len": 512, "no_lora": True, "grad_checkpoint": False}),
        (
            "a.yaml",
            FACTORY,
            "LLaMA-Factory",
            {"seq_len": 2048, "batch_size": 8, "lora_r": 8, "lora_targets": "all-linear", "grad_checkpoint": True},
        ),
        (
            "run.sh",
            SCRIPT,
            "TRL",
            {"loop": "sft", "seq_len": 512, "num_gpus": 4, "lora_r": 64, "lora_targets": "q_proj,k_proj"}
            | {"precision": "fp32", "autocast": "bf16", "grad_checkpoint": True},
        ),
        (
            "args.json",
            '{"model_name_or_path": "Qwen/Qwen3-8B", "eval_strategy": "steps", "optim": "adafactor"}',
            "Trainer",
            {"loop": "trainer", "eval_batch_size": 8, "optimizer": "adafactor", "autocast": "off"},
        ),
        ("a.yaml", TORCHTUNE, "torchtune", {"lora_r": 4, "lora_targets": "q,o", "seq_len": 768, "loss": "chunked"}),
        ("adapter_config.json", ADAPTER, "peft", {"lora_r": 12, "dora": True, "lora_targets": "minimal"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_each_tool_with_its_own_defaults(name, text, tool, expected, read, tmp_path):
    request = read({name: text})
    assert (request.model.id, request.recipes[0].tool) == ("Qwen/Qwen3-8B", tool)
    assert_has(request.job, **expected)
    assert not (tmp_path / "ran").exists()


def test_an_explicit_option_wins(read):
    assert_has(read({"a.yml": AXOLOTL}, no_lora=True, seq_len=64).job, quant="none", seq_len=64, batch_size=2)


def test_a_key_that_is_not_modelled_is_named(read):
    (warning,) = read({"a.yml": AXOLOTL + "torch_compile: true\nunsloth_lora_mlp: true\n"}).recipes[0].warnings
    assert "torch_compile, unsloth_lora_mlp." in warning


def test_deepspeeds_auto_values_follow_the_model(read):
    zero = {"stage": 3, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "cpu"}}
    files = {"a.yaml": FACTORY + "deepspeed: ds.json", "ds.json": json.dumps({"zero_optimization": zero})}
    assert_has(read(files, ["a.yaml"]).job, parallel="zero3", offload="optimizer", zero_reduce_bucket=4096**2)


def test_an_accelerate_config_beside_a_recipe(read):
    launcher = "distributed_type: FSDP\nnum_processes: 16\nnum_machines: 4\nfsdp_config: {fsdp_version: 2}"
    assert_has(read({"a.yaml": FACTORY, "b.yaml": launcher}).job, parallel="fsdp2", num_gpus=16, gpus_per_node=4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(encoding, read):
    saved = AXOLOTL.replace("\n", "\r\n").replace("true", "True").replace("lora_r", "LORA_R").encode(encoding)
    assert read({"b.YML": saved}).job == read({"a.yml": AXOLOTL}).job


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("base_model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (
            "a: &a [x, x]\n"
            + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "limit",
        ),
        ("#" * (1 << 20) + "\nbase_model: x", "larger than 1 MiB"),
        (AXOLOTL + "rl: grpo", "grpo, which is not modelled"),
        (AXOLOTL + "deepspeed: a.yml", "perhaps to itself"),
        (AXOLOTL.replace("4096", "4.096"), "sequence_len is '4.096'"),
        ("name: a workflow", "none of the keys"),
        ("base_model: x\nload_in_4bit: true", "has no adapter"),
    ],
    ids=range(8),
)
def test_refusals(text, cause, read):
    with pytest.raises(FitcheckError, match=cause):
        read({"a.yml": text})


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**6) | st.floats() | st.text("aé0 ,.*auto", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["stage", "_component_", "a"]), inner),
    max_leaves=3,
)
MORE_KEYS = "fsdp fsdp_config deepspeed batch_size lora_dropout dtype bf16 quantization_bit target_modules dataset"


@given(st.sampled_from([AXOLOTL, FACTORY, TORCHTUNE, ADAPTER]), st.data())
def test_any_value_is_read_or_refused(tmp_path_factory, text, data):
    values = yaml.safe_load(text)
    values |= data.draw(st.dictionaries(st.sampled_from([*values, *MORE_KEYS.split()]), JUNK, max_size=3))
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text(yaml.safe_dump(values))
    with suppress(FitcheckError):
        assert resolve("Qwen/Qwen3-8B", {}, [path]).job.batch_size >= 1
