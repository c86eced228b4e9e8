"""`estimate` against torch's real DDP, FSDP and FSDP2 and the real DeepSpeed, as rank 0 on the null GPU."""

import json

import pytest
import tiny
import twin
import wide
from several import ALLOCATED, FULL, MODEL, RESERVED, job_options, offload
from support import program

SHARDED = ("fsdp", "fsdp2", "zero1", "zero2", "zero3")
PHASES = ("after_load_allocated_mib", "peak_forward_mib", "peak_backward_mib", "peak_optimizer_mib")
METHODS = {
    "full": FULL,
    "full in fp32, mixed precision": FULL | {"precision": "fp32", "autocast": "bf16"},
    "full, upcast, accumulating": FULL | {"autocast": "bf16", "grad_accum": 2, "grad_checkpoint": True},
    "lora": {},
    "qlora": {"qlora": True, "autocast": "bf16"},
    "dpo, full": FULL | {"loop": "dpo", "precision": "fp32", "autocast": "bf16"},
    "dpo, lora": {"loop": "dpo", "grad_checkpoint": True},
}


def assert_agree(parallel, model=MODEL, **changes):
    """Phase by phase, since the peak alone would hide the buffers of the other phases. 1 MiB allows for scalars."""
    options = job_options(parallel, **changes)
    real, traced = twin.measured(model, **options), twin.predicted(model, **options)
    assert real.oom is None
    # NCCL holds a share that came from the host until it is waited for, or until NCCL's watchdog happens to wake.
    # `estimate` takes the longer case, so a run may lie below it by the shares in flight.
    within = 0.06 if (parallel, options.get("offload")) == ("zero3", "all") else ALLOCATED
    expected = {field: getattr(real, field) for field in (*PHASES, "peak_allocated_mib")}
    assert {field: getattr(traced, field) for field in expected} == pytest.approx(expected, rel=within, abs=1)
    assert traced.peak_reserved_mib == pytest.approx(real.peak_reserved_mib, rel=RESERVED)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("parallel", ["ddp", *SHARDED])
def test_methods(parallel, method):
    assert_agree(parallel, **METHODS[method])


@pytest.mark.parametrize("method", ["full", "full, upcast, accumulating"])
@pytest.mark.parametrize("parallel", SHARDED)
def test_offload(parallel, method):
    assert_agree(parallel, **METHODS[method], **offload(parallel))


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp2", "zero3"])
def test_offload_takes_dpos_reference_too(parallel):
    assert_agree(parallel, loop="dpo", **FULL, **offload(parallel))


def test_ddp_in_a_plain_loop_rebuilds_its_buckets_after_the_first_step():
    assert_agree("ddp", loop="plain", grad_accum=2, **FULL)


@pytest.mark.parametrize("sharding", [{"sharding": "grad-op"}, {"sharding": "hybrid", "gpus_per_node": 2}], ids=str)
@pytest.mark.parametrize("parallel", ["fsdp", "fsdp2"])
def test_fsdp_strategies(parallel, sharding):
    assert_agree(parallel, autocast="bf16", **FULL, **sharding)


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp2", "zero3"])
def test_a_deep_model_on_many_cards(parallel):
    """Deep enough for FSDP's trace to be folded."""
    assert_agree(parallel, wide.model(num_hidden_layers=9), num_gpus=64, autocast="bf16", **FULL)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_with_deepspeeds_default_buckets(stage):
    defaults = dict.fromkeys(("zero_reduce_bucket", "zero_prefetch_bucket", "zero_max_live", "zero_max_reuse"))
    assert_agree(f"zero{stage}", **FULL, **defaults)


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        (1, {"zero_overlap": True, "grad_accum": 2}),
        (2, {"zero_overlap": True, "grad_accum": 2}),
        (2, {"precision": "fp32", "num_gpus": 3}),
        (2, {"optimizer": "adam8bit", "num_gpus": 1}),
        (3, {"zero_overlap": False, "precision": "fp16", "loop": "plain"}),
        (3, {"precision": "fp32", "num_gpus": 3}),
        (3, {"num_gpus": 1}),
        (3, {"offload": "optimizer"}),
        (3, {"zero_persist": 5_000_000, "zero_prefetch_bucket": 0}),
        (3, {"eval_batch_size": 1, "eval_samples": 16}),
    ],
    ids=str,
)
def test_zero_settings(stage, changes):
    assert_agree(f"zero{stage}", **FULL | changes)


def test_zero3_updates_a_billion_elements_at_a_time():
    model = tiny.model(**MODEL.config | {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 4})
    assert_agree("zero3", model, num_gpus=2, **FULL)


def test_zero3_with_fp32_adapters_beside_16_bit_embeddings():
    assert_agree("zero3", train_embeddings=True, grad_checkpoint=True)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "t5", "bert"])
@pytest.mark.parametrize("parallel", ["fsdp2", "zero3"])
def test_tied_weights_and_experts(parallel, family):
    assert_agree(parallel, wide.model(family), **FULL)


def test_the_program_runs_zero_without_building_an_extension(tmp_path):
    folder = tiny.saved(tmp_path / "model", **{key: MODEL.config[key] for key in ("hidden_size", "intermediate_size")})
    job = [
        "--parallel",
        "zero3",
        "--offload",
        "all",
        "--num-gpus",
        8,
        "--no-lora",
        "--seq-len",
        256,
        "--gpu",
        "a100-80",
    ]
    done = program("measure", folder, *job, "--device", "null", "--json")
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    assert run["predicted"]["peak_allocated_mib"] == pytest.approx(run["measured"]["peak_allocated_mib"], rel=ALLOCATED)
