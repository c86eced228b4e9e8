"""A patch fails loudly when its target has moved, and always puts it back."""

import re

import pytest
import tiny
import torch
import transformers
from support import estimate
from transformers.models.mamba2 import modeling_mamba2

from fitcheck.spec.errors import Unsupported
from fitcheck.trace import rules
from fitcheck.trace.standins import state_space
from fitcheck.workload import patches

NAMES = [
    f"{owner}.{name}"
    for owner, names in patches.TARGETS.items()
    for name in names.split()
    if owner != patches.ANY_MODEL
]


def test_the_installed_libraries_have_every_target_and_a_failed_trace_restores_each(monkeypatch):
    before = [patches.current(name) for name in NAMES]
    monkeypatch.setattr("fitcheck.workload.loops.trainer.Loop.step", lambda _: 1 / 0)
    with pytest.raises(Unsupported, match="ZeroDivisionError"):
        estimate(tiny.model(), loop="trainer", flash_attn=True, parallel="fsdp2", num_gpus=2, offload="all")
    assert [patches.current(name) for name in NAMES] == before
    assert not hasattr(torch, "meta")


def test_a_missing_target_names_the_library_and_its_version(monkeypatch):
    monkeypatch.delattr(torch.utils.checkpoint, "_infer_device_type")
    with pytest.raises(Unsupported, match=re.escape(f"torch {torch.__version__} has no torch.utils.checkpoint._infer")):
        estimate(tiny.model(), seq_len=17)
    assert not hasattr(torch.utils.checkpoint, "_infer_device_type")


def test_nothing_foreign_is_replaced_outside_the_table():
    with pytest.raises(KeyError, match="not in the patch table"):
        patches.patch("torch.zeros", None)
    with pytest.raises(AttributeError, match="patch table"):
        patches.swap(torch, "zeros", None)


def test_a_state_space_function_is_found_under_any_name(monkeypatch):
    monkeypatch.setattr(modeling_mamba2, "renamed", modeling_mamba2.mamba2_chunk_scan, raising=False)
    declared = modeling_mamba2.renamed
    with state_space.installed(None, [modeling_mamba2]):
        assert modeling_mamba2.renamed is not declared
    assert modeling_mamba2.renamed is declared


def test_a_kernel_without_a_stand_in_is_refused(monkeypatch):
    monkeypatch.delitem(state_space.STAND_INS, "selective_scan_fn")
    with pytest.raises(Unsupported, match=f"transformers {transformers.__version__} .*selective_scan_fn"):
        estimate(tiny.model("mamba"), fused_kernels=True, seq_len=16)


def test_a_rule_is_checked_when_it_is_registered():
    with pytest.raises(Unsupported, match=r"has no operator aten\.softmax_backwards"):
        rules.scratch("aten.softmax_backwards")(list)
    with pytest.raises(Unsupported, match=r"has no operator aten\.softmax\.long"):
        rules.composite("softmax.long")(list)
    with pytest.raises(ValueError, match="has a rule already"):
        rules.scratch("aten.sort")(list)
