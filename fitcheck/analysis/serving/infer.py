"""What serving a model takes, under transformers or vLLM."""

from collections.abc import Callable
from typing import Any

from fitcheck.analysis.estimate import caveats
from fitcheck.analysis.estimate.device import ChosenGpu
from fitcheck.analysis.estimate.estimator import Estimator
from fitcheck.analysis.search import sizes as search
from fitcheck.analysis.serving.vllm import Server, experts_per_token
from fitcheck.sources import cache
from fitcheck.spec.base import MIB
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.estimate import Verdict
from fitcheck.spec.gpu import Card, Gpu
from fitcheck.spec.job import Job
from fitcheck.spec.serving import Inventory, Serving, ServingEstimate, ServingPrediction, Weight
from fitcheck.spec.target import Target

_DOUBT_OF_ACTIVATIONS, _DOUBT_OF_OUTSIDE = 0.25, 0.5
"""Shares of vLLM's two modelled terms by which a real start-up may differ."""


def infer(estimator: Estimator, serving: Serving) -> ServingEstimate:
    estimator.serving = True
    job, model = serving.job(), estimator.model
    device = estimator.device(job)
    figures = (_with_vllm if serving.runtime == "vllm" else _with_transformers)(estimator, serving, job, device)
    resolved = {"gpu": device.gpu.key} | figures.pop("resolved", {})
    return ServingEstimate(
        model_id=model.id,
        model_origin=model.origin,
        gpu=Card.of(device.gpu, device.chosen),
        job=serving.model_copy(update=resolved),
        **figures,
    )


def _inventory(estimator: Estimator, job: Job) -> Inventory:
    # vLLM brings kernels of its own, so a checkpoint stays packed whatever transformers would do on this card.
    target = Target("cuda", (9, 0))
    job = job.but(batch_size=None, seq_len=None, gpu=None, vram_mib=None, torch_version=None)
    key = cache.key_of("inventory", estimator.model.config, job.model_dump())
    use_cache = estimator.use_cache and not job.trust_remote_code
    if use_cache and (stored := cache.read(key)):
        return Inventory.model_validate(stored)
    from fitcheck.trace.inventory import take_inventory

    inventory = take_inventory(estimator.model, job, target)
    if use_cache:
        cache.write(key, inventory.model_dump())
    return inventory


def _decode_ceiling(
    inventory: Inventory, gpu: Gpu, size_of: Callable[[Weight], int], cache_bytes: float, rows: int
) -> float | None:
    """A decode step reads the cache and every weight that it uses at least once; of experts, those of one token."""

    def share_read(weight: Weight) -> float:
        shares = {
            "tower": 0,
            "embedding": inventory.tied,
            "expert": experts_per_token(inventory) / weight.shape[0] if weight.shape else 1,
        }
        return shares.get(weight.role, 1)

    read = sum(size_of(weight) * share_read(weight) for weight in inventory.weights) + cache_bytes
    return gpu.bandwidth_gb_s and rows * gpu.bandwidth_gb_s * 1e9 / read


def _with_transformers(estimator: Estimator, serving: Serving, job: Job, device: ChosenGpu) -> dict[str, Any]:
    answer = estimator.estimate(job, detail=False)
    figures = answer.predicted
    most = search.largest_batch(lambda other: estimator.estimate(other, detail=False), job)
    weights, cached = figures.weight_mib + figures.lora_mib, figures.kv_cache_mib or 0
    try:
        ceiling = _decode_ceiling(
            _inventory(estimator, job), device.gpu, lambda weight: weight.nbytes, cached * MIB, job.batch_size
        )
    except Unsupported:
        ceiling = None
    activations = max(0, figures.total_mib - figures.overhead_mib - weights - cached)
    return {
        "engine": "trace",
        "verdict": answer.verdict,
        "headroom_mib": answer.headroom_mib,
        "resolved": {"torch_version": answer.job.torch_version},
        "predicted": ServingPrediction(
            weight_mib=weights,
            activation_mib=activations,
            kv_cache_mib=cached,
            kv_cache_tokens=job.batch_size * job.seq_len,
            overhead_mib=figures.total_mib - weights - cached - activations,
            max_concurrency=most.job.batch_size if most else 0,
            decode_ceiling_tokens_per_second=ceiling,
            **figures.model_dump(include={"total_mib", "peak_allocated_mib", "process_low_mib", "process_high_mib"}),
        ),
        "assumptions": [
            "All of --seq-len arrives as one prompt, the worst case; nothing else uses the card.",
            *answer.assumptions[1:],
        ],
        "warnings": answer.warnings,
    }


def _with_vllm(estimator: Estimator, serving: Serving, job: Job, device: ChosenGpu) -> dict[str, Any]:
    model, gpu = estimator.model, device.gpu
    inventory = _inventory(estimator, job)
    server = Server(inventory, serving, gpu, mxfp4=model.quantization.get("quant_method") == "mxfp4")
    context = model.context_length or inventory.config.get("max_position_embeddings") or 2048
    length = serving.max_model_len or context
    stages = server.stages()
    worst = min(stages, key=lambda stage: stage.cache / server.request_bytes(stage, length))
    needed = server.request_bytes(worst, length)
    doubt = _DOUBT_OF_ACTIVATIONS * worst.activations + _DOUBT_OF_OUTSIDE * worst.outside
    spare = worst.cache - needed
    verdict = Verdict.FITS if spare >= doubt else Verdict.OOM if spare < -doubt else Verdict.TIGHT
    # The context comes out of the share that vLLM leaves alone, and start-up fails if it does not fit there.
    crowded = gpu.context > gpu.capacity_mib * (1 - serving.gpu_memory_utilization)
    concurrency = max(0, worst.cache) / needed
    one_request = sum(server.request_bytes(stage, min(length, serving.seq_len)) for stage in stages)
    warnings = {
        (
            f"--max-model-len {length:,} is past the model's context of {context:,}; "
            "vLLM refuses that unless it is forced."
        ): length > context,
        (
            f"--gpu-memory-utilization leaves less than the context's {gpu.context:,.0f} MiB, "
            "so start-up will find too little free."
        ): crowded,
        f"Only {int(concurrency):,} requests of full length fit at once; the rest of --batch-size would wait.": 1
        <= concurrency
        < serving.batch_size,
    }
    return {
        "engine": "vllm",
        "verdict": Verdict.OOM if crowded else verdict,
        "headroom_mib": spare / MIB,
        "resolved": {
            "max_model_len": length,
            "max_num_batched_tokens": server.batched_tokens,
            "max_num_seqs": server.sequences,
        },
        "predicted": ServingPrediction(
            weight_mib=worst.weights / MIB,
            activation_mib=worst.activations / MIB,
            kv_cache_mib=max(0, worst.cache) / MIB,
            kv_cache_tokens=min(server.cache_tokens(stage) for stage in stages if stage.layers or stage is worst),
            overhead_mib=worst.outside / MIB,
            total_mib=(worst.weights + worst.activations + worst.outside + max(worst.cache, needed)) / MIB,
            max_concurrency=concurrency,
            longest_model_len=server.longest_length(
                [it._replace(cache=int(it.cache - doubt)) for it in stages], max(context, length)
            ),
            decode_ceiling_tokens_per_second=_decode_ceiling(
                inventory, gpu, server.shard_bytes, one_request * serving.batch_size, serving.batch_size
            ),
        ),
        "assumptions": [
            (
                f"vLLM 0.19's server, profiling {server.batched_tokens:,} tokens and {server.sequences:,} sequences; "
                "nothing else uses the card."
            ),
            "Memory outside torch is what H100 logs show. CUDA graphs come out of the share that vLLM leaves free.",
            *["The vision tower's own profiling peak is not modelled."]
            * any(it.role == "tower" for it in inventory.weights),
        ],
        "warnings": caveats.warnings(model, job.but(seq_len=1), gpu)
        + [text for text, applies in warnings.items() if applies],
    }
