import json

import pytest
import torch
from support import program

from fitcheck.measure.probes import CudaProbe

pytestmark = pytest.mark.cuda


def test_the_probe_sees_a_peak_once():
    probe = CudaProbe(0)
    with probe.watching():
        before = probe.read().allocated
        torch.empty(64 << 20, dtype=torch.uint8, device=probe.device)
        assert [probe.read().peak_allocated - before for _ in range(2)] == [64 << 20, 0]


@pytest.mark.parametrize(
    "options", ["", "--no-lora --grad-checkpoint", "--quant nf4", "--loop trainer --autocast fp16"]
)
def test_the_prediction(options):
    job = ["--random-weights", "--precision", "fp16", "--seq-len", "512", "--json", *options.split()]
    done = program("measure", "HuggingFaceTB/SmolLM2-360M", *job)
    assert done.returncode == 0, done.stderr
    assert abs(json.loads(done.stdout)["error_pct"]["tensors"]) < 1


def test_a_real_failure():
    job = "--random-weights --precision fp16 --batch-size 4096 --json"
    done = program("measure", "HuggingFaceTB/SmolLM2-360M", *job.split())
    assert (done.returncode, json.loads(done.stdout)["measured"]["oom"]["phase"]) == (1, "forward")
