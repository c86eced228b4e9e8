"""What the tests of several cards share."""

from unittest import mock

import tiny

with mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)):  # Asking would start CUDA.
    import deepspeed  # noqa: F401 - here once, or every fork would import it

MODEL = tiny.model(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=3,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=128,
    vocab_size=16_000,
)
ALLOCATED, RESERVED = 0.02, 0.06
FULL = {"no_lora": True}
_SMALL_BUCKETS = {
    "zero_reduce_bucket": 20_000_000,
    "zero_prefetch_bucket": 5_000_000,
    "zero_max_live": 40_000_000,
    "zero_max_reuse": 40_000_000,
}
"""Smaller than the model, as DeepSpeed's defaults are beside a real one. The embedding does not fit the bucket."""


def job_options(parallel, **changes):
    """Weights and activations are of like size, so that neither hides the other."""
    usual = {"parallel": parallel, "num_gpus": 4, "loop": "trainer", "batch_size": 1, "seq_len": 512}
    return usual | (_SMALL_BUCKETS if parallel.startswith("zero") else {}) | changes


def offload(parallel):
    """As much as the mode can."""
    return {"offload": "optimizer" if parallel in ("zero1", "zero2") else "all"}
