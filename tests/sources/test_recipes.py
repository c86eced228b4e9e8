import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recipe_files import FACTORY, TORCHTUNE, TRL, assert_has, read

from fitcheck.analysis.request import resolve
from fitcheck.sources.recipes.recipe import Recipe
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


@pytest.mark.parametrize(
    ("launch", "saw"),
    [
        ("python train.py --config grpo_x.yaml", "the name grpo_x.yaml says grpo"),
        ("python train.py --config ppo/a.yaml", "the folder ppo says ppo"),
        ("python examples/grpo/main.py --config a.yaml", "the folder grpo says grpo"),
        ("python trainGRPO.py --config a.yaml", "says grpo"),
        ("python train_rl.py --config a.yaml", "says rl"),
        ("python train_rlhf.py --config a.yaml", "says rlhf"),
        ("python sft_then_grpo.py --config a.yaml", "says grpo"),
        ("python dpo_online.py --config a.yaml", "says online DPO"),
        ("python train.py --config a.yaml --method grpo", "method says grpo"),
        ("python train.py --config a.yaml --use_ppo", "use_ppo says ppo"),
    ],
)
def test_a_launch_that_names_another_method_is_refused(launch, saw, tmp_path):
    (tmp_path / "ppo").mkdir()
    with pytest.raises(FitcheckError, match=saw):
        read({"a.yaml": TRL, "ppo/a.yaml": TRL, "grpo_x.yaml": TRL, "a.sh": launch}, ["a.sh"])


@pytest.mark.parametrize(
    ("program", "config", "loop"),
    [
        ("python train.py", "dpo_x.yaml", "dpo"),
        ("python train.py --method dpo", "a.yaml", "dpo"),
        ("python train.py", "online_shop.yaml", "sft"),
        ("python grpo/sft.py", "distill.yaml", "sft"),
        ("trl sft", "before_grpo.yaml", "sft"),
    ],
)
def test_the_program_and_its_config_both_name_the_method(program, config, loop):
    assert read({config: TRL, "a.sh": f"{program} --config {config}"}, ["a.sh"]).job.loop == loop


def test_a_variable_that_changes_llama_factorys_trainer_is_refused(monkeypatch):
    monkeypatch.setenv("USE_V1", "1")
    with pytest.raises(FitcheckError, match="USE_V1=1"):
        read({"a.yaml": FACTORY})
    assert read({"a.yaml": TRL}).job.loop == "sft"


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (FACTORY, "stage: dpo"),
        (AXOLOTL, "rl: dpo"),
        (TRL + "padding_free: true\n", "loss_type: sigmoid"),
        (TORCHTUNE, "loss: {_component_: torchtune.rlhf.loss.DPOLoss}"),
    ],
    ids=range(4),
)
def test_the_loop_option_gives_the_same_job_as_the_tools_key(text, keys):
    supervised, dpo = read({"a.yaml": text}).job, read({"b.yaml": text + keys}).job
    assert dpo.loop == "dpo"
    assert read({"a.yaml": text}, loop="dpo").job.model_dump() == dpo.model_dump()
    assert read({"b.yaml": text + keys}, loop=supervised.loop).job.model_dump() == supervised.model_dump()


def test_like_has_its_tools_dpo():
    assert resolve("Qwen/Qwen3-8B", {"like": "llama-factory", "loop": "dpo"}).job.dpo_logits == "log-softmax"


@pytest.mark.parametrize(
    ("key", "option"),
    [("batch_size", "batch_size"), ("bs", "batch_size"), ("max_source_length", "seq_len"), ("seqlen", "seq_len")],
)
def test_a_scripts_own_size_needs_the_option(key, option):
    files = {"a.yaml": f"{TRL}{key}: 64"}
    with pytest.raises(FitcheckError, match=f"{key} seems to set.*--{option.replace('_', '-')}"):
        read(files)
    request = read(files, **{option: 64})
    assert (getattr(request.job, option), request.warnings) == (64, [])


@pytest.mark.parametrize(
    ("pattern", "targets", "lower", "higher"),
    [
        (".*(q_proj|mlp.*proj)", "q,gate,up,down", False, False),
        (r".*self_attn\.[qk]_proj", "q,k", False, False),
        (r".*layers\.[0-3]\..*v_proj", "v", True, False),
        (".*(q_proj|lm_head)", "q", False, True),
        (".*_proj", "all-linear", False, False),
        (".*(self_attn|mlp).*", "q,k,v,o,gate,up,down", False, False),
        (".*(q_proj|fc1)", "all-linear", True, False),
        ("(.*)*(.*)*q", "all-linear", True, False),
    ],
)
def test_a_lora_pattern_is_matched_or_read_as_more(pattern, targets, lower, higher):
    request = read({"a.yaml": f"{TRL}lora_target_modules: '{pattern}'"})
    reaches = request.recipes[0].unmodelled.values()
    assert request.job.lora_targets == targets
    assert (any(reach.less for reach in reaches), any(reach.more for reach in reaches)) == (lower, higher)


def test_axolotl_adds_listed_modules_to_the_linear_layers():
    request = read({"a.yaml": AXOLOTL + "lora_target_modules: [lm_head, embed_tokens]"})
    assert request.job.lora_targets == "linear-modules"
    assert any("embeddings or the head" in line for line in request.warnings)
    assert any(reach.more for reach in request.recipes[0].unmodelled.values())


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"a.yaml": "base_model: Qwen/Qwen3-8B\nfsdp_version: 2\nfsdp_config: {offload_params: false}\n"}, "optimizer"),
        (
            {"a.yaml": TRL, "b.yaml": "distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {fsdp_version: 2}"},
            "optim",
        ),
    ],
    ids=["Axolotl", "TRL"],
)
def test_fsdp2_takes_torchaos_8_bit_optimizer(files, key):
    def with_line(line):
        return read(files | {"a.yaml": files["a.yaml"] + line}, num_gpus=2)

    (line,) = with_line("").recipe_lines({"optimizer": "adam8bit"})
    assert line == f"{key}: adamw_torch_8bit"
    assert (with_line(line).job.optimizer, with_line(line).warnings) == ("adam8bit", [])
    assert read(files, num_gpus=2, optimizer="adam8bit").job.optimizer == "adam8bit"
    with pytest.raises(FitcheckError, match=f"Set {key} to adamw_torch_8bit"):
        with_line(f"{key}: adamw_bnb_8bit")


def test_a_named_fsdp_config_is_read_without_a_warning():
    files = {"a.yaml": TRL + "fsdp: full_shard\nfsdp_config: fs.json", "fs.json": '{"fsdp_offload_params": true}'}
    request = read(files, ["a.yaml"], num_gpus=2)
    assert (request.job.offload, request.warnings) == ("all", [])


def test_llama_factory_is_known_by_its_data_keys():
    text = "model_name_or_path: Qwen/Qwen3-8B\ndo_train: true\ntemplate: qwen3\ndataset: alpaca\n"
    assert read({"a.yaml": text}).recipes[0].tool == "LLaMA-Factory"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TRL + "model_revision: v2", "Qwen/Qwen3-8B@v2"),
        (AXOLOTL + "revision_of_model: v2", "Qwen/Qwen3-8B@v2"),
        (TRL + "model_revision: main", "Qwen/Qwen3-8B"),
        (TRL.replace("Qwen/Qwen3-8B", ".") + "model_revision: v2", "."),
    ],
    ids=range(4),
)
def test_a_hub_models_revision_is_kept(text, name, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    assert Recipe(["a.yaml"]).model_name() == name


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
