"""What the worker does once, so that no question has to. It reads nothing of the user's."""

import gc
import os
from importlib import import_module

_MODULES = (
    "cli.main", "cli.estimate", "cli.plan", "cli.infer", "cli.diagnose",
    "analysis.request", "analysis.estimate.estimator", "analysis.estimate.traced", "analysis.estimate.closed_form",
    "analysis.search.advice", "analysis.search.plan",
    "report.estimate", "report.advice", "report.plan", "sources.recipes.recipe",
)  # fmt: skip
_TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": 64,
}


def preload() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = "1"  # A fork would wait for ever for the threads of OpenMP's pool.
    gc.disable()
    for name in _MODULES:
        import_module(f"fitcheck.{name}")
    _trace_a_tiny_model()
    gc.collect()
    gc.freeze()  # A fork's collector then leaves these pages alone, and they stay shared.


def _trace_a_tiny_model() -> None:
    """The libraries import much of themselves only at first use."""
    from fitcheck.spec.estimate import Estimate
    from fitcheck.spec.job import Job
    from fitcheck.spec.model import Model
    from fitcheck.spec.target import Target
    from fitcheck.trace.tracer import trace

    model = Model(id="tiny", origin="worker", config=_TINY_LLAMA)
    for job in (Job.of(seq_len=8, qlora=True), Job.of(seq_len=8, no_lora=True, parallel="fsdp2", num_gpus=2)):
        trace(model, job, Target("cuda", (8, 0)))
    Estimate.model_rebuild()
