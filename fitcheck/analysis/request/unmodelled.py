"""Widens an answer's band by what a recipe's keys that are not modelled could change."""

from fitcheck.spec.base import MIB
from fitcheck.spec.estimate import Estimate, Verdict
from fitcheck.spec.recipe import Part, Reach

ANY_NUMBER_OF_CARDS = Reach(less={"weights": 1, "adapters": 1, "optimizer": 1, "gradients": 1})
_STATE_BYTES = 16
"""An fp32 weight, its gradient and Adam's two moments."""


def widened(answer: Estimate, reaches: list[Reach]) -> Estimate:
    """The verdict is `tight` if the card's capacity now lies inside the band."""
    figures, capacity = answer.predicted, answer.gpu.capacity_mib
    less = _total([reach.less for reach in reaches], _at_the_peak(answer))
    more = _total([reach.more for reach in reaches], _at_their_largest(answer))
    low, high = figures.process_low_mib, figures.process_high_mib + more
    if less:  # With other tensors the allocator's slack is another too, so only the tensors that remain are certain.
        low = min(low, max(0, figures.peak_allocated_mib - less) + figures.context_mib)
    changed = {"predicted": figures.model_copy(update={"process_low_mib": low, "process_high_mib": high})}
    verdict = Verdict.of_band(low, high, capacity)
    if verdict is answer.verdict:
        return answer.model_copy(update=changed)
    warning = "What the recipe leaves unknown could change the verdict. `fitcheck run -- YOUR COMMAND` settles it."
    return answer.model_copy(update=changed | {"verdict": verdict, "warnings": [*answer.warnings, warning]})


def last_hopes(answer: Estimate, reaches: dict[str, Reach]) -> list[str]:
    """The keys that keep a job from `oom` although its live tensors exceed the card."""

    def could_save(keys: list[str]) -> bool:
        return bool(keys) and widened(answer, [reaches[key] for key in keys]).verdict is not Verdict.OOM

    lowering = [key for key, reach in reaches.items() if reach.less]
    overflows = answer.verdict is Verdict.OOM and answer.predicted.peak_allocated_mib > answer.gpu.capacity_mib
    if not overflows or not could_save(lowering):
        return []
    return [key for key in lowering if could_save([key])] or lowering


def _total(shares: list[dict[Part, float]], sizes_mib: dict[Part, float]) -> float:
    """Several keys that act on one part count once, by the largest share."""
    by_part = {part: size * max(share.get(part, 0) for share in shares) for part, size in sizes_mib.items()}
    overlap = min(by_part["layers"], by_part["activations"])
    return sum(by_part.values()) - overlap


def _at_the_peak(answer: Estimate) -> dict[Part, float]:
    figures = answer.predicted
    return {
        "weights": figures.weight_mib,
        "adapters": figures.lora_mib,
        "optimizer": figures.optimizer_mib,
        "gradients": figures.gradient_mib,
        "layers": figures.activation_layer_mib,
        "activations": figures.activation_mib,
    }


def _at_their_largest(answer: Estimate) -> dict[Part, float]:
    figures, cards = answer.predicted, answer.job.data_parallel
    resident = figures.weight_mib + figures.lora_mib + figures.optimizer_state_mib
    activations = max(figures.activation_mib, figures.peak_forward_mib - resident)
    return {
        "weights": figures.weight_mib,
        "adapters": figures.lora_mib,
        "optimizer": figures.optimizer_state_mib,
        "gradients": figures.gradient_total_mib,
        "layers": activations - figures.activation_logits_mib,
        "activations": activations,
        "unsharded": (resident + figures.gradient_total_mib) * max(1, cards / 2 - 1),
        "offloaded": figures.trainable_params * _STATE_BYTES / cards / MIB,
    }
