"""Whole jobs on one card: `estimate` against `measure --device null`."""

import pytest
import tiny
import torch
import twin
import wide
from bitsandbytes import functional as bnb

from fitcheck.trace.kernels.bnb import OUTLIER_SHARE

PHASES = ("peak_forward_mib", "peak_backward_mib", "peak_optimizer_mib", "peak_eval_mib")
LARGE_VOCABULARY = wide.model(vocab_size=100_000)
FULL = {"no_lora": True}
MIXED = FULL | {"precision": "fp32", "autocast": "bf16"}
T4 = {"gpu": "t4", "precision": "fp16"}
SIZES = {
    "bert": {"batch_size": 4, "seq_len": 512},
    "whisper": {"batch_size": 4, "seq_len": 448},
    "vit": {"batch_size": 32},
    # Their scan is a loop over tokens. Below 32 it is traced whole.
    "mamba": {"batch_size": 64, "seq_len": 24},
    "jamba": {"batch_size": 64, "seq_len": 24},
}


def named(value):
    return ",".join(f"{name}={it}" for name, it in value.items()) or "usual" if isinstance(value, dict) else None


def assert_agree(model, allocated=0.005, reserved=0.03, **options):
    """Each phase is checked too, since the highest would hide a mistake in the others.

    Phases get twice the tolerance: `measure` reads them in a later step, whose blocks may each be up to 1 MiB larger.
    """
    options = {"batch_size": 2} | options
    real, traced = twin.measured(model, **options), twin.predicted(model, **options)
    assert real.oom is None
    assert (traced.total_params, traced.trainable_params) == (real.total_params, real.trainable_params)
    peaks = {name: getattr(real, name) for name in (*PHASES, "kv_cache_mib") if getattr(real, name)}
    assert {name: getattr(traced, name) for name in peaks} == pytest.approx(peaks, rel=2 * allocated)
    assert traced.peak_allocated_mib == pytest.approx(real.peak_allocated_mib, rel=allocated)
    assert traced.peak_reserved_mib == pytest.approx(real.peak_reserved_mib, rel=reserved)


@pytest.mark.parametrize("options", [FULL, {"lora_targets": "all-linear", "grad_checkpoint": True}], ids=named)
@pytest.mark.parametrize("family", sorted(tiny.CONFIGS))
def test_each_family(family, options):
    assert_agree(wide.model(family), **SIZES.get(family, {}) | options)


@pytest.mark.parametrize("options", [FULL, {"qlora": True}, {"padded": True}], ids=named)
@pytest.mark.parametrize("gpu", twin.CARDS.values())
def test_each_generation_of_card_on_a_model_deep_enough_to_be_folded(gpu, options):
    model = wide.model("qwen2", num_hidden_layers=6, head_dim=128)
    assert_agree(model, gpu=gpu, precision="fp16" if gpu == "t4" else "bf16", **options)


@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_images(family, train_vision):
    assert_agree(wide.model(family), images=2, image_size="448x448", train_vision=train_vision)


@pytest.mark.parametrize("task", ["sequence-classification", "token-classification"])
def test_other_heads(task):
    assert_agree(wide.model("bert"), task=task, **SIZES["bert"] | FULL)


@pytest.mark.parametrize(
    "options",
    [
        {"quant": "nf4"},
        {"quant": "fp4", "double_quant": True, "kbit_prep": "trl", "autocast": "bf16"},
        {"qlora": True, "kbit_prep": "axolotl", "autocast": "bf16", "lora_dropout": 0.1},
        {"qlora": True, "kbit_prep": "none"},
        {"qlora": True, "dora": True},
    ],
    ids=named,
)
def test_4_bit_weights(options):
    assert_agree(wide.model(), **options)


@pytest.fixture
def outliers(monkeypatch):
    """The null GPU's hollow activations have none, so it is given the share that `estimate` assumes."""
    quantize = bnb.int8_vectorwise_quant

    def with_outliers(rows, threshold=0.0):
        packed, scales, columns = quantize(rows, threshold)
        if threshold and rows.is_cuda:
            columns = torch.arange(int(rows.shape[-1] * OUTLIER_SHARE) + 1, device=rows.device)
        return packed, scales, columns

    monkeypatch.setattr(bnb, "int8_vectorwise_quant", with_outliers)


@pytest.mark.parametrize("options", [{}, T4 | {"kbit_prep": "none", "grad_checkpoint": True}], ids=named)
def test_8_bit_weights(options, outliers):
    assert_agree(wide.model(), quant="int8", **options)


@pytest.mark.parametrize(
    "stored",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"},
        {"load_in_8bit": True},
    ],
    ids=["4-bit", "8-bit"],
)
def test_a_checkpoint_that_bitsandbytes_packed(stored, outliers):
    assert_agree(wide.model(quantization_config={"quant_method": "bitsandbytes"} | stored))


def test_an_fp8_checkpoint_that_is_unpacked_while_loading(monkeypatch):
    """Loader threads would unpack it in an order that varies from run to run, so here one thread does."""
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    stored = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_agree(wide.model(quantization_config=stored), allocated=0.01, **FULL)


def test_a_short_4_bit_prompt_is_overestimated_by_at_most_one_weight():
    """From 5 to 1536 rows bitsandbytes may skip the 16-bit copy, by timing tables of its own. The trace never does."""
    model, options = wide.model(hidden_size=4096), {"quant": "nf4", "seq_len": 16, "infer": True}
    excess_mib = (
        twin.predicted(model, **options).peak_allocated_mib - twin.measured(model, **options).peak_allocated_mib
    )
    assert 0 <= excess_mib <= 4096 * model.config["intermediate_size"] * 2 / 2**20


@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in ("adamw-fused", "sgd", "sgd-momentum", "adafactor", "muon")),
        *({"optimizer": name} for name in ("adam8bit", "paged-adamw", "paged-adam8bit")),
        {"optimizer_dtype": "bf16"},
        {"master_weights": False},
    ],
    ids=named,
)
def test_optimizers(options):
    assert_agree(wide.model(), **FULL | options)


@pytest.mark.parametrize("options", [{}, FULL, MIXED | {"batch_size": 10}], ids=named)
@pytest.mark.parametrize("loss", ["liger", "cce", "chunked"])
def test_losses(loss, options):
    assert_agree(LARGE_VOCABULARY, loss=loss, **options)


def test_ligers_loss_on_a_card_that_cannot_accumulate_in_place():
    assert_agree(LARGE_VOCABULARY, loss="liger", **FULL | T4)


@pytest.mark.parametrize("loss", ["standard", "liger", "cce", "chunked"])
def test_losses_under_qlora_and_in_evaluation(loss):
    assert_agree(LARGE_VOCABULARY, loss=loss, qlora=True, loop="trainer", autocast="bf16", eval_batch_size=4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "qwen3", "phi3", "gemma3_text", "gemma4_text", "gpt_oss", "falcon")),
        ("llama", FULL),
        ("mixtral", {}),
        ("mixtral", {"lora_targets": "all-linear", "grad_checkpoint": True}),
        ("llama", {"qlora": True, "autocast": "bf16", "loss": "liger"}),
    ],
    ids=named,
)
def test_ligers_kernels(family, options):
    assert_agree(wide.model(family), liger_kernels=True, **options)


@pytest.mark.parametrize(
    "options",
    [
        MIXED,
        MIXED | {"grad_checkpoint": True},
        FULL | {"gpu": "t4", "precision": "fp32", "autocast": "fp16", "loop": "trainer"},
        {"dora": True},
        {"dora": True, "lora_dropout": 0.1, "autocast": "bf16"},
        {"offload_activations": True},
        {"offload_activations": True, "grad_checkpoint": True},
        {"checkpoint_layers": 1},
        {"attn_impl": "eager"},
        {"attn_impl": "eager"} | T4,
        *({"sdpa_backend": name} for name in ("efficient", "cudnn", "math")),
        {"packing": True},
        {"keep_outputs": True},
        {"train_embeddings": True, "grad_accum": 5},
        {"loop": "trainer", "autocast": "bf16", "eval_samples": 40},
        {"alloc_conf": "expandable_segments:True"},
    ],
    ids=named,
)
def test_options(options):
    assert_agree(wide.model(), **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "gemma3_text", "mixtral", "deepseek_v3", "lfm2", "qwen3_5_text")),
        ("mistral", {"gpu": "h100"}),
        ("llama", T4 | {"quant": "nf4"}),
        ("llama", {"adapters": True}),
    ],
    ids=named,
)
def test_generation(family, options):
    assert_agree(wide.model(family), infer=True, **options)


def test_a_folded_scan():
    """One block stands for the small tensors of most tokens, so its segments are not quite the real ones."""
    assert_agree(wide.model("mamba"), batch_size=4, seq_len=128, reserved=0.06)
