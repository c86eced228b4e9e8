"""Estimates of recipes, against what the real tools took on the null GPU (benchmarks/recipe_runs.json)."""

import importlib
from pathlib import Path

import pytest
import tiny

import fitcheck
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import Job


@pytest.mark.parametrize(
    "title",
    ["LLaMA-Factory: dpo lora", "Axolotl: dpo lora", "Axolotl: full", "Axolotl: lora with load_in_4bit"],
)
def test_the_peak_is_the_real_tools(title, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("recipe_tools")
    (recipe,) = benchmark.recipes([title])
    real = benchmark.saved_runs()[title]
    assert real["keys"] == recipe.keys
    benchmark.write_models(tmp_path)
    predicted = benchmark.estimate(recipe, tmp_path).predicted
    assert predicted.peak_allocated_mib == pytest.approx(real["figures"]["peak_allocated_mib"], rel=0.03)


def test_linear_modules_leave_fused_experts_alone(tmp_path):
    folder = tiny.saved(tmp_path, "qwen3_moe")
    answer = fitcheck.estimate(folder, lora_targets="linear-modules", lora_r=2, seq_len=8)
    widths = 2 * (128 + 128) + 2 * (128 + 64)  # q and o, then k and v.
    assert answer.predicted.trainable_params == 2 * 2 * widths


def test_a_batch_as_the_collator_makes_it():
    (padded,) = Job.of(seq_len=600, pad_multiple=128, mixed_padding=True).kinds_of_batch()
    assert (padded.seq_len, padded.padded) == (640, True)
    full_rows = Job.of(seq_len=640, pad_multiple=128, mixed_padding=True).kinds_of_batch()
    assert [job.padded for job in full_rows] == [True, False]
    (flat,) = Job.of(batch_size=4, seq_len=100, packing=True, flatten=True).kinds_of_batch()
    assert (flat.batch_size, flat.seq_len) == (1, 400)


def test_fp16_embeddings_under_a_scaler_are_refused():
    with pytest.raises(FitcheckError, match=r"gradient scaler.*--precision fp32"):
        Job.of(precision="fp16", autocast="fp16", train_embeddings=True)
    assert Job.of(precision="fp16", autocast="fp16", train_embeddings=True, quant="nf4").kbit_prep == "peft"
