"""What the GPU's kernels and the memory savers allocate, against hand calculations."""

import pytest
import tiny
import torch
from support import estimate

from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.versions import torch_release
from fitcheck.spec.base import MIB
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.target import Target
from fitcheck.trace.kernels.attention import choose_backend

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 64, "num_attention_heads": 16}
LARGE_VOCABULARY = tiny.model(vocab_size=128_000)
LOGITS_MIB = 2048 * 128_000 * 4 / MIB


@pytest.mark.parametrize(
    ("gpu", "kv_heads", "options", "backend"),
    [
        ("a100-80", 2, {}, "flash"),
        ("h100", 2, {}, "cudnn"),
        ("t4", 4, {"precision": "fp16"}, "efficient"),
        ("t4", 2, {"precision": "fp16"}, "efficient" if torch_release() >= (2, 14) else "math"),
        ("t4", 4, {"precision": "bf16"}, "math"),
        ("a100-80", 4, {"precision": "fp32"}, "efficient"),
        ("a100-80", 2, {"padded": True}, "efficient"),
    ],
)
def test_sdpa_backend(gpu, kv_heads, options, backend):
    answer = estimate(tiny.model(num_key_value_heads=kv_heads), gpu=gpu, **options)
    assert answer.predicted.attention == f"sdpa {backend}"
    assert any("quadratic" in line for line in answer.warnings) == (backend == "math")


@pytest.mark.parametrize(("release", "backend"), [((2, 13), "math"), ((2, 14), "efficient")])
def test_grouped_queries_on_a_t4_follow_the_release_of_torch(release, backend):
    query, key, t4 = torch.ones(2, 4, 8, 16).half(), torch.ones(2, 2, 8, 16).half(), Target.of(find_gpu("t4"), release)
    assert choose_backend(t4, query, key, key, None, 0.0, True)[0] == backend


@pytest.mark.parametrize(("batch", "heads", "gqa"), [(2, 4, False), (2, 1, False), (2, 1, True), (1, 4, False)])
def test_broadcast_keys_fall_to_math_as_in_torch(batch, heads, gqa):
    """The CPU and CUDA share this check."""
    query, key = torch.ones(2, 4, 8, 16).half(), torch.ones(batch, heads, 8, 16).half()
    expected = ["math", "flash"][torch._fused_sdp_choice(query, key, key, enable_gqa=gqa)]
    ampere = Target.of(find_gpu("a100-80"), torch_release())
    assert choose_backend(ampere, query, key, key, None, 0.0, gqa)[0] == expected


@pytest.mark.parametrize(("attention", "growth"), [("eager", 4), ("sdpa", 2), ("flash_attention_2", 2)])
def test_only_eager_attention_is_quadratic(attention, growth):
    short, long = (estimate(tiny.model(), attn_impl=attention, seq_len=n).predicted for n in (16384, 32768))
    assert long.activation_mib / short.activation_mib == pytest.approx(growth, rel=0.03)


def test_the_standard_loss_holds_the_logits_and_three_fp32_copies():
    assert estimate(LARGE_VOCABULARY, seq_len=2048).predicted.activation_logits_mib == 3.5 * LOGITS_MIB


@pytest.mark.parametrize("loss", ["liger", "cce", "chunked"])
def test_a_fused_loss_never_holds_the_logits(loss):
    assert estimate(LARGE_VOCABULARY, seq_len=2048, loss=loss).predicted.activation_mib < LOGITS_MIB / 4


def test_evaluation_with_metrics_holds_all_logits_twice():
    it = estimate(LARGE_VOCABULARY, loop="trainer", autocast="bf16", seq_len=2048, eval_batch_size=1, eval_samples=30)
    assert it.predicted.peak_phase == "eval"
    assert it.predicted.activation_logits_mib == 60 * LOGITS_MIB


@pytest.mark.parametrize(
    ("optimizer", "in_allocator", "paged"),
    [
        ("adamw", 8, 0),
        ("adamw-fused", 8, 0),
        ("sgd", 0, 0),
        ("sgd-momentum", 4, 0),
        ("adam8bit", 2.03, 0),
        ("paged-adamw", 0, 8),
        ("paged-adam8bit", 0.03, 2),
        ("adafactor", 0, 0),
    ],
)
def test_optimizer_bytes_for_each_parameter(optimizer, in_allocator, paged):
    it = estimate(tiny.model(**WIDE), no_lora=True, precision="fp32", optimizer=optimizer).predicted
    each = [size * MIB / it.total_params for size in (it.optimizer_state_mib, it.paged_mib)]
    assert each == pytest.approx([in_allocator, paged], abs=0.02)


def test_offloading_moves_the_saved_activations_to_the_host():
    model = tiny.model(num_hidden_layers=12)
    kept, moved = (
        estimate(model, seq_len=4096, batch_size=8, offload_activations=on).predicted for on in (False, True)
    )
    assert moved.activation_mib < kept.activation_mib / 3
    assert moved.host_ram_mib > kept.activation_layer_mib


def test_liger_drops_one_wide_tensor_and_two_fp32_copies_in_each_layer():
    plain, fused = (estimate(tiny.model(**WIDE), no_lora=True, seq_len=8192, liger_kernels=on) for on in (False, True))
    saved = plain.predicted.peak_forward_mib - fused.predicted.peak_forward_mib
    assert saved == pytest.approx(8192 * (2 * 4096 * 2 + 5 * 1024 * 4) / MIB, rel=0.05)


def test_liger_saves_nothing_on_a_model_that_it_does_not_patch_and_the_answer_says_so():
    plain, asked = (estimate(tiny.model("lfm2"), liger_kernels=on) for on in (False, True))
    assert asked.predicted.peak_allocated_mib == plain.predicted.peak_allocated_mib
    assert any("Liger has no kernels for lfm2" in line for line in asked.warnings)


@pytest.mark.parametrize("family", ["mamba", "qwen3_5_text"])
def test_state_space_kernels_save_memory_and_the_answer_says_which_ran(family):
    plain, fused = (
        estimate(tiny.model(family), seq_len=2048, lora_targets="full", fused_kernels=on) for on in (False, True)
    )
    assert fused.predicted.activation_layer_mib < 0.7 * plain.predicted.activation_layer_mib
    assert any("PyTorch fallback" in line for line in plain.assumptions)
    assert any("run the fused kernels" in line for line in fused.assumptions)


@pytest.mark.parametrize(
    ("stored", "bytes_each"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 0.5 + 2.5 / 128),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, 0.5 + 2.5 / 64),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"num_bits": 8, "strategy": "channel"}}},
            },
            1,
        ),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, 0.5 + 4 / 64),
    ],
    ids=lambda value: value["quant_method"] if isinstance(value, dict) else "",
)
def test_a_quantized_checkpoint_takes_its_packed_size(stored, bytes_each):
    it = estimate(tiny.model(**WIDE, quantization_config=stored), gpu="h100", kbit_prep="none").predicted
    matrices = 2 * (2 * 1024 * 1024 + 2 * 1024 * 128 + 3 * 1024 * 4096)
    assert it.weight_mib * MIB == pytest.approx(matrices * bytes_each + 2 * 1024 * 1024 * 2, rel=0.01)
    assert it.total_params - it.trainable_params == matrices + 2 * 1024 * 1024 + 5 * 1024


def test_the_user_hears_that_fused_experts_stay_unquantized():
    answer = estimate(tiny.model("mixtral", **WIDE), qlora=True, kbit_prep="none")
    assert answer.predicted.weight_mib > 2 * 4 * 3 * 1024 * 4096 * 2 / MIB
    assert any("fused experts" in line for line in answer.warnings)


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_dora_on_quantized_weights_adds_a_magnitude_for_each_output(quant):
    lora, dora = (estimate(tiny.model(), quant=quant, dora=on).predicted for on in (False, True))
    assert dora.trainable_params - lora.trainable_params == 2 * (128 + 64 + 64 + 128)
    assert dora.peak_allocated_mib > lora.peak_allocated_mib


def test_what_cannot_be_traced_is_named(monkeypatch):
    import torch
    from transformers.models.llama.modeling_llama import LlamaMLP

    monkeypatch.setattr(LlamaMLP, "forward", lambda _, hidden: torch.unique(hidden))
    with pytest.raises(FitcheckError, match="unique"):
        estimate(tiny.model(rms_norm_eps=0.5))
