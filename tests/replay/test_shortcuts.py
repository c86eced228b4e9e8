"""Folded layers and interpolated sizes against the plain trace."""

import json

import pytest
import tiny

from fitcheck.analysis.estimate import doubts
from fitcheck.analysis.estimate.verdict import Margins, judge
from fitcheck.replay.cards import split_by_card
from fitcheck.replay.interpolate import NotCovered, between
from fitcheck.replay.player import count_live_bytes, replay
from fitcheck.replay.tape import Tape
from fitcheck.replay.unfold import unfold
from fitcheck.spec.alloc_conf import AllocConf
from fitcheck.spec.job import Job
from fitcheck.spec.target import Target
from fitcheck.trace.tracer import trace
from fitcheck.workload.training import Workload

AMPERE = Target("cuda", (8, 0), 8_519_680)
WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 32000}


def counters(tape):
    return [(span.phase, span.peak_allocated, span.peak_reserved) for span in replay(unfold(tape)).spans]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"qlora": True, "double_quant": True}),
        ("llama", {"no_lora": True, "attn_impl": "eager"}),
        ("llama", {"loop": "trainer", "autocast": "bf16", "grad_accum": 2, "eval_batch_size": 2}),
        ("llama", {"no_lora": True, "parallel": "fsdp2", "num_gpus": 4, "grad_checkpoint": True}),
        ("llama", {"no_lora": True, "num_gpus": 2, "checkpoint_layers": 5}),
        ("qwen3_moe", {"lora_targets": "all-linear"}),
        ("gemma3_text", {"grad_checkpoint": True}),
    ],
    ids=str,
)
def test_folding_changes_no_counter(family, options):
    pattern = {"layer_types": ["sliding_attention", "full_attention"] * 5} if family == "gemma3_text" else {}
    model, job = tiny.model(family, num_hidden_layers=10, **WIDE, **pattern), Job.of(seq_len=512, **options)
    folded, plain = trace(model, job, AMPERE), trace(model, job, AMPERE, fold=False)
    assert folded.fold.copies > 0
    assert counters(folded) == counters(plain)
    assert folded.facts == plain.facts
    assert sum(op.flops * op.calls for op in unfold(folded).ops) == sum(op.flops * op.calls for op in plain.ops)


def test_folding_changes_no_counter_of_any_card():
    model = tiny.model(num_hidden_layers=14, **WIDE | {"vocab_size": 4000})
    job = Job.of(seq_len=256, parallel="device-map", num_gpus=2, vram_mib=4000, lora_targets="minimal")
    folded, plain = trace(model, job, AMPERE), trace(model, job, AMPERE, fold=False)
    assert len(folded.facts.device_map) <= len(plain.facts.device_map) - 4
    cards = [split_by_card(unfold(tape), tape.facts.device_map).values() for tape in (folded, plain)]
    assert [counters(card) for card in cards[0]] == [counters(card) for card in cards[1]]


def test_folding_changes_no_counter_with_images():
    text = tiny.CONFIGS["qwen2_5_vl"]["text_config"] | {"num_hidden_layers": 6}
    model, job = tiny.model("qwen2_5_vl", text_config=text), Job.of(seq_len=128, images=1, image_size="112x112")
    folded, plain = trace(model, job, AMPERE), trace(model, job, AMPERE, fold=False)
    assert folded.fold.copies > 0
    assert counters(folded) == counters(plain)


@pytest.mark.parametrize(
    ("options", "steps_run"),
    [({}, 2), ({"keep_outputs": True, "qlora": True}, 2), ({"loop": "dpo"}, 2), ({"num_gpus": 2}, 3)],
    ids=str,
)
def test_a_repeated_step_is_the_step_that_would_have_run(options, steps_run, monkeypatch):
    job, steps, step = Job.of(seq_len=128, **options), [], Workload.step
    plain = trace(tiny.model(), job, AMPERE, fold=False)
    monkeypatch.setattr(Workload, "step", lambda self: steps.append(step(self)))
    short = trace(tiny.model(), job, AMPERE)
    assert len(steps) == steps_run
    assert (short.events, short.marks, short.allocations) == (plain.events, plain.marks, plain.allocations)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_folded_token_loop_holds_the_same_bytes_and_its_band_covers_the_layout(checkpoint):
    model, job = tiny.model("mamba", hidden_size=1024, state_size=16), Job.of(seq_len=96, grad_checkpoint=checkpoint)
    folded, plain = (trace(model, job, AMPERE, fold=fold) for fold in (True, False))
    assert count_live_bytes(folded).peak.peak_allocated == count_live_bytes(plain).peak.peak_allocated
    judged = judge(folded, AllocConf(), 1 << 40, Margins(0, 0, *doubts.shares(doubts.of_a_trace(job, folded.facts))))
    assert judged.low_bytes <= replay(plain).peak_reserved <= judged.high_bytes


@pytest.mark.parametrize(
    "options", [{"lora_targets": "all-linear"}, {"grad_checkpoint": True, "no_lora": True}], ids=str
)
def test_a_folded_chunk_loop_holds_the_same_bytes_and_does_the_same_work(options):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny.model("qwen3_5_text", **heads)
    job = Job.of(seq_len=750, batch_size=2, **options)
    folded, plain = (trace(model, job, AMPERE, fold=fold) for fold in (True, False))
    assert len(folded.allocations) < len(plain.allocations)
    peaks = [[span.peak_allocated for span in count_live_bytes(tape).spans] for tape in (folded, plain)]
    assert peaks[0] == peaks[1]
    assert sum(op.flops * op.calls for op in folded.ops) == sum(op.flops * op.calls for op in plain.ops)
    assert replay(folded).peak_reserved == pytest.approx(replay(plain).peak_reserved, rel=0.02)


@pytest.mark.parametrize("options", [{}, {"attn_impl": "eager", "grad_checkpoint": True}, {"qlora": True}], ids=str)
@pytest.mark.parametrize(("axis", "sizes"), [("batch_size", (2, 5, 8)), ("seq_len", (256, 640, 1024))])
def test_interpolation_gives_the_traced_tape(options, axis, sizes):
    job = Job.of(batch_size=2, seq_len=256, **options)
    low, wanted, high = (trace(tiny.model(**WIDE), job.but(**{axis: size}), AMPERE) for size in sizes)
    assert between(low, high, sizes).allocations == wanted.allocations


def test_interpolation_refuses_to_cross_a_change_of_kernel():
    model = tiny.model("mistral", sliding_window=512)  # From this length on, attention gets a mask.
    low, high = (trace(model, Job.of(seq_len=size), AMPERE) for size in (256, 1024))
    with pytest.raises(NotCovered):
        between(low, high, (256, 384, 1024))


def test_a_tape_survives_json():
    tape = trace(tiny.model(num_hidden_layers=8), Job.of(seq_len=64), AMPERE)
    assert Tape.from_json(json.loads(json.dumps(tape.to_json()))) == tape
