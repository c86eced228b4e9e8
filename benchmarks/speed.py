"""Times fitcheck beside fitcheck-llm, the bare imports and torch's MemTracker, and prints a Markdown table.

    python benchmarks/speed.py PEER

PEER is the `fitcheck` program of fitcheck-llm, in an environment of its own. Each pair runs in turns, and a time is
the median of its rounds, so a ratio holds on a machine whose speed drifts.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from fitcheck.sources.files import write_atomically
from fitcheck.sources.models import find_model

OURS = str(Path(sys.executable).with_name("fitcheck"))
LIBRARIES = "import torch, transformers, peft"
LLAMA = "meta-llama/Llama-3.1-8B"


def run(command: list[str]) -> tuple[float, float]:
    """Seconds, and the most MiB of RAM."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1, 3):
        sys.exit(f"error: {' '.join(command)} gave no answer.")
    return time.perf_counter() - start, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1024)


def row(name: str, ours: list[list[str]], beside: str, theirs: list[str]) -> None:
    """A round for each of our commands."""
    rounds = [(*run(command), run(theirs)[0]) for command in ours]
    seconds, ram_mib, other = (median(column) for column in zip(*rounds, strict=True))
    print(f"| {name} | {seconds:.2f} s | {ram_mib:,.0f} MiB | {beside} | {other:.2f} s | {seconds / other:.2f}× |")


def estimate(model: str, options: str = "") -> list[str]:
    return [OURS, "estimate", model, "--gpu", "4090", "--qlora", *options.split()]


def put_in_the_hub_cache(folder: Path) -> None:
    """Both programs then read the same config from the same place, with no network."""
    repo, commit, config = folder / f"models--{LLAMA.replace('/', '--')}", "0" * 40, find_model(LLAMA).config
    write_atomically(repo / "snapshots" / commit / "config.json", json.dumps(config))
    write_atomically(repo / "refs" / "main", commit)


def without_torch(peer: list[str]) -> None:
    for size in (2, 16):
        run(estimate(LLAMA, f"--batch-size {size}"))
    run(estimate(LLAMA, "--batch-size 2 --seq-len 8192"))
    cases = {
        "a repeated question": [estimate(LLAMA, "--batch-size 2")] * 11,
        "`--engine formula`": [estimate(LLAMA, "--engine formula")] * 11,
        "`--help`": [[OURS, "--help"]] * 11,
        "another batch": [estimate(LLAMA, f"--batch-size {size}") for size in range(3, 14)],
        "another length": [estimate(LLAMA, f"--batch-size 2 --seq-len {512 * it}") for it in range(5, 16)],
        "another GPU": [
            estimate(LLAMA, f"--batch-size 2 --gpu {gpu}") for gpu in ("l4", "l40", "l40s", "4080", "4070")
        ],
    }
    for name, commands in cases.items():
        row(name, commands, "fitcheck-llm", peer)


def new_questions() -> None:
    def python(statement: str) -> list[str]:
        return [sys.executable, "-c", f"{LIBRARIES}; {statement}"]

    qlora = estimate("Qwen/Qwen2.5-7B-Instruct", "--no-cache")
    row("a new question, 7B QLoRA", [qlora] * 5, "imports, with bitsandbytes", python("import bitsandbytes"))
    for size, model, class_name in (
        ("8B", LLAMA, "LlamaForCausalLM"),
        ("405B", "meta-llama/Llama-3.1-405B", "LlamaForCausalLM"),
        ("235B MoE", "Qwen/Qwen3-235B-A22B", "Qwen3MoeForCausalLM"),
    ):
        imports = python(f"transformers.{class_name}")
        row(f"a new question, {size}", [estimate(model, "--no-cache")] * 5, "imports, with its class", imports)
    sharded = [OURS, "estimate", "meta-llama/Llama-3.1-405B", "--no-lora", "--grad-checkpoint", "--parallel", "fsdp2"]
    many, few = ([*sharded, "--gpu", "h100", "--no-cache", "--num-gpus", count] for count in ("512", "8"))
    row("405B on 512 GPUs", [many] * 3, "on 8 GPUs", few)


def against_memtracker() -> None:
    """Three steps of full fine-tuning on both sides, from building the model on, after a warm-up."""
    import torch
    import transformers
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    from fitcheck.replay.unfold import unfold
    from fitcheck.spec.job import Job
    from fitcheck.spec.target import Target
    from fitcheck.trace.tracer import trace
    from fitcheck.workload.step import TRAINING_STEPS

    model, job = find_model(LLAMA), Job.of(no_lora=True, master_weights=False)

    lengths = itertools.count(job.seq_len, 128)

    def ours() -> None:
        """At a new length each time, so that no shape is remembered from the round before."""
        unfold(trace(model, job.but(seq_len=next(lengths)), Target("cuda", (9, 0))))

    def theirs(**changes: int) -> None:
        config = transformers.AutoConfig.for_model(**model.config | changes, use_cache=False)
        with FakeTensorMode():
            built = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            optimizer, ids = torch.optim.AdamW(built.parameters(), foreach=True), torch.zeros(1, job.seq_len).long()
            tracker = MemTracker()
            tracker.track_external(built, optimizer)
            with tracker:
                for _ in range(TRAINING_STEPS):
                    optimizer.zero_grad()
                    built(input_ids=ids, labels=ids).loss.backward()
                    optimizer.step()
                    tracker.reset_mod_stats()

    def timed(function) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    ours()
    theirs(num_hidden_layers=1)
    seconds, other = median(timed(ours) for _ in range(5)), timed(theirs)
    print(f"| the trace alone, 8B | {seconds:.2f} s | | MemTracker | {other:.2f} s | 1/{other / seconds:.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FITCHECK_CACHE_DIR=f"{folder}/cache", FITCHECK_CONFIG_DIR=folder)
        os.environ.update(HF_HUB_CACHE=folder, HF_HUB_OFFLINE="1")
        put_in_the_hub_cache(Path(folder))
        print("| question | time | RAM | beside | its time | ratio |\n|---|--:|--:|---|--:|--:|")
        without_torch([sys.argv[1], LLAMA, "--gpu", "4090", "--qlora"])
        new_questions()
        against_memtracker()
