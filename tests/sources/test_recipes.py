import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recipe_files import FACTORY, TORCHTUNE, TRL, assert_has, read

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
ADAPTER = '{"peft_type": "LORA", "base_model_name_or_path": "Qwen/Qwen3-8B", "r": 12, "use_dora": true}'


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "tool", "expected"),
    [
        (
            "a.yml",
            AXOLOTL,
            "Axolotl",
            {"quant": "nf4", "double_quant": True, "lora_r": 32, "lora_targets": "linear-modules", "seq_len": 4096}
            | {"batch_size": 2, "packing": True, "loss": "cce", "optimizer": "paged-adamw", "autocast": "bf16"},
        ),
        ("a.yml", "base_model: Qwen/Qwen3-8B", "Axolotl", {"seq_len": 512, "no_lora": True, "grad_checkpoint": False}),
        (
            "a.yaml",
            FACTORY,
            "LLaMA-Factory",
            {"seq_len": 2048, "batch_size": 8, "lora_r": 8, "lora_targets": "linear-modules", "grad_checkpoint": True},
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
def test_each_tool_with_its_own_defaults(name, text, tool, expected, tmp_path):
    request = read({name: text})
    assert (request.model.id, request.recipes[0].tool) == ("Qwen/Qwen3-8B", tool)
    assert_has(request.job, **expected)
    assert not (tmp_path / "ran").exists()


def test_an_explicit_option_wins():
    assert_has(read({"a.yml": AXOLOTL}, no_lora=True, seq_len=64).job, quant="none", seq_len=64, batch_size=2)


def test_deepspeeds_auto_values_follow_the_model():
    zero = {"stage": 3, "reduce_bucket_size": "auto", "offload_optimizer": {"device": "cpu"}}
    files = {"a.yaml": FACTORY + "deepspeed: ds.json", "ds.json": json.dumps({"zero_optimization": zero})}
    assert_has(read(files, ["a.yaml"]).job, parallel="zero3", offload="optimizer", zero_reduce_bucket=4096**2)


def test_an_accelerate_config_beside_a_recipe():
    launcher = "distributed_type: FSDP\nnum_processes: 16\nnum_machines: 4\nfsdp_config: {fsdp_version: 2}"
    assert_has(read({"a.yaml": FACTORY, "b.yaml": launcher}).job, parallel="fsdp2", num_gpus=16, gpus_per_node=4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(encoding):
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
        ("base_model: Qwen/Qwen3-8B\nload_in_4bit: true", "has no adapter"),
    ],
    ids=range(8),
)
def test_refusals(text, cause):
    with pytest.raises(FitcheckError, match=cause):
        read({"a.yml": text})


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**6) | st.floats() | st.text("aé0 ,.*auto", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["stage", "_component_", "a"]), inner),
    max_leaves=3,
)
MORE_KEYS = "fsdp fsdp_config deepspeed batch_size lora_dropout dtype bf16 quantization_bit target_modules dataset"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([AXOLOTL, FACTORY, TORCHTUNE, ADAPTER, TRL]), st.data())
def test_any_value_is_read_or_refused(tmp_path_factory, text, data):
    values = yaml.safe_load(text)
    values |= data.draw(st.dictionaries(st.sampled_from([*values, *MORE_KEYS.split()]), JUNK, max_size=3))
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text(yaml.safe_dump(values))
    with suppress(FitcheckError):
        assert resolve("Qwen/Qwen3-8B", {}, [path]).job.batch_size >= 1


@pytest.mark.parametrize(
    ("name", "text", "saw"),
    [
        ("a.yaml", TRL + "teacher_model_name_or_path: Qwen/Qwen3-32B", "teacher_model_name_or_path asks for distill"),
        ("a.yaml", TRL + "num_generations: 8", "GRPO"),
        ("a.yaml", TRL + "desirable_weight: 1.5", "KTO"),
        ("a.yaml", TRL + "beta: 0.1", "nothing says which"),
        ("reward.yaml", TRL, "says reward"),
        ("a.yaml", "base_model: not/there\nrl: kto", "rl is kto.*-- axolotl train a.yaml"),
        ("a.yaml", FACTORY.replace("do_train", "do_predict"), "without training"),
        ("a.yaml", FACTORY.replace("do_train: true", "do_train: false"), "without training"),
        ("a.yaml", "model_name_or_path: a/b\ntemplate: qwen\nfinetuning_type: lora", "without training"),
        ("a.yaml", FACTORY + "use_unsloth: true", "Unsloth"),
        ("a.yaml", "model: a/b\npeft_config: {name: lora}\ncutoff_len: 512", "v1"),
        ("a.yaml", "model: a/b\ntuner_type: lora\nmax_length: 512", "ms-swift"),
        ("a.sh", "trl kto --model_name_or_path a/b", "trl kto.*-- bash a.sh"),
        ("a.sh", "NPROC_PER_NODE=2 swift sft --model a/b", "ms-swift"),
        ("a.sh", "python unsloth-cli.py --model_name a/b", "Unsloth"),
        ("a.sh", "tune run knowledge_distillation_single_device --config a.yaml", "knowledge_distillation"),
        ("a.py", "args = dict(per_device_train_batch_size=1)", "-- python a.py"),
        ("a.ipynb", "{}", "-- a.ipynb"),
    ],
    ids=range(18),
)
def test_another_method_or_tool_is_refused_with_the_way_to_an_answer(name, text, saw):
    with pytest.raises(FitcheckError, match=saw) as refusal:
        read({name: text})
    assert "fitcheck run -- " in str(refusal.value)


def test_a_server_is_sent_to_infer():
    with pytest.raises(FitcheckError, match="fitcheck infer a/b --runtime vllm"):
        read({"a.sh": "vllm serve a/b --max-model-len 4096"})


def test_null_and_false_are_values():
    with pytest.raises(FitcheckError, match="--seq-len"):
        read({"a.yaml": TRL + "max_length: null"})
    job = read({"a.yaml": TRL + "max_length: null\ngradient_checkpointing: false"}, seq_len=300).job
    assert_has(job, seq_len=300, grad_checkpoint=False)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"train_batch_size": 64, "gradient_accumulation_steps": 2}, {"batch_size": 8, "grad_accum": 2}),
        ({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2}, {"batch_size": 2, "grad_accum": 8}),
        ({"zero_optimization": {"stage": 2, "cpu_offload": True}}, {"offload": "optimizer"}),
    ],
)
def test_deepspeeds_own_spellings(config, expected):
    files = {"adapter_config.json": ADAPTER, "ds.json": json.dumps({"zero_optimization": {"stage": 2}} | config)}
    assert_has(read(files, num_gpus=4).job, **expected)


def test_a_tools_stock_deepspeed_file_is_known_by_name():
    job = read({"a.yml": AXOLOTL + "deepspeed: deepspeed_configs/zero3_bf16_cpuoffload_all.json"}).job
    assert_has(job, parallel="zero3", offload="all", zero_max_live=0)


def test_broken_json_is_reported_with_its_line():
    with pytest.raises(FitcheckError, match="line 2"):
        read({"ds.json": '{\n// stage 3\n"zero_optimization": {"stage": 3}}'})


def test_like_is_a_recipe_that_names_only_the_model():
    like = resolve("Qwen/Qwen3-8B", {"like": "TRL", "qlora": True}).job
    assert like == read({"a.yaml": "model_name_or_path: Qwen/Qwen3-8B\nuse_peft: true"}, qlora=True).job
    with pytest.raises(FitcheckError, match="Did you mean axolotl"):
        resolve("Qwen/Qwen3-8B", {"like": "axolot"})


def test_the_default_length_is_at_most_the_models(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "max_position_embeddings": 512}')
    assert resolve(tmp_path, {}).job.seq_len == 512
    assert resolve(tmp_path, {"like": "trainer"}).job.seq_len == 512
    assert resolve(tmp_path, {"seq_len": 600}).job.seq_len == 600
