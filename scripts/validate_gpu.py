"""Measures a matrix of jobs on this machine's GPU, with random weights and no network, then compares the runs.

    python scripts/validate_gpu.py FOLDER [OPTION...]

Further options go to every `fitcheck measure`, such as --device cuda:1. Each job has a process of its own, and so a
fresh allocator. All fit a 16 GB card. The most telling come first, as those past the time limit are skipped.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

MEASURING_SECONDS = 480
"""What is left of ten minutes is for the comparison."""

FITCHECK = [sys.executable, "-m", "fitcheck"]
SMALL, QWEN = "HuggingFaceTB/SmolLM2-360M", "Qwen/Qwen3-0.6B"
MATRIX = [
    f"{SMALL} --batch-size 2",
    f"{SMALL} --no-lora",
    f"{QWEN} --grad-checkpoint --batch-size 2",
    f"{SMALL} --quant nf4 --double-quant --grad-checkpoint",
    f"{SMALL} --no-lora --precision fp32 --loop trainer --autocast {{half}} --grad-accum 2 --eval-batch-size 2",
    f"{SMALL} --attn-impl eager",
    f"{QWEN} --flash-attn",
    f"{SMALL} --padded --lora-dropout 0.05 --lora-targets all-linear",
    f"{SMALL} --alloc-conf expandable_segments:True --batch-size 2",
    f"{QWEN} --infer --batch-size 4",
    "google/gemma-2-2b --grad-checkpoint",
    f"{SMALL} --loop sft --autocast {{half}}",
    f"{SMALL} --loop dpo --grad-checkpoint",
    f"{SMALL} --quant int8",
    f"{SMALL} --no-lora --optimizer adam8bit",
    f"{SMALL} --no-lora --optimizer adafactor",
    f"{SMALL} --dora --grad-checkpoint",
    "google-bert/bert-base-uncased --no-lora --seq-len 512 --batch-size 8",
    "Qwen/Qwen3.5-0.8B --seq-len 512 --grad-checkpoint",
    f"{SMALL} --offload-activations",
]


def half() -> str:
    """The 16-bit dtype that the card runs well. Asked in another process, so that this one holds no CUDA context."""
    question = "import torch; print(torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0))"
    return "fp16" if subprocess.check_output([sys.executable, "-c", question], text=True).strip() == "True" else "bf16"


def measure(job: str, folder: Path, defaults: list[str], extra: list[str], seconds: float) -> str:
    """What became of the job. Of an option that is given twice, the later wins."""
    out = folder / (re.sub(r"\W+", "-", job.partition("/")[2]).lower() + ".json")
    command = [*FITCHECK, "measure", *defaults, *job.split(), *extra, "--random-weights", "--no-predict", "--out", out]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "skipped: out of time"
    if "there is no GPU" in done.stderr:
        print(done.stderr.strip(), file=sys.stderr)
        sys.exit(2)
    why = (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1].removeprefix("error: ")
    return {0: "measured", 1: "out of memory"}.get(done.returncode, f"skipped: {why}")


if __name__ == "__main__":
    folder, deadline, dtype = Path(sys.argv[1]), time.monotonic() + MEASURING_SECONDS, half()
    for job in (line.format(half=dtype) for line in MATRIX):
        left = deadline - time.monotonic()
        defaults = ["--precision", dtype, "--seq-len", "1024"]
        outcome = measure(job, folder, defaults, sys.argv[2:], left) if left > 0 else "skipped: out of time"
        print(f"{job}: {outcome}", flush=True)
    sys.exit(subprocess.call([*FITCHECK, "compare", folder]))
