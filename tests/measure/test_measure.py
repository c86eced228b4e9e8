import json

import pytest
import tiny
import torch

from fitcheck.measure import preflight
from fitcheck.measure.real_machine import RealMachine
from fitcheck.workload.blueprint import Blueprint

JOB = "--device cpu --precision fp32 --seq-len 64 --measure-steps 1"


@pytest.fixture
def model(tmp_path):
    return tiny.saved(tmp_path / "model")


def test_a_run_file_can_be_predicted_again_without_its_model(model, cli, tmp_path):
    outcome = cli("measure", model, JOB, "--random-weights --out", tmp_path / "run.json")
    assert (outcome.code, outcome.out.splitlines()[-1].count("|")) == (0, 9)
    (model / "config.json").unlink()
    assert cli("compare", tmp_path / "run.json", "--max-error 0.5").code == 0


def test_the_figures_of_full_fine_tuning_by_hand(model, cli):
    run = cli("measure", model, JOB, "--random-weights --no-lora --precision bf16 --no-predict --json").json
    measured, mib = run["measured"], run["measured"]["total_params"] / 2**20
    sizes = [measured[f"{name}_mib"] for name in ("master_weight", "optimizer_state", "gradient")]
    assert sizes == pytest.approx([4 * mib, 8 * mib, 2 * mib])
    assert (measured["activation_dtype"], measured["master_weight_dtype"]) == ("bfloat16", "float32")
    assert (measured["peak_reserved_mib"], measured["process_mib"], run["predicted"]) == (None, None, None)


def test_stored_weights(model, cli):
    import transformers

    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model)).save_pretrained(model)
    assert abs(cli("measure", model, JOB, "--json").json["error_pct"]["tensors"]) < 0.5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "Add --random-weights"),
        ("--flash-attn", "needs a GPU"),
        ("--num-gpus 2", "torchrun --nproc-per-node 2"),
        ("--parallel zero3", "zero3 needs a GPU"),
        ("--parallel device-map", "not device-map"),
        ("--warmup-steps 0", "--warmup-steps"),
    ],
)
def test_refusals(options, cause, model, cli):
    cli("measure", model, JOB, options).refused(cause)


def test_with_no_gpu_it_offers_the_cpu(model, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cli("measure", model).refused("--device cpu")


def test_the_audit_rejects_a_run_that_is_not_its_label(model, cli, monkeypatch, tmp_path):
    build = Blueprint.build
    monkeypatch.setattr(Blueprint, "build", lambda self: build(self).bfloat16())
    cli("measure", model, JOB, "--random-weights --out", tmp_path / "run.json").refused("bfloat16, not fp32")
    assert not (tmp_path / "run.json").exists()


def test_running_out_of_memory_is_a_result(model, cli, monkeypatch, tmp_path):
    mark = RealMachine.mark

    def fail_in_backward(machine, label):
        mark(machine, label)
        if label == "backward":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has")

    monkeypatch.setattr(RealMachine, "mark", fail_in_backward)
    outcome = cli("measure", model, JOB, "--random-weights --out", tmp_path / "run.json")
    oom = json.loads((tmp_path / "run.json").read_text())["measured"]["oom"]
    assert (outcome.code, oom["phase"], oom["requested_mib"]) == (1, "backward", 1536)
    assert outcome.words.startswith("OUT OF MEMORY in backward")


@pytest.fixture
def two_busy_t4s(monkeypatch):
    """torch.cuda's documented answers for a machine on whose cards another process holds about 3 GiB."""
    card = {"name": "Tesla T4", "major": 7, "minor": 5, "total_memory": 14912 << 20, "multi_processor_count": 40}
    answers = {
        "is_available": True,
        "device_count": 2,
        "get_device_properties": type("Properties", (), card),
        "mem_get_info": (11700 << 20, 14912 << 20),
        "memory_reserved": 20 << 20,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def test_the_preflight_names_the_device_and_other_processes(two_busy_t4s):
    notes = []
    probe = preflight.open_device("cuda:1", notes)
    assert (probe.gpu().key, probe.context_bytes()) == ("t4", (14912 - 11700 - 20) << 20)
    assert "cuda:1, Tesla T4, of 2" in notes[0]
    assert "Other processes" in notes[1]


@pytest.mark.parametrize(("options", "cause"), [("--flash-attn", "needs Ampere"), ("--device cuda:2", "no cuda:2")])
def test_the_preflight_refuses_before_any_download(options, cause, two_busy_t4s, cli):
    cli("measure meta-llama/Llama-3.1-8B", options).refused(cause)
