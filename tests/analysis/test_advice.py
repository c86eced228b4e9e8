"""What the advice prints is done as a user would do it. The formula stands in for the trace where it can."""

import shlex

import pytest
import tiny
import torch
import transformers
import yaml
from transformers.integrations import sdpa_attention

import fitcheck
from fitcheck.analysis.search import sizes
from fitcheck.analysis.search.levers import code_lines, levers
from fitcheck.report.advice import as_options
from fitcheck.sources.models import find_model
from fitcheck.spec.job import Job

MODEL = "Qwen/Qwen2.5-7B-Instruct"
RECIPES = {
    "trl": {"model_name_or_path": MODEL, "dataset_name": "d", "use_peft": True, "max_length": 4096, "bf16": True}
    | {"dtype": "bfloat16", "per_device_train_batch_size": 8, "gradient_checkpointing": False},
    "axolotl": {"base_model": MODEL, "adapter": "lora", "lora_r": 16, "lora_target_linear": True, "bf16": True}
    | {"sequence_len": 4096, "micro_batch_size": 8},
    "llama-factory": {"model_name_or_path": MODEL, "stage": "sft", "do_train": True, "finetuning_type": "lora"}
    | {"cutoff_len": 4096, "per_device_train_batch_size": 8, "bf16": True},
}


def changes_of(answer):
    changes = [*answer.advice.changes, *filter(None, [answer.advice.combined])]
    assert len(changes) >= 2
    return changes


@pytest.mark.parametrize(
    "given",
    [
        {"--batch-size": "6", "--attn-impl": "eager"},
        {"--no-lora": "", "--optimizer-dtype": "fp32", "--batch-size": "2", "--gpu": "a100-80"},
    ],
    ids=str,
)
def test_the_printed_options_give_the_job_that_was_worked_out(given, cli):
    def line(options):
        return " ".join(f"{name} {value}" for name, value in options.items())

    answer = fitcheck.Estimate(**cli("estimate", MODEL, line(given), "--engine formula --advise --json").json)
    for change in changes_of(answer):
        added, _, dropped = as_options(change).removesuffix(")").partition("(drop ")
        kept = {name: value for name, value in given.items() if name not in dropped.split(", ")}
        after = cli("estimate", MODEL, line(kept), *shlex.split(added), "--engine formula --json").json
        assert (after["verdict"], after["predicted"]["process_mib"]) == (change.verdict, change.process_mib)


@pytest.mark.parametrize("tool", RECIPES)
def test_the_printed_recipe_lines_give_the_job_that_was_worked_out(tool, tmp_path):
    shape = {"vocab_size": 32_000, "num_hidden_layers": 1}
    model, path, card = tiny.saved(tmp_path, **shape), tmp_path / "train.yaml", {"gpu": "4090", "vram_mib": 1000}
    path.write_text(yaml.safe_dump(RECIPES[tool]))
    for change in changes_of(fitcheck.estimate(model, recipe=path, advise=True, **card)):
        assert change.recipe_lines
        path.write_text(yaml.safe_dump(RECIPES[tool] | (yaml.safe_load("\n".join(change.recipe_lines)) or {})))
        after = fitcheck.estimate(model, recipe=path, alloc_conf=change.options.get("alloc_conf"), **card)
        assert (after.verdict, after.predicted.process_mib) == (change.verdict, change.process_mib)


@pytest.mark.parametrize("given", ["max_split_size_mb:512", "expandable_segments:False,max_split_size_mb:512"])
def test_the_users_allocator_settings_stay(given):
    answer = fitcheck.estimate(MODEL, engine="formula")
    offered = levers(find_model(MODEL), Job.of(alloc_conf=given), answer, "bf16")
    advised = {lever.options["alloc_conf"] for lever in offered if "alloc_conf" in lever.options}
    assert advised == {"max_split_size_mb:512,expandable_segments:True"}


def test_progress_names_what_is_tried_and_the_best_so_far():
    news = []
    fitcheck.estimate(MODEL, batch_size=8, engine="formula", advise=True, progress=news.append)
    assert any(line.startswith("Trying checkpointing, at 8 × 2,048") for line in news)
    assert "Best so far: " in news[-1]


@pytest.mark.parametrize("start", [1, 7, 300])
@pytest.mark.parametrize("vram_mib", [15_000, 24_000, 140_000])
def test_the_search_ends_at_the_edge(start, vram_mib):
    def ask(batch_size):
        return fitcheck.estimate(MODEL, engine="formula", seq_len=256, batch_size=batch_size, vram_mib=vram_mib)

    found = sizes.largest(ask, start, range(1, 1000))
    assert found is None or found.verdict == "fits"
    assert ask(found.job.batch_size + 1 if found else 1).verdict != "fits"


def built(family, **changes):
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**tiny.model(family, **changes).config)
    )


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`:FutureWarning")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_lines_for_some_checkpoints_recompute_just_those_layers(family):
    model, calls = built(family, num_hidden_layers=3).train(), []
    exec("\n".join(code_lines({"checkpoint_layers": 2})), {"model": model})
    for index, layer in enumerate(model.model.layers if family == "llama" else model.transformer.h):
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    ids = torch.ones(1, 8, dtype=torch.long)
    model(ids, labels=ids).loss.backward()
    assert calls == [0, 1, 2, 1, 0]


def test_the_lines_for_efficient_attention_leave_sdpa_only_that_kernel_and_equal_heads(monkeypatch):
    seen, cuda = [], torch.backends.cuda

    def sdpa(query, key, *_, **__):
        others = cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled() or cuda.math_sdp_enabled()
        seen.append((query.shape[1], key.shape[1], cuda.mem_efficient_sdp_enabled(), others))
        return query

    model = built("llama", num_hidden_layers=1)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", sdpa_attention.use_gqa_in_sdpa)
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.MATH, backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
        model(torch.ones(1, 8, dtype=torch.long))
        exec("\n".join(code_lines({"sdpa_backend": "efficient"})), {"model": model})
        model(torch.ones(1, 8, dtype=torch.long))
    assert seen == [(4, 2, True, True), (4, 4, True, False)]
