"""Estimates every published example recipe whose model is in the catalogue.

    python benchmarks/recipes.py FOLDER...

The folders are checkouts of Axolotl's examples/, LLaMA-Factory's examples/ or torchtune's recipes/configs/.
"""

import sys
from collections import Counter
from pathlib import Path

from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.sources.models import from_catalogue
from fitcheck.sources.recipes import combine, read_recipes
from fitcheck.spec.errors import FitcheckError


def outcome(path: Path) -> tuple[str, str]:
    try:
        readings = read_recipes([path])
    except FitcheckError as error:
        return "not a supervised recipe", str(error)
    model = from_catalogue(readings[0].model or "")
    if model is None:
        return "model not at hand", str(readings[0].model)
    try:
        answer = Estimator(model).estimate(combine(readings, {"gpu": "h100"}, model), detail=False)
    except FitcheckError as error:
        return "refused", str(error)
    return "answered", f"{answer.verdict} {answer.predicted.process_mib:,.0f} MiB"


if __name__ == "__main__":
    counts = Counter()
    for path in sorted(path for folder in sys.argv[1:] for path in Path(folder).rglob("*.y*ml")):
        kind, detail = outcome(path)
        counts[kind] += 1
        print(f"{kind}: {path}: {detail}", flush=True)
    print(dict(counts))
