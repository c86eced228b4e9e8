"""Run files for tests."""

import tiny
from support import estimate

from fitcheck.sources.gpus import find_gpu


def older_run(**measured):
    """In the format from before `schema_version`. Measured on a Tesla T4 by Anas Bouzid (fitcheck-llm, MIT)."""
    run = {"kernel": "eager", "attn_impl": "eager", "seq_len": 1024, "batch_size": 2, "precision": "fp16"}
    run |= {"quantization": "none", "lora_rank": 32, "lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    figures = {"peak_allocated_mib": 7405.81, "peak_reserved_mib": 7910.0, "process_mib": 8050.875}
    figures |= {"after_load_allocated_mib": 2978.53, "peak_forward_mib": 6223.84, "trainable_params": 8_716_288}
    return {
        "model_id": "Qwen/Qwen2.5-1.5B-Instruct",
        "gpu": "Tesla T4",
        "run": run | {"grad_checkpoint": True, "optimizer": "adamw"},
        "measured": figures | measured,
    }


def invented_run(batch_size, seq_len, reserved=1.0, context_mib=500.0, slowdown=1.0):
    """What a card would measure if it differed from the prediction by exactly these amounts."""
    model = tiny.model(vocab_size=128_000)
    answer = estimate(model, batch_size=batch_size, seq_len=seq_len)
    it = answer.predicted
    return {
        "schema_version": 1,
        "model_id": "tiny",
        "gpu": find_gpu(answer.gpu.key).name,
        "job": answer.job.model_dump(),
        "full_config": model.config,
        "measured": {
            "peak_allocated_mib": it.peak_allocated_mib,
            "peak_reserved_mib": it.peak_reserved_mib * reserved,
            "cuda_context_mib": context_mib,
            "process_mib": it.peak_reserved_mib * reserved + context_mib,
            "step_seconds": it.step_seconds * slowdown,
        },
    }
