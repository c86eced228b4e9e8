"""The values of --loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from fitcheck.spec.techniques.entry import Technique

if TYPE_CHECKING:
    from fitcheck.spec.facts import Facts
    from fitcheck.spec.gpu import Gpu
    from fitcheck.spec.job import Job


class LoopEntry(Technique):
    under_trainer = False
    under_trl = False
    own_loss = "standard"
    """The loss that it computes unless --loss names another."""


class Plain(LoopEntry):
    name = module = "plain"


class Trainer(LoopEntry):
    name = module = "trainer"
    under_trainer = True

    def implies(self, given: dict[str, Any]) -> dict[str, Any]:
        implied: dict[str, Any] = {"master_weights": False}
        if "optimizer_dtype" not in given:
            implied["optimizer"] = "adamw-fused"
        return implied

    def contradictions(self, job: Job) -> Iterator[str]:
        if job.keep_outputs:
            yield "--keep-outputs describes a hand-written loop. Drop it, or use --loop plain."


class Sft(Trainer):
    name = module = "sft"
    under_trl = True
    own_loss = "chunked"

    def implies(self, given: dict[str, Any]) -> dict[str, Any]:
        """TRL does not call prepare_model_for_kbit_training."""
        return super().implies(given) | {"kbit_prep": "none"}

    def assumptions(self, job: Job, facts: Facts) -> Iterable[str]:
        if job.loss == "standard" and job.dpo_logits == "none":
            yield "TRL's chunked loss is in use, and every token has a label."


class Dpo(Sft):
    name = module = "dpo"

    def refusals(self, job: Job, gpu: Gpu | None) -> Iterator[str]:
        if job.dpo_logits != "none" and job.loss != "standard":
            yield "--dpo-logits makes all logits, which a fused loss does not. Drop --loss."
        elif job.dpo_logits == "none" and job.computed_loss != "chunked":
            yield "DPOTrainer always uses TRL's chunked log-probabilities. Drop --loss."


LOOPS = {loop.name: loop for loop in (Plain(), Trainer(), Sft(), Dpo())}
