"""Traces every causal-LM model type of the installed transformers from its default config, and writes docs/models.md.

    python benchmarks/sweep.py [--check-folds] [MODEL_TYPE...]

With model types, it only prints. --check-folds also traces every layer, and compares the tapes.
"""

import gc
import json
import sys
import textwrap
import time
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fitcheck.replay.player import replay
from fitcheck.replay.unfold import unfold
from fitcheck.sources.gpus import find_gpu
from fitcheck.spec.errors import FitcheckError, first_line
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.target import Target
from fitcheck.trace.tracer import trace
from fitcheck.workload.libraries import quiet

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
MARKER = "<!-- Below this line, `make sweep` writes the page. -->"
JOB, TARGET = Job.of(seq_len=128, task="causal-lm"), Target.of(find_gpu("h100"))


def reason(model_type: str, check_folds: bool) -> str | None:
    """Why the type does not trace, or None."""
    try:
        with quiet():
            config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    except Exception as error:
        return f"it has no default config: {first_line(error)}"
    model = Model(id="it", origin="default config", config=config | {"model_type": model_type})
    try:
        tape = trace(model, JOB, TARGET)
    except FitcheckError as error:
        return str(error)
    if check_folds and tape.fold:
        folded, plain = replay(unfold(tape)), replay(trace(model, JOB, TARGET, fold=False))
        if (folded.peak.peak_allocated, folded.peak_reserved) != (plain.peak.peak_allocated, plain.peak_reserved):
            return f"folded {folded.peak.peak_allocated} bytes, plain {plain.peak.peak_allocated}"
    return None


def write_page(reasons: dict[str, str | None]) -> None:
    traced = [name for name, why in reasons.items() if why is None]
    rows = [f"| `{name}` | {why[:220].replace('|', '/')} |" for name, why in reasons.items() if why]
    generated = [
        MARKER,
        f"## Causal language models in transformers {transformers.__version__}",
        (
            f"{len(traced)} of {len(reasons)} model types ({len(traced) / len(reasons):.1%}) trace a LoRA step from "
            "their default config."
        ),
        textwrap.fill(", ".join(f"`{name}`" for name in traced), 120, break_on_hyphens=False),
        "\n".join(["| does not trace | why |", "|---|---|", *rows]),
    ]
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + "\n\n".join(generated) + "\n")


if __name__ == "__main__":
    gc.disable()
    chosen = [word for word in sys.argv[1:] if not word.startswith("--")]
    reasons = {}
    for name in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        start = time.perf_counter()
        reasons[name] = reason(name, "--check-folds" in sys.argv)
        print(f"{name} ({time.perf_counter() - start:.1f} s): {reasons[name] or 'traces'}", flush=True)
    if not chosen:
        write_page(reasons)
