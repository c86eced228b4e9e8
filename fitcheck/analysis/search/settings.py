"""Each mix of weights and memory savers that fits, at its largest batch."""

import math
import re
from collections.abc import Iterator
from itertools import combinations

from fitcheck.analysis.search import sizes
from fitcheck.analysis.search.trials import Changes, Found, Trials
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Verdict
from fitcheck.spec.techniques.entry import Lever

# The techniques say what they could save. These say what a plan does with a lever, by the option that it changes.
_ALWAYS_TAKEN = {"sdpa_backend"}
_MIXED = {"loss"}
"""Tried with and without, like checkpointing."""
_PLANNED_APART = ("optimizer", "quant")
"""These alter what is learned, so the job is planned with and without each."""

_CHECKPOINTING = Lever("checkpointing", {"grad_checkpoint": True}, "one more forward pass", True)
_MOST_LAYERS_CHECKPOINTED = 0.75
"""Beyond this share, sparing the other layers gains too little to be worth lines of code."""


def fastest_first(trials: Trials) -> list[Found]:
    base, offered = _starting_point(trials)
    savers = [lever for lever in offered if lever.options.keys() & _MIXED]
    if "grad_checkpoint" not in trials.fixed:
        savers.insert(0, _CHECKPOINTING)
    found: list[Found] = []
    for variant in _variants(offered):
        for one in _with_savers(trials, base, variant, savers):
            found.append(one)
            found.sort(key=_speed, reverse=True)
            trials.best_so_far = f"{found[0].title}, batch {found[0].answer.job.batch_size:,}"
    if found and (partial := _fewest_checkpoints(trials, found[0])):
        found.append(partial)
    return sorted(found, key=_speed, reverse=True)


def _speed(found: Found) -> float:
    """On a card of unknown speed, the larger batch counts as the faster."""
    return found.tokens_per_second or found.answer.job.batch_size


def _starting_point(trials: Trials) -> tuple[Changes, list[Lever]]:
    """The changes that every setting has, and what the techniques offer on top of them."""
    job = trials.request.job
    half = trials.estimator.device(job).gpu.half
    base = trials.unfixed({"precision": half}) if job.precision == "bf16" else {}
    if not trials.request.can_change(base):
        base = {}
    probe = base | trials.unfixed(_CHECKPOINTING.options)  # The search would trace this one anyway.
    if trials.attempt(probe, "the job") is None:
        probe = base
    answer = trials.ask(probe, "the job")  # What is wrong with the job itself is the user's to hear.
    offered = [
        lever
        for lever in trials.levers(probe, answer)
        if not lever.options.keys() & trials.fixed and trials.request.can_change(base | lever.options)
    ]
    for lever in offered:
        if lever.options.keys() & _ALWAYS_TAKEN and trials.attempt(probe | lever.options, lever.title):
            base = base | lever.options
    return base, offered


def _variants(offered: list[Lever]) -> list[list[Lever]]:
    """The job as it is, and for each of these options the last lever that changes it, which saves the most."""
    last = {name: lever for lever in offered for name in _PLANNED_APART if name in lever.options}
    return [[], *([lever] for lever in last.values() if not lever.keeps_result)]


def _with_savers(trials: Trials, base: Changes, variant: list[Lever], savers: list[Lever]) -> Iterator[Found]:
    """From the most savers to the fewest: what does not fit with a saver does not fit without it."""
    missed: list[tuple[Lever, ...]] = []
    for count in range(len(savers), -1, -1):
        for mix in combinations(savers, count):
            if any(all(saver in more for saver in mix) for more in missed):
                continue
            changes = base | trials.unfixed({"grad_checkpoint": False})
            for lever in (*variant, *mix):
                changes |= lever.options
            title = _title(trials, changes, [*variant, *mix])
            if title is None or trials.attempt(changes, title) is None:
                continue
            if one := _at_largest_batch(trials, title, changes):
                yield one
            else:
                missed.append(mix)


def _title(trials: Trials, changes: Changes, chosen: list[Lever]) -> str | None:
    """Such as "QLoRA, checkpointing, fused loss". None where the changes contradict the job."""
    try:
        job = trials.request.job_with(changes)
    except FitcheckError:
        return None
    parts = ["LoRA" if job.quant == "none" else "QLoRA"]
    if job.no_lora:
        parts = ["full fine-tuning"]
    if job.grad_checkpoint and _CHECKPOINTING not in chosen:
        chosen = [_CHECKPOINTING, *chosen]
    parts += [re.sub("^an? ", "", lever.title) for lever in chosen if "quant" not in lever.options]
    return ", ".join(parts)


def _at_largest_batch(trials: Trials, title: str, changes: Changes) -> Found | None:
    if "batch_size" in trials.fixed:
        best = trials.fitting(changes, title)
    else:
        best = trials.largest(changes, title, "batch_size", sizes.batches(trials.request.job))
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
