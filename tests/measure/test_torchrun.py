"""Real two-process runs on gloo, against the prediction for one rank."""

import json
import subprocess
import sys

import pytest
import tiny


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_two_ranks(parallel, tmp_path):
    model = tiny.saved(tmp_path / "model", num_hidden_layers=8)
    job = "--no-lora --precision fp32 --seq-len 128 --batch-size 4 --device cpu --random-weights --json"
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launch, "--nproc-per-node", "2", "-m", "fitcheck", "measure", model, "--parallel", parallel]
    done = subprocess.run([*command, *job.split()], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    assert (len(run["ranks"]), run["job"]["num_gpus"]) == (2, 2)
    assert run["measured"]["peak_allocated_mib"] == max(rank["peak_allocated_mib"] for rank in run["ranks"])
    assert abs(run["error_pct"]["tensors"]) < 3
