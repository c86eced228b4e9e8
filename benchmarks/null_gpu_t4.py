"""Sets the null GPU against runs that were measured on a real Tesla T4.

    python benchmarks/null_gpu_t4.py FOLDER [SET...]

The folder holds t4-lora.json and t4-qlora.json, whose cases each have a model, its options and the measured figures.
This Python needs torch's CUDA build. The runs show the allocator of torch up to 2.11, so only such a release can match
their reserved memory.
"""

import io
import json
import multiprocessing
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

from fitcheck.analysis.null_card import null_card
from fitcheck.cli.main import run
from fitcheck.nullgpu import library
from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.places import null_gpu_folder
from fitcheck.sources.versions import library_versions

SETS = ("t4-lora", "t4-qlora")
FIGURES = {"allocated": "peak_allocated_mib", "reserved": "peak_reserved_mib"}


def import_once() -> None:
    """Imports cost more than a case does. bitsandbytes is left to the forks, since importing it starts CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    library.load(null_gpu_folder())
    library.pose(null_card(find_gpu("t4")))

    for name in ("transformers.models.llama.modeling_llama", "peft"):
        import_module(name)


def measure(case: dict[str, Any]) -> dict[str, Any]:
    """What the command prints as JSON."""
    options = [*shlex.split(case["args"]), "--device", "null", "--gpu", "t4", "--no-predict", "--json"]
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as remarks:
        code = run(["measure", case["model"], *options])
    if code:
        sys.exit(f"{case['id']}: exit {code}\n{remarks.getvalue()}")
    return json.loads(printed.getvalue())


def errors_pct(case: dict[str, Any]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        answer = fork.submit(measure, case).result()
    return {name: 100 * (answer["measured"][field] / case["measured"][field] - 1) for name, field in FIGURES.items()}


def summary(path: Path) -> str:
    """Prints a line for each case on the way."""
    rows = []
    for case in json.loads(path.read_text("utf-8"))["cases"]:
        rows.append(errors_pct(case))
        print(f"  {case['id']}:", ", ".join(f"{name} {error:+.3f}%" for name, error in rows[-1].items()), flush=True)
    sizes = {name: [abs(row[name]) for row in rows] for name in FIGURES}
    parts = [f"{name} mean {fmean(errors):.3f}% worst {max(errors):.3f}%" for name, errors in sizes.items()]
    return f"{path.stem}, {len(rows)} runs, torch {library_versions()['torch']}: {'; '.join(parts)}"


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder, *names = sys.argv[1:]
    import_once()
    print("\n".join([summary(Path(folder, f"{name}.json")) for name in names or SETS]))
