"""The code that is meant for a real card, with the null GPU passing for one. Its times mean nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, program


@pytest.fixture
def on_a_card(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import posing")
    return os.environ | {"PYTHONPATH": f"{tmp_path}:{Path(__file__).parent}"}


def test_the_tests_marked_cuda(on_a_card):
    command = [sys.executable, "-m", "pytest", "--quiet", "tests/measure/test_on_a_gpu.py"]
    done = subprocess.run(command, cwd=ROOT, env=on_a_card, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert "skipped" not in done.stdout


@pytest.mark.parametrize("example", ["gpt", "resnet", "lstm"])
def test_profile_runs_the_step_that_it_predicts(example, on_a_card):
    done = program("profile", ROOT / f"examples/{example}.py", "--run", "--gpu", "t4", "--json", env=on_a_card)
    run = json.loads(done.stdout)["run"]
    assert run["device"] == "Tesla T4"
    assert run["predicted_peak_mib"] == pytest.approx(run["peak_allocated_mib"], rel=0.02)


def test_bench_times_with_the_cards_events(on_a_card):
    answer = json.loads(program("bench", "--quick", "--json", env=on_a_card).stdout)
    assert answer["device"] == "Tesla T4"
    assert answer["rates"]["tflops"].keys() >= {"fp32", "fp16"}
