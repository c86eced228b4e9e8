import random

import pytest
import tiny
from support import estimate

from fitcheck.spec.errors import Unsupported

SHAPES = [
    {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "head_dim": 64, "vocab_size": 32000},
    {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 128256},
]
METHODS = [{}, {"lora_targets": "full"}, {"quant": "nf4"}, {"quant": "nf4", "kbit_prep": "none"}, {"no_lora": True}]


@pytest.mark.parametrize("seed", range(24))
def test_a_seeded_grid(seed):
    choose = random.Random(seed).choice
    family, kv_heads = choose(["llama", "qwen2", "qwen3"]), choose([8, 32])
    model = tiny.model(family, **choose(SHAPES), num_hidden_layers=16, num_key_value_heads=kv_heads)
    options = choose(METHODS) | {
        "gpu": choose(["t4", "a100-80"]),
        "precision": "fp16",
        "batch_size": choose([1, 4]),
        "seq_len": choose([512, 2048]),
        "grad_checkpoint": choose([False, True]),
        "attn_impl": choose(["sdpa", "eager"]),
        "optimizer": choose(["adamw", "adam8bit", "sgd"]),
    }
    formula, traced = (estimate(model, engine, **options).predicted for engine in ("formula", "trace"))
    assert formula.peak_allocated_mib == pytest.approx(traced.peak_allocated_mib, rel=0.05)
    for field in ("total_params", "trainable_params", "attention"):
        assert getattr(formula, field) == getattr(traced, field)
    assert formula.process_high_mib >= traced.peak_allocated_mib + traced.context_mib


def test_its_terms_add_up_to_its_peak():
    answer = estimate(tiny.model(**SHAPES[0]), "formula")
    assert sum(term.mib for term in answer.terms) == pytest.approx(answer.predicted.peak_allocated_mib)


@pytest.mark.parametrize(
    ("family", "options"), [("mixtral", {}), ("llama", {"loop": "trainer"}), ("llama", {"quant": "int8"})]
)
def test_it_refuses_what_it_does_not_model(family, options):
    with pytest.raises(Unsupported, match="--engine trace"):
        estimate(tiny.model(family), "formula", **options)
