"""Reads every published example recipe, and counts what is not understood.

    python benchmarks/recipes.py FOLDER...

The folders are checkouts of Axolotl's examples/, LLaMA-Factory's examples/ or torchtune's recipes/configs/. Nothing is
traced, and one model stands in for all, so it needs no network.
"""

import sys
from collections import Counter
from pathlib import Path

from fitcheck.analysis.request import resolve
from fitcheck.sources.recipes.reach import UNKNOWN
from fitcheck.spec.errors import FitcheckError


def outcome(path: Path) -> tuple[str, str]:
    try:
        request = resolve("Qwen/Qwen3-0.6B", {"gpu": "h100"}, [path])
    except FitcheckError as error:
        return "refused", str(error)
    reaches = [reach for reading in request.recipes for reach in reading.unmodelled.values()]
    if UNKNOWN in reaches:
        return "has a key that is not known", " ".join(request.warnings)
    if request.warnings:
        return "has a key that is not modelled", " ".join(request.warnings)
    return "read with no warning", request.job.summary()


if __name__ == "__main__":
    counts = Counter()
    for path in sorted(path for folder in sys.argv[1:] for path in Path(folder).rglob("*.y*ml")):
        kind, detail = outcome(path)
        counts[kind] += 1
        print(f"{kind}: {path}: {detail}", flush=True)
    print(dict(counts))
