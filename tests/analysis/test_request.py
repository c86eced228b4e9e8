import shlex
from pathlib import Path

import pytest
import tiny
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recipe_files import AXOLOTL, FACTORY, MODEL, TORCHTUNE, TRAINER, TRL, read

import fitcheck
from fitcheck.spec.errors import FitcheckError

RECIPES = {
    "TRL": TRL,
    "TRL, all weights": TRL.replace("use_peft: true", "packing: false"),
    "Trainer": TRAINER,
    "Axolotl": AXOLOTL + "eager_attention: true\nval_set_size: 0.1\n",
    "Axolotl, all weights": f"base_model: {MODEL}\n",
    "LLaMA-Factory": FACTORY + "disable_gradient_checkpointing: true\n",
    "LLaMA-Factory, all weights": FACTORY.replace("lora", "full"),
    "torchtune": TORCHTUNE,
}
EVERY_TOOL_HAS = [
    {"batch_size": 4, "grad_accum": 2},
    {"seq_len": 320},
    {"grad_checkpoint": True},
    {"optimizer": "adam8bit"},
]
SOME_HAVE = [
    {"quant": "nf4", "double_quant": True, "kbit_prep": "none"},
    {"loss": "liger"},
    {"attn_impl": "sdpa"},
    {"precision": "bf16"},
    {"no_lora": None},
    {"eval_batch_size": 2},
    {"offload_activations": True},
    {"parallel": "zero3", "offload": "optimizer"},
    {"parallel": "fsdp2"},
]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_lines(text, lines):
    """The file as a user would edit it."""
    values = yaml.safe_load(text)
    for line in lines:
        if line.startswith("# remove "):
            del values[line.removeprefix("# remove ")]
        else:
            section = line.partition("# under ")[2]
            (values.setdefault(section, {}) if section else values).update(yaml.safe_load(line))
    return text.partition("\n")[0] * text.startswith("#") + "\n" + yaml.safe_dump(values)


@pytest.mark.parametrize("name", RECIPES)
def test_the_lines_give_the_job_that_was_traced(name):
    request = read({"a.yaml": RECIPES[name]})
    assert all(map(request.can_change, EVERY_TOOL_HAS))
    for changes in filter(request.can_change, EVERY_TOOL_HAS + SOME_HAVE):
        edited = read({"b.yaml": with_lines(RECIPES[name], request.recipe_lines(changes))})
        assert edited.job.model_dump() == request.job_with(changes).model_dump(), changes


@pytest.mark.parametrize(
    "launch",
    [
        f"trl sft --model_name_or_path {MODEL} --use_peft --per_device_train_batch_size 1",
        "llamafactory-cli train lf.yaml cutoff_len=64 per_device_train_batch_size=1 gradient_accumulation_steps=1",
        "axolotl train ax.yaml --sequence-len 64 --micro-batch-size 1 --gradient-accumulation-steps 1",
    ],
    ids=lambda launch: launch.split()[0],
)
def test_a_key_of_the_command_line_is_changed_there(launch):
    request = read({"lf.yaml": FACTORY, "ax.yaml": AXOLOTL, "a.sh": launch}, ["a.sh"])
    changes = {"batch_size": 2, "grad_accum": 3, "seq_len": 128}
    words = [word for line in request.recipe_lines(changes) for word in shlex.split(line)]
    edited = read({"b.sh": f"{launch} {shlex.join(words)}"}).job
    assert (edited.batch_size, edited.grad_accum, edited.seq_len) == (2, 3, 128)
    assert edited.model_dump() == request.job_with(changes).model_dump()


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        (TRL, {"sdpa_backend": "efficient"}),
        (TRL, {"loss": "liger"}),
        (TRAINER, {"quant": "nf4"}),
        (FACTORY.replace(MODEL, "LiquidAI/LFM2.5-1.2B-Thinking"), {"loss": "liger"}),
    ],
    ids=range(4),
)
def test_a_change_that_the_tool_cannot_make(text, changes):
    assert not read({"a.yaml": text}).can_change(changes)


@pytest.mark.parametrize(
    ("text", "options", "lines"),
    [
        (TRL, {"batch_size": 4}, "per_device_train_batch_size: 4"),
        (TRL, {"qlora": True}, "load_in_4bit: true"),
        (AXOLOTL, {"qlora": True}, "adapter: qlora\nload_in_4bit: true\ngradient_checkpointing: true"),
        (FACTORY, {"qlora": True}, "quantization_bit: 4"),
        (FACTORY, {"no_lora": True}, "finetuning_type: full"),
    ],
    ids=range(5),
)
def test_an_option_beside_a_recipe_is_the_same_change_in_the_file(text, options, lines):
    beside, within = read({"a.yaml": text}, **options).job, read({"b.yaml": text + lines}).job
    assert beside.model_dump(exclude={"qlora"}) == within.model_dump(exclude={"qlora"})


def estimate(keys="", **options):
    """A tiny model, whose memory is nearly all activations."""
    tiny.saved(Path())
    Path("a.yaml").write_text(FACTORY + f"disable_gradient_checkpointing: true\n{keys}")
    return fitcheck.estimate("config.json", recipe="a.yaml", gpu="h100", batch_size=32, padded=False, **options)


def qualified(key, vram_mib):
    """As a search sees the job, which always gets a verdict."""
    return read({"b.yaml": FACTORY + key}).qualify(estimate(vram_mib=vram_mib))


@pytest.mark.parametrize(
    ("key", "too_small", "just_enough"),
    [("use_unsloth_gc: true", "tight", "fits"), ("upcast_lmhead_output: true", "oom", "tight")],
)
def test_a_key_that_is_not_modelled_takes_away_only_the_verdict_that_it_could_change(key, too_small, just_enough):
    plain = estimate().predicted
    short_mib = int(plain.context_mib + plain.peak_allocated_mib - plain.activation_layer_mib / 2)
    assert estimate(vram_mib=short_mib).verdict == "oom"
    answer = qualified(key, short_mib)
    assert answer.verdict == too_small
    assert key.partition(":")[0] in answer.warnings[0]
    assert estimate(key, vram_mib=int(plain.process_high_mib) + 1).verdict == just_enough
    assert qualified(key, int(plain.context_mib) + 100).verdict == "oom"
    assert estimate(key, vram_mib=int(plain.process_high_mib * 3)).verdict == "fits"


def test_a_job_that_only_an_unmodelled_key_could_save_gets_no_verdict():
    plain = estimate().predicted
    answer = estimate(vram_mib=int(plain.peak_allocated_mib) - 1)
    request = read({"b.yaml": FACTORY + "torch_compile: true\nuse_adam_mini: true"})
    with pytest.raises(FitcheckError, match=r"them: torch_compile\..*fitcheck run -- llamafactory-cli train b.yaml"):
        request.judge(answer)
    assert request.qualify(answer).verdict != "fits"
    assert request.judge(estimate(vram_mib=int(plain.peak_allocated_mib) + 1)).verdict == "tight"
    assert read({"b.yaml": FACTORY + "use_adam_mini: true"}).judge(answer).verdict == "oom"


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(900, 6000), st.sampled_from(["my_own_key: false", "use_galore: true", "torch_compile: true"]))
def test_the_widened_band_and_the_verdict_agree(capacity, key):
    answer = qualified(key, capacity)
    assert (answer.verdict == "fits") == (answer.predicted.process_high_mib <= capacity)
    assert (answer.verdict == "oom") == (answer.predicted.process_low_mib > capacity)


def test_strict_refuses_a_recipe_with_a_warning():
    assert estimate("logging_steps: 5", strict=True).warnings == []
    with pytest.raises(FitcheckError, match=r"--strict.*save_teacher_logits"):
        estimate("save_teacher_logits: true", strict=True)


def test_a_bare_sft_loop_says_where_trl_differs():
    tiny.saved(Path())
    answer = fitcheck.estimate("config.json", loop="sft", batch_size=1, seq_len=16)
    (line,) = [line for line in answer.assumptions if "--like trl" in line]
    assert "checkpointing" in line
    assert "batch 8" not in line
