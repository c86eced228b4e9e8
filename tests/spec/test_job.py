from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitcheck.replay.player import replay
from fitcheck.replay.tape import Allocation, Tape
from fitcheck.spec.alloc_conf import AllocConf
from fitcheck.spec.base import MIB
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import Job
from fitcheck.spec.serving import Serving


def test_defaults():
    job = Job.of()
    assert (job.batch_size, job.seq_len, job.precision, job.lora_r, job.optimizer) == (1, 2048, "bf16", 16, "adamw")


def test_an_explicit_option_wins_over_a_shorthand():
    job = Job.of(qlora=True, precision="FP16", grad_checkpoint=False)
    assert (job.quant, job.precision, job.grad_checkpoint) == ("nf4", "fp16", False)


def test_master_weights_are_for_the_plain_loop_in_16_bits():
    options = ({}, {"loop": "trainer"}, {"precision": "fp32"})
    assert [Job.of(no_lora=True, **more).master_weights for more in options] == [True, False, False]


def test_dependent_defaults_follow_a_change():
    assert Job.of(no_lora=True).but(no_lora=None) == Job.of()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"no_lora": True, "quant": "nf4"}, "quantized"),
        ({"no_lora": True, "lora_r": 8}, "--lora-r"),
        ({"double_quant": True, "quant": "int8"}, "4-bit"),
        ({"optimizer": "sgd", "optimizer_dtype": "bf16"}, "adamw only"),
        ({"batch_size": 0}, "--batch-size"),
        ({"seq_len": 10**12}, "--seq-len"),
        ({"batch_size": 60_000, "seq_len": 60_000}, "limit"),
        ({"precision": "fp7"}, "bf16"),
        ({"lora_dropout": float("nan")}, "--lora-dropout"),
        ({"alloc_conf": "expandable_segment:True"}, "Did you mean expandable_segments"),
        ({"alloc_conf": "roundup_power2_divisions:[3:2]"}, "power of two"),
        ({"alloc_conf": "large_segment_size_mb:44,max_non_split_rounding_mb:30"}, "at least 44"),
        ({"alloc_conf": "garbage_collection_threshold:1.0"}, "below 1"),
        ({"torch_version": "2.3"}, "--torch-version must be a release from 2.4"),
        ({"torch_version": "2.41"}, "--torch-version must be a release from 2.4"),
        ({"torch_version": "latest"}, "such as 2.9"),
        ({"torch_version": ""}, "such as 2.9"),
        ({"torch_version": 2.10}, "--torch-version must be a release"),
        ({"batchsize": 2}, "--batchsize"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(FitcheckError, match=cause):
        Job.of(**options)


def test_allocator_settings_as_pasted_from_a_shell():
    conf = AllocConf.parse("PYTORCH_CUDA_ALLOC_CONF='max_split_size_mb:128, expandable_segments:True'")
    assert (conf.max_split_bytes, conf.expandable_segments) == (128 * MIB, True)


KEYS = ["max_split_size_mb", "expandable_segments", "roundup_power2_divisions", "large_segment_size_mb", "backend"]
VALUES = st.sampled_from(["True", "0", "4", "11", "64", "0.5", "[1:2,>:8]"]) | st.text("0123456789[]>:,.-", max_size=9)


@given(st.lists(st.tuples(st.sampled_from(KEYS) | st.text(max_size=5), VALUES).map(":".join), max_size=3).map(",".join))
def test_any_allocator_setting_is_refused_or_replays(text):
    with suppress(FitcheckError):
        conf = AllocConf.parse(Job.of(alloc_conf=text).alloc_conf)
        tape = Tape([Allocation(size) for size in (7, 3 * MIB, 70 * MIB)], [0, 1, 2])
        assert replay(tape, conf).highest_reserved >= 73 * MIB


def test_serving_with_transformers_still_takes_and_gives_vllm_s_old_default():
    assert Serving.of().gpu_memory_utilization == Serving.of(gpu_memory_utilization=0.9).gpu_memory_utilization == 0.9
    assert Serving.of().but(runtime="vllm").gpu_memory_utilization is None
