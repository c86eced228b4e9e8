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
from fitcheck.report.text import flags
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

# transformers itself cannot run these default configs: they leave out figures that every checkpoint gives.
_INDEXER = {f"indexer_{name}": size for name, size in {"n_heads": 4, "kv_heads": 1, "head_dim": 256}.items()}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
MISSING_FIGURES = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 10_000.0}}},
    "dbrx": {"attn_config": {"rope_theta": 10_000.0, "clip_qkv": 8}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_v2": {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1},
    "dots1": {"n_shared_experts": 2, "n_routed_experts": 128, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
}
# Their own code mixes dtypes in 16 bits.
ONLY_WITH = {"xlnet": {"precision": "fp32"}, "xlstm": {"precision": "fp32"}}


def completed(config: dict, figures: dict) -> dict:
    return config | {key: config[key] | it if key.endswith("_config") else it for key, it in figures.items()}


def reason(model_type: str, check_folds: bool) -> str | None:
    """Why the type does not trace, or None."""
    try:
        with quiet():
            config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    except Exception as error:
        return f"it has no default config: {first_line(error)}"
    config, job = completed(config, MISSING_FIGURES.get(model_type, {})), JOB.but(**ONLY_WITH.get(model_type, {}))
    model = Model(id="it", origin="default config", config=config | {"model_type": model_type})
    try:
        tape = trace(model, job, TARGET)
    except FitcheckError as error:
        return str(error)
    if check_folds and tape.fold:
        folded, plain = replay(unfold(tape)), replay(trace(model, job, TARGET, fold=False))
        if (folded.peak.peak_allocated, folded.peak_reserved) != (plain.peak.peak_allocated, plain.peak_reserved):
            return f"folded {folded.peak.peak_allocated} bytes, plain {plain.peak.peak_allocated}"
    return None


def write_page(reasons: dict[str, str | None]) -> None:
    traced = [name for name, why in reasons.items() if why is None]
    rows = [
        f"| `{name}` | {textwrap.shorten(why, 200, placeholder=' …').replace('|', '/')} |"
        for name, why in reasons.items()
        if why
    ]
    helped = [name for name in traced if name in MISSING_FIGURES]
    paragraphs = [
        f"{len(traced)} of {len(reasons)} model types ({len(traced) / len(reasons):.1%}) trace a LoRA step. "
        f"{len(traced) - len(helped)} ({(len(traced) - len(helped)) / len(reasons):.1%}) do so from their default "
        "config as it stands. The default configs of those marked † leave out figures without which transformers "
        "itself cannot run them, such as the number of experts; the sweep fills these in. "
        + ", ".join(f"`{name}` needs `{flags(options)}`" for name, options in ONLY_WITH.items())
        + ".",
        ", ".join(f"`{name}`{'†' * (name in helped)}" for name in traced),
    ]
    generated = [
        MARKER,
        f"## Causal language models in transformers {transformers.__version__}",
        *(textwrap.fill(text, 120, break_on_hyphens=False) for text in paragraphs),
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
