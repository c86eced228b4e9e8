"""Checks all three ways to a figure on this machine's GPU, with no network and within ten minutes.

    python scripts/validate_gpu.py FOLDER [--only TEXT]

Each check runs on the card and on the null GPU, and a job is estimated too. The card takes one at a time, each in a
process of its own, while the null GPU works beside it. All fit a 16 GB card. What only a card can tell comes first,
as the checks past the time limit are skipped. The run files stay in FOLDER/card and FOLDER/null.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SECONDS = 540
"""What is left of ten minutes is for starting and for the table."""
CORES_FOR_EACH_PROCESS = 2
ROOT = Path(__file__).resolve().parent.parent
FITCHECK = [sys.executable, "-m", "fitcheck"]
SMALL, QWEN = "HuggingFaceTB/SmolLM2-360M", "Qwen/Qwen3-0.6B"
SCRIPTS = {
    "the allocator's ties, and the bare context": "scripts/validation/ties.py",
    "cuDNN's convolutions and LSTM": "scripts/validation/convolutions.py",
    "cuDNN's attention": "scripts/validation/attention.py",
    "NCCL": "-m torch.distributed.run --standalone --nproc-per-node {ranks} scripts/validation/collectives.py",
    "Trainer with QLoRA": f"examples/train_lora.py {SMALL}",
}
JOBS = [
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
ASK_THE_CARD = """
import json
from torch import cuda
print(json.dumps(cuda.is_available() and [cuda.get_device_name(), cuda.get_device_capability(), cuda.device_count()]))
"""


class Check(NamedTuple):
    title: str
    on_the_card: list[str]
    on_the_null_gpu: list[str]


def checks() -> list[Check]:
    """The card is asked in another process, so that this one holds no CUDA context."""
    card = json.loads(subprocess.check_output([sys.executable, "-c", ASK_THE_CARD]))
    if not card:
        print("error: this Python's torch finds no GPU. Run this on a machine with one.", file=sys.stderr)
        sys.exit(2)
    name, capability, count = card
    half, ranks = "bf16" if capability >= [8, 0] else "fp16", min(count, 2)
    found = []
    for title, script in SCRIPTS.items():
        command = ["--", sys.executable, *script.format(ranks=ranks).split()]
        found.append(Check(title, ["run", "--device", "cuda", *command], ["run", "--gpu", name, *command]))
    for job in (line.format(half=half) for line in JOBS):
        # Of an option that is given twice, the later wins.
        words = ["measure", "--precision", half, "--seq-len", "1024", *job.split()]
        null = [*words, "--device", "null", "--gpu", name, "--no-predict"]
        found.append(Check(job.partition("/")[2], [*words, "--random-weights"], null))
    return found


def run_file(words: list[str], title: str, folder: Path, deadline: float) -> dict | str:
    """What the command wrote, or why it wrote nothing."""
    path = folder / (re.sub(r"\W+", "-", title).strip("-").lower() + ".json")
    path.unlink(missing_ok=True)
    if time.monotonic() >= deadline:
        return "out of time"
    command = [*FITCHECK, words[0], "--out", str(path), *words[1:]]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            remarks = process.communicate(timeout=deadline - time.monotonic())[1]
        except subprocess.TimeoutExpired:
            process.terminate()  # Killing `run` would leave the command that it started.
            return "out of time"
    if path.exists():
        return json.loads(path.read_text())
    return (remarks.strip().splitlines() or [f"exit {process.returncode}"])[-1].removeprefix("error: ")


def errors(figures: dict, measured: dict) -> str:
    names = ("peak_allocated_mib", "peak_reserved_mib")
    return ", ".join(f"{figures[name] / measured[name] - 1:+.2%}" for name in names)


def row(title: str, card: dict | str, null: dict | str) -> str:
    if isinstance(card, str):
        return f"| {title} | skipped: {card} | | | |"
    measured = card["measured"]
    if measured["oom"]:
        return f"| {title} | out of memory | | | |"
    cells = [
        title,
        f"{measured['peak_allocated_mib']:,.0f}, {measured['peak_reserved_mib']:,.0f}",
        f"{measured['cuda_context_mib']:,.0f}",
        errors(card["predicted"], measured) if card["job"] and card["predicted"] else "",
    ]
    if isinstance(null, str):
        cells.append(f"skipped: {null}")
    else:
        cells.append("out of memory" if null["measured"]["oom"] else errors(null["measured"], measured))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", metavar="TEXT", help="the checks whose title has this")
    options = parser.parse_args()
    deadline, folder = time.monotonic() + SECONDS, options.folder.resolve()
    chosen = [check for check in checks() if options.only in check.title]
    print("Each pair is of the allocated and the reserved peak.\n")
    print("| check | card, MiB | context, MiB | estimate's error | null GPU's error |\n|---|--:|--:|--:|--:|")
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // CORES_FOR_EACH_PROCESS - 1)) as pool:
        nulls = [
            pool.submit(run_file, check.on_the_null_gpu, check.title, folder / "null", deadline) for check in chosen
        ]
        for check, null in zip(chosen, nulls, strict=True):
            card = run_file(check.on_the_card, check.title, folder / "card", deadline)
            print(row(check.title, card, null.result()), flush=True)


if __name__ == "__main__":
    main()
