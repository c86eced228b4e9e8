"""A trace and its caller leave each other alone."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import tiny
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fitcheck.sources.gpus import find_gpu
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.job import Job
from fitcheck.spec.target import Target
from fitcheck.trace.tracer import trace
from fitcheck.workload.training import Workload

MODEL = tiny.model()


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def cuda_autocast():
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


SETTINGS = {
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "dtype": lambda: default_dtype(torch.float64),
    "device": lambda: torch.device("meta"),
    "cpu autocast": lambda: torch.autocast("cpu"),
    "cuda autocast": cuda_autocast,
}


def state():
    return (
        torch.backends.cuda.flash_sdp_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.tensor,
        torch.cuda.is_available,
        torch.autocast.__init__,
        torch.nn.Module._call_impl,
        sys.stdout,
        logging.root.manager.disable,
    )


def traced(**options):
    return trace(MODEL, Job.of(seq_len=256, **options), Target.of(find_gpu("a100-80")))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_caller_s_setting_changes_no_tape_and_is_kept(setting):
    plain = traced(precision="fp32")
    with SETTINGS[setting]():
        before = state()
        assert traced(precision="fp32") == plain
        assert state() == before


def test_all_is_put_back_after_an_error(monkeypatch):
    monkeypatch.setattr(Workload, "load", lambda *_: 1 / 0)
    with default_dtype(torch.float64):
        before = state()
        with pytest.raises(Unsupported, match="ZeroDivisionError"):
            traced()
        assert state() == before


def test_threads_take_turns():
    before, ranks = state(), [4, 8, 16, 32]
    with ThreadPoolExecutor(len(ranks)) as pool:
        at_once = list(pool.map(lambda rank: traced(lora_r=rank), ranks))
    assert state() == before
    assert at_once == [traced(lora_r=rank) for rank in ranks]
