"""--torch-version reaches every command that predicts."""

import json
import pickle

import pytest
import tiny
from runs import invented_run, older_run
from support import estimate

from fitcheck.analysis.runs.compare import Predictor
from fitcheck.analysis.runs.measuring import add_prediction
from fitcheck.analysis.search.levers import levers
from fitcheck.replay.snapshot import memory_snapshot
from fitcheck.replay.tape import Allocation, Tape
from fitcheck.sources.runs import read_runs
from fitcheck.sources.versions import torch_release
from fitcheck.spec.base import MIB
from fitcheck.spec.release import release_name


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.model().config))
    return tmp_path


@pytest.mark.parametrize(
    ("given", "resolved"), [(None, release_name(torch_release())), ("2.10", "2.10"), ("2.9.1+cu128", "2.9")]
)
def test_the_answer_names_the_release(given, resolved):
    assert estimate(tiny.model(), torch_version=given).job.torch_version == resolved


@pytest.mark.parametrize("engine", ["trace", "formula"])
@pytest.mark.parametrize(
    ("card", "kernels"),
    [
        ("--gpu h100", {"2.10": "sdpa flash", "2.11": "sdpa cudnn"}),
        ("--gpu t4 --precision fp16", {"2.13": "sdpa math", "2.14": "sdpa efficient"}),
    ],
)
def test_the_kernel_follows_the_release_and_not_the_cache(engine, card, kernels, folder, cli):
    for release, kernel in kernels.items():
        answer = cli("estimate", folder, card, f"--seq-len 64 --engine {engine} --torch-version {release} --json").json
        assert answer["predicted"]["attention"] == kernel


@pytest.mark.parametrize(("bias", "checkpoints", "threads"), [(False, True, 0), (True, False, 1), (True, True, 2)])
def test_cublaslt_keeps_a_workspace_of_its_own_up_to_2_11(bias, checkpoints, threads):
    """Only a recomputation adds a bias on autograd's thread."""
    model, options = tiny.model(attention_bias=bias), {"seq_len": 64, "grad_checkpoint": checkpoints}
    own, shared = (estimate(model, torch_version=it, **options).predicted for it in ("2.11", "2.12"))
    assert own.peak_allocated_mib - shared.peak_allocated_mib == threads


def test_a_plan_keeps_the_release_in_its_commands(folder, cli):
    answer = cli("plan", folder, "--search gpu --seq-len 64 --torch-version 2.10 --json").json
    assert {(it["options"]["torch_version"], it["job"]["torch_version"]) for it in answer["choices"]} == {("2.10",) * 2}


@pytest.mark.parametrize(("release", "variable"), [("2.9", "PYTORCH_CUDA_ALLOC_CONF"), ("2.10", "PYTORCH_ALLOC_CONF")])
def test_advice_names_the_variable_that_the_release_reads(release, variable):
    answer = estimate(tiny.model(), seq_len=64, torch_version=release)
    assert f"set {variable}" in [lever.cost for lever in levers(tiny.model(), answer.job, answer, "bf16")]


def test_measure_cannot_choose_its_torch_and_says_so(folder, cli):
    outcome = cli("measure", folder, "--device cpu --random-weights --precision fp32 --seq-len 16 --torch-version 2.4")
    assert outcome.code == 0
    assert "--torch-version 2.4 only affects the prediction" in " ".join(outcome.err.split())


def test_only_the_prediction_beside_a_run_follows_the_option(tmp_path):
    ran = invented_run(1, 64) | {"gpu": "h100", "versions": {"torch": "2.13.0"}}
    ran["job"]["torch_version"] = "2.10"
    (tmp_path / "run.json").write_text(json.dumps(ran))
    ((run,), _), predictor = read_runs([tmp_path]), Predictor()
    add_prediction(run.file, predictor, pytest.fail)
    assert (run.file.predicted["attention"], predictor.predict(run)[0]["attention"]) == ("sdpa flash", "sdpa cudnn")


def test_serving_takes_it_under_transformers_only(folder, cli):
    answer = cli("infer", folder, "--seq-len 64 --vram-mib 600 --torch-version 2.10.0 --json").json
    assert answer["job"]["torch_version"] == "2.10"
    cli("infer", folder, "--runtime vllm --torch-version 2.10").refused("Drop --torch-version")


@pytest.mark.parametrize(
    ("version", "release"),
    [(None, "2.10"), ("unknown", "2.10"), ("2.14.1+cu130", "2.14"), ("2.1.2", "2.4"), ("3.0.0", "2.14")],
)
def test_a_run_is_predicted_for_the_release_that_ran_it(version, release, tmp_path):
    newer = invented_run(1, 64)
    del newer["job"]["torch_version"]
    versions = {"versions": {"torch": version} if version else {}}
    (tmp_path / "runs.json").write_text(json.dumps([older_run() | versions, newer | versions]))
    assert [run.job.torch_version for run in read_runs([tmp_path])[0]] == [release, release]


@pytest.mark.parametrize(("release", "winner"), [((2, 11), 1), ((2, 13), 0)])
def test_a_snapshot_breaks_ties_as_the_release_does(release, winner):
    tape = Tape([Allocation(30 * MIB)] * 3, [0, 1, ~0, ~1, 2])
    (trace,) = pickle.loads(memory_snapshot(tape, release))["device_traces"]
    addresses = [event["addr"] for event in trace if event["action"] == "alloc"]
    assert addresses[2] == addresses[winner] < 2**53
