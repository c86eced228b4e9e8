import json
import pickle

import pytest
import tiny
import torch
from support import ROOT
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fitcheck
from fitcheck.measure.probes import CpuProbe
from fitcheck.profiling import subject, tracing
from fitcheck.profiling.redirect import cuda_means
from fitcheck.replay.player import count_live_bytes
from fitcheck.spec.target import CPU

EXAMPLES = [ROOT / "examples" / name for name in ("gpt.py", "lstm.py", "resnet.py")]
ENTRY = """import torch
losses = []
def model_provider():
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 8)).cuda()
def input_provider(batch_size=512):
    return (torch.randn(batch_size, 256, device="cuda:0"),)
def iteration_provider(model):
    optimizer = torch.optim.Adam(model.parameters())
    def iteration(inputs):
        optimizer.zero_grad()
        scores = model(inputs).exp()
        scores.sum().backward()
        optimizer.step()
    return iteration
"""


@pytest.fixture
def entry(tmp_path):
    def save(old="", new=""):
        (tmp_path / "entry.py").write_text(ENTRY.replace(old, new))
        return tmp_path / "entry.py"

    return save


def test_resnet_50_has_its_published_size():
    figures = fitcheck.profile(ROOT / "examples" / "resnet.py", batch_size=1, largest_batch=False).predicted
    assert (figures.total_params, round(figures.forward_flops / 2e9, 2)) == (25_557_032, 4.09)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_flops_are_what_torch_counts(path):
    """On meta: on a CPU the counter does not see into oneDNN's LSTM."""
    with cuda_means(torch.device("meta")):
        step = subject.from_file(path).build(torch.device("meta"), 2)[1]
        with FlopCounterMode(display=False) as counter:
            step()
    figures = fitcheck.profile(path, batch_size=2, largest_batch=False).predicted
    assert figures.forward_flops + figures.backward_flops == counter.get_total_flops()


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_peak_is_that_of_a_real_run(path):
    example, probe, size = subject.from_file(path), CpuProbe(), 16 if path.stem == "lstm" else 4
    with cuda_means(probe.device), probe.watching():
        step = example.build(probe.device, size)[1]
        step()
        probe.read()
        step()
        real = probe.read().peak_allocated
    assert count_live_bytes(tracing.trace_subject(example, size, CPU)).peak.peak_allocated == pytest.approx(
        real, rel=0.02
    )


def test_memory_is_attributed_to_modules_and_lines(entry):
    result = fitcheck.profile(entry(), largest_batch=False)
    lines = {row.name: row for row in result.lines}
    assert lines["entry.py:4"].weight_mib == (257 * 1024 + 1025 * 8) * 4 / 2**20
    assert lines["entry.py:11"].saved_mib == 512 * (1024 + 8) * 4 / 2**20
    assert result.predicted.forward_flops == 2 * 512 * 1024 * (256 + 8)
    assert not result.leaks


def test_repeated_layers_fold_into_one_row():
    rows = {row.name: row for row in fitcheck.profile(ROOT / "examples" / "gpt.py", largest_batch=False).modules}
    assert (rows["blocks.*"].repeats, rows["blocks.*.up"].weight_mib) == (6, 6 * 385 * 1536 * 4 / 2**20)


def test_the_largest_batch_fits_and_the_next_does_not(entry):
    most = fitcheck.profile(entry(), vram_mib=800).max_batch_size
    verdicts = [
        fitcheck.profile(entry(), vram_mib=800, batch_size=most + more, largest_batch=False).verdict for more in (0, 1)
    ]
    assert verdicts[0] == "fits" != verdicts[1]


def test_a_tensor_that_is_kept_each_step_is_named(entry):
    leaky = entry("optimizer.step()", "optimizer.step(); losses.append(scores)")
    leak = fitcheck.profile(leaky, largest_batch=False).leaks[0]
    assert (leak.line, leak.op, leak.bytes_per_step) == ("entry.py:11", "exp", 512 * 8 * 4)


@pytest.mark.parametrize(
    ("old", "new", "cause", "line"),
    [
        (".exp()", ".exp() + missing", "NameError", "entry.py:11"),
        ("losses = []", "losses = [", "SyntaxError", "entry.py:2"),
        ("Linear(256, 1024)", "Linear(255, 1024)", "RuntimeError", "entry.py:11"),
        ("losses = []", "raise SystemExit(1)", "SystemExit", "entry.py:2"),
        ("def input_provider", "def inputs", "does not define input_provider", ""),
    ],
)
def test_an_error_shows_the_users_own_lines(old, new, cause, line, entry, cli):
    outcome = cli("profile", entry(old, new))
    outcome.refused(cause)
    assert line in outcome.err
    assert "site-packages" not in outcome.err


def test_what_the_users_file_prints_stays_out_of_the_json(entry, cli):
    assert cli("profile --json --no-largest-batch", entry("losses = []", "print('loading')")).json["verdict"] == "fits"


def test_a_real_run_and_the_exports(entry, cli, tmp_path):
    files = ("--chrome-trace", tmp_path / "trace.json", "--snapshot", tmp_path / "s.pickle")
    answer = cli("profile --json --no-largest-batch --run --device cpu", entry(), *files).json
    run = answer["run"]
    assert run["predicted_peak_mib"] == pytest.approx(run["peak_allocated_mib"], rel=0.02)
    assert {it["name"]: it["calls"] for it in run["operators"]}["addmm"] == 2
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [it["name"] for it in events if (it["ph"], it.get("tid")) == ("X", 1)] == [
        "forward",
        "backward",
        "optimizer",
    ]
    summary = torch.cuda._memory_viz.segsum(pickle.loads((tmp_path / "s.pickle").read_bytes()))
    assert f"total_reserved: {answer['predicted']['peak_reserved_mib']:.1f}MiB" in summary


def test_a_module_in_memory_is_left_untouched():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    before = {name: it.clone() for name, it in model.state_dict().items()}
    assert fitcheck.profile(model, torch.ones(4, 8), largest_batch=False).predicted.total_params == 88
    assert all(torch.equal(it, before[name]) for name, it in model.state_dict().items())
    assert model[0].weight.grad is None


def test_a_transformers_job_gets_the_estimates_peak(tmp_path):
    model = tiny.saved(tmp_path)
    profiled = fitcheck.profile(model, seq_len=256, largest_batch=False)
    assert profiled.predicted.peak_allocated_mib == fitcheck.estimate(model, seq_len=256).predicted.peak_allocated_mib
    assert profiled.lines[0].name.startswith("modeling_llama.py:")


@pytest.mark.parametrize(
    "guard", ["torch.isfinite(scores.sum())", "torch.isfinite(scores.repeat(1, 100)).all()", "not scores.isnan().any()"]
)
def test_a_guard_against_nan_lets_the_backward_pass_run_and_the_guess_is_stated(entry, guard):
    plain = fitcheck.profile(entry(), largest_batch=False).predicted
    guarded = fitcheck.profile(
        entry("scores.sum().backward()", f"{guard} and scores.sum().backward()"), largest_batch=False
    )
    assert guarded.predicted.backward_flops == plain.backward_flops > 0
    assert any(text.startswith("entry.py:12 reads data") for text in guarded.assumptions)


def test_a_step_whose_backward_pass_never_ran_is_refused(entry, cli):
    path = entry("scores.sum().backward()", "scores.sum() > 0 and scores.sum().backward()")
    cli("profile", path).refused("never ran its backward pass, so its memory is not known. entry.py:12 reads data")


def test_two_backward_calls_are_two_passes(entry):
    once = fitcheck.profile(entry(), largest_batch=False).predicted
    path = entry("optimizer.step()", "model(inputs).exp().sum().backward(); optimizer.step()")
    twice = fitcheck.profile(path, largest_batch=False).predicted
    assert (twice.forward_flops, twice.backward_flops) == (2 * once.forward_flops, 2 * once.backward_flops)
    assert twice.optimizer_state_mib == once.optimizer_state_mib == pytest.approx(8 * once.total_params / 2**20)


def test_a_model_that_is_spread_over_cards_is_profiled_as_it_is_estimated(tmp_path):
    model = tiny.saved(tmp_path, num_hidden_layers=4)
    options = {"parallel": "device-map", "num_gpus": 2, "seq_len": 64}
    profiled = fitcheck.profile(model, largest_batch=False, **options)
    assert len(profiled.by_card) == 2
    assert profiled.by_card == fitcheck.estimate(model, **options).by_card
