"""The tracer against real runs of the same step."""

import pytest
import tiny
from support import assert_twins_agree


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("no_lora", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_dense_decoder_in_every_phase(no_lora, checkpoint, attention):
    model = tiny.model(num_hidden_layers=6)  # Deep enough to be folded.
    assert_twins_agree(model, 0.005, no_lora=no_lora, grad_checkpoint=checkpoint, attn_impl=attention)


@pytest.mark.parametrize(
    "options",
    [
        {"no_lora": True, "optimizer": "sgd"},
        {"no_lora": True, "optimizer": "sgd-momentum"},
        {"no_lora": True, "optimizer": "adamw-fused"},
        {"no_lora": True, "optimizer": "adafactor"},
        {"no_lora": True, "optimizer": "muon"},
        {"no_lora": True, "precision": "bf16"},
        {"no_lora": True, "optimizer_dtype": "bf16"},
        {"no_lora": True, "grad_accum": 5},
        {"no_lora": True, "autocast": "bf16"},
        {"precision": "bf16", "lora_targets": "full", "lora_dropout": 0.1},
        {"keep_outputs": True},
        {"dora": True},
        {"train_embeddings": True},
        {"padded": True},
        {"packing": True},
        {"checkpoint_layers": 1},
        {"loss": "chunked"},
    ],
    ids=str,
)
def test_options(options):
    assert_twins_agree(tiny.model(), 0.02, **options)


@pytest.mark.parametrize(
    "options",
    [{"quant": "nf4"}, {"quant": "fp4", "double_quant": True, "kbit_prep": "trl"}, {"quant": "int8"}],
    ids=str,
)
def test_quantized_weights_take_what_bitsandbytes_really_holds(options):
    assert_twins_agree(tiny.model(), 0.005, ["after_load_allocated_mib"], precision="bf16", seq_len=16, **options)


@pytest.mark.parametrize("family", sorted(tiny.CONFIGS.keys() - {"llama"}))
def test_each_family(family):
    assert_twins_agree(tiny.model(family), 0.02)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss"])
def test_adapters_on_experts(family):
    assert_twins_agree(tiny.model(family), 0.02, lora_targets="all-linear", grad_checkpoint=True)


@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_images(family, train_vision):
    assert_twins_agree(tiny.model(family), 0.02, images=2, image_size="112x112", train_vision=train_vision)


@pytest.mark.parametrize("task", ["sequence-classification", "token-classification"])
def test_other_heads(task):
    assert_twins_agree(tiny.model("bert"), 0.02, task=task)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "deepseek_v3", "lfm2", "qwen3_5_text"])
def test_generate(family):
    assert_twins_agree(tiny.model(family), 0.02, ["peak_allocated_mib", "kv_cache_mib"], infer=True, seq_len=128)
