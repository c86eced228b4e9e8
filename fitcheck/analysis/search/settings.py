"""Each mix of weights and memory savers that fits, at its largest batch."""

import math
from collections.abc import Iterator
from itertools import combinations

from fitcheck.analysis.search import sizes
from fitcheck.analysis.search.trials import Changes, Found, Trials
from fitcheck.spec.estimate import Verdict

_MOST_LAYERS_CHECKPOINTED = 0.75
"""Beyond this share, sparing the other layers gains too little to be worth lines of code."""


def fastest_first(trials: Trials) -> list[Found]:
    found: list[Found] = []
    for title, weights in _kinds_of_weights(trials):
        for one in _with_savers(trials, title, weights):
            found.append(one)
            found.sort(key=_speed, reverse=True)
            trials.best_so_far = f"{found[0].title}, batch {found[0].answer.job.batch_size:,}"
    if found and (partial := _fewest_checkpoints(trials, found[0])):
        found.append(partial)
    return sorted(found, key=_speed, reverse=True)


def _speed(found: Found) -> float:
    """On a card of unknown speed, the larger batch counts as the faster."""
    return found.tokens_per_second or found.answer.job.batch_size


def _kinds_of_weights(trials: Trials) -> Iterator[tuple[str, Changes]]:
    request, job = trials.request, trials.request.job
    half = trials.estimator.device(job).gpu.half
    usual = trials.unfixed({"precision": half}) if job.precision == "bf16" else {}
    trials.ask(usual, "the job")  # What is wrong with the job itself is the user's to hear.
    if job.no_lora:
        yield "full fine-tuning", usual
        if job.optimizer.startswith("adamw") and not {"optimizer", "optimizer_dtype"} & trials.fixed:
            yield "full fine-tuning, 8-bit optimizer", usual | {"optimizer": "adam8bit"}
        return
    yield "LoRA" if job.quant == "none" else "QLoRA", usual
    if not job.four_bit and "quant" not in trials.fixed and not request.model.quantization:
        qlora = usual | trials.unfixed({"quant": "nf4", "double_quant": True})
        without_upcast = qlora | trials.unfixed({"kbit_prep": "none"})
        yield "QLoRA", without_upcast if request.can_change(without_upcast) else qlora


def _with_savers(trials: Trials, title: str, weights: Changes) -> Iterator[Found]:
    """From the most savers to the fewest: what does not fit with a saver does not fit without it."""
    job = trials.request.job
    savers: Changes = {"grad_checkpoint": True}
    if job.loss == "standard" and job.loop in ("plain", "trainer"):
        savers["loss"] = "liger"
    savers = trials.unfixed(savers)
    missed: list[set[str]] = []
    for count in range(len(savers), -1, -1):
        for names in combinations(savers, count):
            if any(set(names) <= more for more in missed):
                continue
            changes = trials.unfixed({"grad_checkpoint": False}) | {name: savers[name] for name in names}
            first = trials.attempt(weights | changes, title)
            if first is None:
                continue
            efficient = weights | trials.unfixed({"sdpa_backend": "efficient"})
            if first.predicted.attention == "sdpa math" and trials.attempt(efficient | changes, title):
                weights = efficient
            if one := _at_largest_batch(trials, title, weights | changes):
                yield one
            else:
                missed.append(set(names))


def _at_largest_batch(trials: Trials, title: str, changes: Changes) -> Found | None:
    job = trials.request.job_with(changes)
    if job.grad_checkpoint:
        title += ", checkpointing"
    if "loss" in changes:
        title += ", fused loss"
    if "batch_size" in trials.fixed:
        best = trials.fitting(changes, title)
    else:
        best = trials.largest(changes, title, "batch_size", sizes.batches(job))
    if best is None:
        return None
    return Found(title, changes | trials.unfixed({"batch_size": best.job.batch_size}), best)


def _fewest_checkpoints(trials: Trials, fastest: Found) -> Found | None:
    """A job that just misses without checkpointing need not recompute every layer."""
    request = trials.request
    layers = request.model.text_config.get("num_hidden_layers")
    is_one_stack = isinstance(layers, int) and not request.model.config.get("is_encoder_decoder")
    if not fastest.changes.get("grad_checkpoint") or not is_one_stack or request.recipes:
        return None
    changes = fastest.changes | trials.unfixed({"batch_size": request.job.batch_size})
    with_all = trials.ask(changes, fastest.title).predicted
    with_none = trials.ask(changes | {"grad_checkpoint": False}, "no checkpointing")
    saving_mib = with_none.predicted.process_high_mib - with_all.process_high_mib
    if with_none.verdict is Verdict.FITS or saving_mib <= 0:
        return None
    excess_mib = with_none.predicted.process_high_mib - with_none.gpu.capacity_mib
    count = math.ceil(layers * excess_mib / saving_mib) + 1  # One more, since a recomputed layer is alive too.
    if not 0 < count <= _MOST_LAYERS_CHECKPOINTED * layers:
        return None
    title = fastest.title.replace("checkpointing", f"checkpointing {count} of {layers} layers")
    changes |= {"checkpoint_layers": count}
    answer = trials.fitting(changes, title)
    return Found(title, changes, answer) if answer else None
