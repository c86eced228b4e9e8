"""Each kernel rule alone: a few lines traced on meta, beside the same lines on the null GPU."""

import itertools
from functools import cache

import footprint
import pytest
import torch
import twin
from rule_cases import BF16, CARDS, CASES, FLOAT, HALF, attention_inputs
from torch.nn.attention import SDPBackend

from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.versions import torch_release
from fitcheck.spec.base import MIB
from fitcheck.spec.target import Target
from fitcheck.trace import recorder, rules
from fitcheck.trace.kernels.attention import choose_backend

TABLES = (rules.SCRATCH, rules.BODIES, rules.COMPOSITES)


def attempt(function, *arguments):
    """The result, or the failure as text: one case must not take the others of its fork with it."""
    try:
        return function(*arguments)
    except Exception as error:
        return repr(error)


@cache
def on_the_card(gpu):
    cases = [case for case in CASES if gpu in case.cards]
    return twin.on_null_gpu(lambda: {case.name: attempt(footprint.on_cuda, case.lines) for case in cases}, gpu)


@cache
def on_meta(gpu):
    cases = [case for case in CASES if gpu in case.cards]
    return twin.in_a_fork(lambda: {case.name: attempt(footprint.traced, case.lines, gpu) for case in cases})


def traced_without(rule, case):
    with pytest.MonkeyPatch.context() as patch:
        for table in TABLES:
            patch.delitem(table, (True, rule), raising=False)
        recorder._operator.cache_clear()
        recorder._OUTCOMES.clear()
        return attempt(footprint.traced, case.lines, case.cards[0])


@cache
def without_each_rule():
    return twin.in_a_fork(
        lambda: {rule: traced_without(rule, case) for case in CASES for rule in (*case.rules, *case.notes)}
    )


def assert_same(traced, real, within):
    """Temporaries of less than 1 MiB, such as CUB's, are not modelled."""
    assert not isinstance(traced, str), traced
    assert not isinstance(real, str), real
    assert traced.answer == real.answer
    assert traced.large_allocations == [pytest.approx(pair, rel=within) for pair in real.large_allocations]
    assert traced.peak_bytes == pytest.approx(real.peak_bytes, rel=within, abs=MIB)


def test_every_rule_has_one_case_and_every_case_its_rules():
    registered = [name for table in TABLES for on_gpu, name in table if on_gpu]
    assert sorted(rule for case in CASES for rule in (*case.rules, *case.notes)) == sorted(registered)
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.parametrize(
    ("case", "gpu"), [pytest.param(case, gpu, id=f"{case.name}-{gpu}") for case in CASES for gpu in case.cards]
)
def test_the_trace_allocates_as_cuda_does(case, gpu):
    assert_same(on_meta(gpu)[case.name], on_the_card(gpu)[case.name], case.within)


@pytest.mark.parametrize(("case", "rule"), [pytest.param(case, rule, id=rule) for case in CASES for rule in case.rules])
def test_without_its_rule_the_trace_is_wrong(case, rule):
    real = on_the_card(case.cards[0])[case.name]
    assert not isinstance(real, str), real
    with pytest.raises(AssertionError):
        assert_same(without_each_rule()[rule], real, case.within)


@pytest.mark.parametrize(("case", "rule"), [pytest.param(case, rule, id=rule) for case in CASES for rule in case.notes])
def test_without_its_rule_the_account_of_the_work_changes(case, rule):
    without = without_each_rule()[rule]
    assert isinstance(without, str) or without.notes != on_meta(case.cards[0])[case.name].notes


@pytest.mark.parametrize("gpu", [*CARDS, "b200"])
def test_sdpa_takes_the_backend_that_torch_does(gpu):
    target = Target.of(find_gpu(gpu), torch_release())
    sizes = [(64, 64), (100, 100), (128, 128), (192, 128), (64, 128), (192, 192), (224, 224), (256, 256), (512, 512)]
    grid = {
        "dtype": [HALF, BF16, FLOAT],
        ("size", "value_size"): sizes,
        "kv_heads": [8, 2],
        "mask": [None, "bool", "learned"],
        "dropout": [0.0, 0.1, 0.5],
        "grad": [True, False],
        ("queries", "length"): [(100, 100), (1, 128), (1, 1)],
    }

    def disagreements():
        found = []
        for values in itertools.product(*grid.values()):
            settings = {}
            for names, value in zip(grid, values, strict=True):
                settings |= dict(zip(names, value, strict=True)) if isinstance(names, tuple) else {names: value}
            inputs, options = attention_inputs("cuda", **settings)
            real = SDPBackend(torch._fused_sdp_choice(*inputs, **options)).name.partition("_")[0].lower()
            asked = options["attn_mask"], options["dropout_p"], options["enable_gqa"]
            if (traced := choose_backend(target, *inputs, *asked)[0]) != real:
                found.append((settings, traced, real))
        return found

    assert twin.on_null_gpu(disagreements, gpu) == []
