import json

import pytest
import tiny
from support import SHARED, estimate, needs_shared

from fitcheck.sources import catalogue, config_checks
from fitcheck.sources.models import find_model, from_catalogue
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import Job


@pytest.mark.parametrize(
    "name", ["meta-llama/Llama-3.1-8B-Instruct", "unsloth/Meta-Llama-3.1-8B", "NousResearch/Meta-Llama-3.1-8B-Instruct"]
)
def test_variants_and_mirrors_resolve_offline(name):
    assert find_model(name).origin == "built-in catalogue, as meta-llama/Llama-3.1-8B"


# The counts on the models' Hub pages.
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("meta-llama/Llama-3.1-8B", 8_030_261_248),
        ("Qwen/Qwen2.5-7B-Instruct", 7_615_616_512),
        ("mistralai/Mixtral-8x7B-v0.1", 46_702_792_704),
        ("openai-community/gpt2", 124_439_808),
    ],
)
def test_published_parameter_counts(name, params):
    it = estimate(find_model(name)).predicted
    assert it.total_params - it.trainable_params == params == catalogue.entries()[name]["params"]


@needs_shared
def test_the_catalogue_builds_the_models_that_the_published_configs_do():
    from fitcheck.trace.loading import skeleton
    from fitcheck.workload.blueprint import Blueprint

    def shapes(model):
        built = skeleton(Blueprint(model, Job.of()))
        completed = model.model_copy(update={"config": built.config.to_dict()})
        return {name: value.shape for name, value in built.named_parameters()}, completed.context_length

    published = [name for name in catalogue.entries() if (SHARED / "models" / name).is_dir()]
    assert len(published) >= 40
    for name in published:
        assert shapes(from_catalogue(name)) == shapes(find_model(str(SHARED / "models" / name))), name


def test_the_catalogue_knows_each_context_that_transformers_does():
    from fitcheck.workload.blueprint import Blueprint

    for model in map(from_catalogue, catalogue.entries()):
        completed = model.model_copy(update={"config": Blueprint(model, Job.of()).config.to_dict()})
        assert model.context_length == completed.context_length, model.id


def test_the_hugging_face_cache_comes_before_the_catalogue(tmp_path, monkeypatch):
    repo = tmp_path / "models--Qwen--Qwen3-8B"
    tiny.saved(repo / "snapshots" / "abc")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("abc")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert find_model("Qwen/Qwen3-8B").config == tiny.model().config


def test_an_adapter_resolves_to_its_base(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "Qwen/Qwen3-8B"}')
    assert find_model(str(tmp_path)).id == "Qwen/Qwen3-8B"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_as_windows_saves_it(encoding, tmp_path):
    text = json.dumps(tiny.model().config, indent=1)
    (tmp_path / "CONFIG.JSON").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert find_model(str(tmp_path)).config == tiny.model().config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"model_type": "llama", "hidden', "truncated"),
        ('{\n"model_type": "llama", // a comment\n"text_config": {"model_type": "llama"}}', "JSON at line 2"),
        ('INFO loading\n{"model_type": "llama"}', "JSON at line 1"),
        ('[{"model_type": "llama"}]', "not one object"),
        ('{"name": "a package"}', "not a model's config"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000}', "limit of 2,048"),
        ('{"model_type": "llava", "text_config": {"num_hidden_layers": 1000000}}', "limit of 2,048"),
        ('{"model_type": "llama", "hidden_size": -1}', "hidden_size"),
        ('{"model_type": "lama"}', "Did you mean llama"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}', "--trust-remote-code"),
    ],
)
def test_a_bad_config_is_named(text, cause, tmp_path, cli):
    (tmp_path / "config.json").write_text(text)
    cli("estimate", tmp_path).refused(cause)


@pytest.mark.parametrize("engine", ["trace", "formula"])
@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("llama", {"num_attention_heads": 16, "num_key_value_heads": 5}, "num_key_value_heads (5) must divide"),
        ("qwen3", {"num_key_value_heads": 8}, "num_key_value_heads (8) must divide"),
        ("qwen3", {"num_key_value_heads": 0}, "num_key_value_heads (0) must divide"),
        ("llama", {"num_attention_heads": 6}, "must divide hidden_size"),
        ("llama", {"intermediate_size": -4}, "negative"),
        ("mixtral", {"num_experts_per_tok": 8}, "more than num_local_experts"),
        ("gemma2", {"num_hidden_layers": 3}, "layer_types has 2 entries"),
    ],
)
def test_an_impossible_config_is_refused(model_type, changes, cause, engine, tmp_path, cli):
    cli("estimate", tiny.saved(tmp_path, model_type, **changes), "--engine", engine).refused(cause)


@pytest.mark.parametrize("model_type", config_checks._SPLIT_EVENLY)
def test_transformers_too_wants_these_heads_to_divide_the_hidden_size(model_type):
    from transformers import AutoConfig

    with pytest.raises(Exception, match="multiple of the number of attention heads"):
        AutoConfig.for_model(**tiny.model(model_type, num_attention_heads=6).config)


@pytest.mark.parametrize("name", ["{}", "{}/a.Q4_K_M.gguf", "bartowski/Qwen3-8B-GGUF", "unsloth/Qwen3-8B-GGUF:Q4_K_M"])
def test_gguf_is_not_covered(name, tmp_path):
    (tmp_path / "a.Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(FitcheckError, match=r"not covered.*llama\.cpp"):
        find_model(name.format(tmp_path))
