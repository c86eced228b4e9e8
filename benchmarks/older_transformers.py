"""Traces IBM's A100 runs twice: on today's transformers, and with two habits of 4.45, on which they were measured.

    python benchmarks/older_transformers.py

The checkpoint was reentrant and wrapped a layer's whole FSDP unit; today it sits inside. FSDP's hook for frozen
weights then kept each layer's input, and its gradient, until the backward pass ended. And the loss copied the fp32
logits to shift them, where today it shifts the labels.
"""

from functools import partial

from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fitcheck.replay.player import replay
from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.models import find_model
from fitcheck.spec.base import MIB
from fitcheck.spec.job import Job
from fitcheck.spec.target import Target
from fitcheck.trace.tracer import trace

JOB = Job.of(loop="trainer", optimizer="adamw", flash_attn=True, grad_checkpoint=True, batch_size=4, seq_len=4096)
MISTRAL, MIXTRAL = "mistralai/Mistral-7B-v0.1", "mistralai/Mixtral-8x7B-v0.1"
FULL, LORA, FSDP = {"no_lora": True}, {"lora_dropout": 0.1}, {"num_gpus": 2, "parallel": "fsdp", "batch_size": 2}
QLORA = LORA | {"quant": "nf4", "double_quant": True, "autocast": "bf16", "kbit_prep": "none"}
# Peak allocated MiB, from IBM's fms-acceleration (Apache-2.0).
RUNS = {
    "Mistral-7B, full": (MISTRAL, FULL, 69_079),
    "Mistral-7B, LoRA": (MISTRAL, LORA, 24_465),
    "Mistral-7B, QLoRA": (MISTRAL, QLORA, 14_613),
    "Mistral-7B, QLoRA, TRL's upcast": (MISTRAL, QLORA | {"kbit_prep": "trl"}, 19_604),
    "Mistral-7B, full, FSDP": (MISTRAL, FULL | FSDP, 34_548),
    "Mistral-7B, LoRA, FSDP": (MISTRAL, LORA | FSDP, 14_539),
    "Mistral-7B, QLoRA, FSDP": (MISTRAL, QLORA | FSDP, 9_084),
    "Mixtral-8x7B, LoRA, FSDP": (MIXTRAL, LORA | FSDP, 55_501),
}


def as_in_4_45(model) -> None:
    def reentrant(forward, hidden, **others):
        return checkpoint(partial(forward, **others), hidden, use_reentrant=True)

    def loss(logits, labels, *_, **__):
        return cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), labels[:, 1:].flatten())

    for unit in model.model.layers:
        getattr(unit, "module", unit).gradient_checkpointing = False
        unit.forward = partial(reentrant, unit.forward)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.float())
    model.loss_function = loss


if __name__ == "__main__":
    print("| run | measured MiB | today's transformers | with 4.45's habits |\n|---|--:|--:|--:|")
    for name, (model, options, measured) in RUNS.items():
        request = find_model(model), JOB.but(**options), Target.of(find_gpu("a100-80-sxm"))
        tapes = (trace(*request, fold=False, prepare=it) for it in (None, as_in_4_45))
        errors = (f"{replay(tape).peak.peak_allocated / MIB / measured - 1:+.2%}" for tape in tapes)
        print(f"| {name} | {measured:,} | {' | '.join(errors)} |", flush=True)
