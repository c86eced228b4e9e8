"""The trace against figures that were measured on real GPUs."""

import pytest
from support import estimate

from fitcheck.sources.models import find_model

T4 = {"gpu": "t4", "precision": "fp16", "grad_checkpoint": True, "seq_len": 1024, "torch_version": "2.10"}


# Measured on a Tesla T4 by Anas Bouzid (fitcheck-llm, MIT): MiB at the forward, backward and optimizer peaks, and
# of the whole process.
@pytest.mark.parametrize(
    ("model", "quant", "batch", "length", "phases", "process"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", "none", 2, 1024, (6223.8, 7405.8, 3735.8), 8050.9),
        ("HuggingFaceTB/SmolLM2-135M", "none", 1, 4096, (2416.6, 3180.1, 736.2), 4616.9),
        ("TinyLlama/TinyLlama-1.1B-Chat-v1.0", "none", 2, 2048, (4704.1, 6616.1, 2570.3), 7802.9),
        ("Qwen/Qwen2.5-1.5B-Instruct", "nf4", 2, 1024, (4474.6, 6838.5, 3007.0), 7688.9),
        ("TinyLlama/TinyLlama-1.1B-Chat-v1.0", "nf4", 4, 1024, (3039.6, 4589.6, 1791.8), 6312.9),
    ],
)
def test_t4(model, quant, batch, length, phases, process):
    options = T4 | {"quant": quant, "batch_size": batch, "seq_len": length, "lora_r": 32, "attn_impl": "eager"}
    it = estimate(find_model(model), **options).predicted
    assert (it.peak_forward_mib, it.peak_backward_mib, it.peak_optimizer_mib) == pytest.approx(phases, rel=0.005)
    assert it.process_low_mib <= process <= it.process_high_mib
    assert it.process_mib == pytest.approx(process, rel=0.005 if quant == "none" else 0.03)


# The same source: the largest batch that completed. One more ran out of memory.
@pytest.mark.parametrize(("model", "largest"), [("Qwen/Qwen2.5-1.5B", 4), ("meta-llama/Llama-3.2-1B", 5)])
def test_verdicts_at_the_edge_of_a_t4(model, largest):
    options = T4 | {"quant": "nf4", "sdpa_backend": "efficient"}
    verdicts = [estimate(find_model(model), batch_size=size, **options).verdict for size in (largest, largest + 1)]
    assert verdicts == ["fits", "oom"]


# Measured on A100s by IBM (fms-acceleration, Apache-2.0).
@pytest.mark.parametrize(
    ("options", "mib", "seconds"),
    [
        ({"batch_size": 4}, 69079, 5.44),
        ({"batch_size": 2, "num_gpus": 2, "parallel": "fsdp"}, 34548, 2.97),
    ],
)
def test_full_fine_tuning_under_trainer(options, mib, seconds):
    job = {"loop": "trainer", "optimizer": "adamw", "no_lora": True, "flash_attn": True, "grad_checkpoint": True}
    it = estimate(find_model("mistralai/Mistral-7B-v0.1"), seq_len=4096, **job, **options).predicted
    assert it.peak_allocated_mib == pytest.approx(mib, rel=0.005)
    assert it.step_seconds == pytest.approx(seconds, rel=0.2)
