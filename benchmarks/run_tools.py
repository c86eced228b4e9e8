"""Runs other people's tools, unchanged, under `fitcheck run`, and rewrites the table of docs/tools.md.

    python benchmarks/run_tools.py FOLDER [NAME...]

Each tool is installed with uv into an environment of its own in FOLDER, which takes about 15 GB. It needs the network,
for those packages and for a tokenizer. With NAMEs, only those rows are run again.
"""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "tools.md"
HEADING = "| tool | releases | command, on an A100 80GB | result | seconds |\n|---|---|---|---|--:|\n"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TORCH = "torch==2.14.1 torchvision==0.29.1"
ENVIRONMENTS = {
    "axolotl": "axolotl==0.19.0",
    "llamafactory": f"llamafactory==0.9.5 bitsandbytes {TORCH}",
    "swift": f"ms-swift==4.6.0 bitsandbytes {TORCH}",
    "unsloth": f"unsloth==2026.10.9 {TORCH}",
    "trl": f"trl==1.20.0 peft {TORCH}",
    "sentence-transformers": f"sentence-transformers[train]==6.3.0 {TORCH}",
    "diffusers": f"diffusers==0.43.0 peft {TORCH}",
    "lightning": f"lightning==2.6.6 {TORCH}",
    "torch": f"numpy {TORCH}",
    "accelerate": f"accelerate==1.16.0 transformers==5.27.1 {TORCH}",
    "deepspeed": f"deepspeed==0.20.3 trl==1.20.0 peft {TORCH}",
    "vllm": "vllm==0.35.0",
}


class Tool(NamedTuple):
    name: str
    environment: str
    command: str
    cards: int = 1


SFT = f"--model_name_or_path {MODEL} --dataset_name data --dataset_text_field output --output_dir out"
TOOLS = [
    Tool("Axolotl", "axolotl", "axolotl train axolotl.yaml", 2),
    Tool("LLaMA-Factory", "llamafactory", "llamafactory-cli train llamafactory.yaml", 2),
    Tool(
        "ms-swift",
        "swift",
        f"swift sft --model {MODEL} --use_hf true --model_type llama --template default --dataset alpaca.json",
    ),
    Tool("Unsloth", "unsloth", "python unsloth_sft.py"),
    Tool("TRL's command", "trl", f"trl sft {SFT}", 8),
    Tool("TRL GRPO", "trl", "python trl_trainers.py grpo"),
    Tool("TRL KTO", "trl", "python trl_trainers.py kto"),
    Tool("TRL reward", "trl", "python trl_trainers.py reward"),
    Tool("DeepSpeed's launcher", "deepspeed", f"deepspeed --module trl.scripts.sft {SFT} --deepspeed zero3.json", 512),
    Tool("sentence-transformers", "sentence-transformers", "python embeddings.py"),
    Tool("diffusers LoRA", "diffusers", "accelerate launch diffusion_lora.py"),
    Tool("Lightning", "lightning", "python lightning_mlp.py", 2),
    Tool("torch.compile", "torch", "python compiled.py"),
    Tool("tensor parallelism", "accelerate", "accelerate launch parallel.py tp", 4),
    Tool("context parallelism", "accelerate", "accelerate launch parallel.py cp", 4),
    Tool("vLLM", "vllm", f"vllm serve {MODEL} --host 127.0.0.1"),
]


def installed(folder: Path, name: str) -> Path:
    """The environment's bin folder."""
    environment = folder / name
    if not (environment / "ready").exists():
        subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", "3.11", environment], check=True)
        packages = ENVIRONMENTS[name].split()
        subprocess.run(
            ["uv", "pip", "install", "--quiet", "--python", environment / "bin/python", *packages], check=True
        )
        (environment / "ready").touch()
    return environment / "bin"


def prepare(work: Path) -> None:
    """The scripts, and made-up instructions of many lengths."""
    shutil.copytree(HERE / "tools", work, dirs_exist_ok=True)
    seeded = random.Random(0)
    rows = [
        {"instruction": "Count. " * seeded.randint(5, 40), "input": "", "output": "one two " * seeded.randint(10, 300)}
        for _ in range(400)
    ]
    (work / "data").mkdir(exist_ok=True)
    for name in ("alpaca.json", "data/train.json"):
        (work / name).write_text(json.dumps(rows))


def row(tool: Tool, programs: Path, work: Path) -> str:
    options = ["--json", "--gpu", "a100-80", *(["--num-gpus", str(tool.cards)] if tool.cards > 1 else [])]
    command = [sys.executable, "-m", "fitcheck", "run", *options, "--", *shlex.split(tool.command)]
    variables = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    start = time.monotonic()
    answer = json.loads(subprocess.run(command, cwd=work, env=variables, stdout=subprocess.PIPE).stdout)
    if "error" in answer:
        releases, result = ENVIRONMENTS[tool.environment].split()[0], f"does not run: {answer['error']['message']}"
    else:
        versions = answer["run"]["versions"]
        shown = dict.fromkeys([tool.environment.replace("-", "_"), "transformers", "torch"])
        releases = ", ".join(f"{name} {versions[name].partition('+')[0]}" for name in shown if name in versions)
        result = f"{answer['verdict']}, {answer['predicted']['process_mib']:,.0f} MiB"
        result += f" on each of {answer['run']['num_gpus']}" if answer["run"]["num_gpus"] > 1 else ""
    shown_command = " ".join(tool.command.split()[:4]) + (" …" if len(tool.command.split()) > 4 else "")
    cells = [tool.name, releases, f"`{shown_command}`", result.replace("|", "/"), f"{time.monotonic() - start:.0f}"]
    return f"| {' | '.join(cells)} |\n"


def write(line: str) -> None:
    text, _, table = PAGE.read_text("utf-8").partition(HEADING)
    rows = {old.split(" | ")[0][2:]: old for old in [*table.splitlines(keepends=True), line]}
    PAGE.write_text(text + HEADING + "".join(rows[tool.name] for tool in TOOLS if tool.name in rows), "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        for tool in TOOLS:
            if tool.name in sys.argv[2:] or not sys.argv[2:]:
                line = row(tool, installed(Path(sys.argv[1]).resolve(), tool.environment), Path(scratch))
                print(line, end="", flush=True)
                write(line)
