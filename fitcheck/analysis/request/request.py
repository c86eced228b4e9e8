"""A model and a job, with the way to change the job and to qualify an answer about it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fitcheck.analysis.request import unmodelled
from fitcheck.sources.gpus import choose_gpu
from fitcheck.sources.models import find_model
from fitcheck.spec.errors import FitcheckError, Unsupported
from fitcheck.spec.estimate import Estimate
from fitcheck.spec.job import Job, settled_by
from fitcheck.spec.model import Model
from fitcheck.spec.recipe import RecipeReading

if TYPE_CHECKING:
    from fitcheck.sources.recipes.recipe import Outcome, Recipe

_OUTSIDE_THE_RECIPE = ("gpu", "vram_mib", "torch_version", "num_gpus", "gpus_per_node", "alloc_conf")
"""What is set where the job is launched."""
_FOLLOW_THE_QUANTIZATION = ("kbit_prep", "double_quant")
"""A tool that has no key for these decides them by itself."""
_MOST_NAMED = 10


class Request(NamedTuple):
    model: Model
    job: Job
    recipes: list[RecipeReading]
    fixed: dict[str, Any]
    """The options that the user gave outright, `like` among them. A search leaves these alone."""
    recipe: Recipe | None = None

    @property
    def warnings(self) -> list[str]:
        return [line for reading in self.recipes for line in reading.warnings]

    def job_with(self, changes: dict[str, Any]) -> Job:
        """The job that the user gets by making these changes, in the options or in the recipe. None withdraws one."""
        if self.recipe is None:
            return self.job.but(**changes)
        job = self._changed(self.recipe, changes).job
        missed = _missed(job, changes)
        return self._changed(self.recipe, changes, also=missed).job if missed else job

    def can_change(self, changes: dict[str, Any]) -> bool:
        """False where the user's tool has no key for one of the changes, or ignores it for this model."""
        if self.recipe is None or self.recipe.main is None:
            return True
        try:
            return not _missed(self._changed(self.recipe, changes).job, changes)
        except FitcheckError:
            return False

    def recipe_lines(self, changes: dict[str, Any]) -> list[str]:
        """The changes as lines for the user's recipe; none without a recipe."""
        if self.recipe is None or self.recipe.main is None:
            return []
        lines = self._changed(self.recipe, changes).lines
        if changes.get("alloc_conf", self.job.alloc_conf) != self.job.alloc_conf:
            lines.append(f"# before the launch: export PYTORCH_CUDA_ALLOC_CONF={changes['alloc_conf'] or ''}")
        if changes.get("num_gpus") not in (None, self.job.num_gpus):
            lines.append(f"# launch on {changes['num_gpus']} cards")
        return lines

    def judge(self, answer: Estimate, strict: bool = False) -> Estimate:
        """`qualify` for the user's own job. It gets no verdict where only an unmodelled key could save it."""
        reaches = {key: reach for reading in self.recipes for key, reach in reading.unmodelled.items()}
        if self.recipe and (keys := unmodelled.last_hopes(answer, reaches)):
            raise Unsupported(
                f"the tensors alone take {answer.predicted.peak_allocated_mib:,.0f} MiB of the card's "
                f"{answer.gpu.capacity_mib:,.0f}, but that leaves out what is not modelled and may lower them: "
                f"{', '.join(keys[:_MOST_NAMED])}. So there is no verdict. This gives one: {self.recipe.run_line()}"
            )
        return self.qualify(answer, strict)

    def qualify(self, answer: Estimate, strict: bool = False) -> Estimate:
        """A copy of the answer with what the recipes say, and with a band that allows for what they leave unknown."""
        warnings = self.warnings
        reaches = [reach for reading in self.recipes for reach in reading.unmodelled.values()]
        if self.recipes and answer.job.sharded and answer.job.num_gpus == 1 and "num_gpus" not in self.job.given:
            warnings.append("The recipe shards the job but does not say over how many cards; give --num-gpus.")
            reaches.append(unmodelled.ANY_NUMBER_OF_CARDS)
        if strict and warnings:
            raise Unsupported(f"--strict gives no verdict with a warning about the recipe: {' '.join(warnings)}")
        assumptions = [line for reading in self.recipes for line in reading.assumptions]
        if not self.recipes:
            assumptions += _differences_from_trl(answer.job, self.fixed)
        qualified = answer.model_copy(
            update={
                "recipes": self.recipes,
                "warnings": list(dict.fromkeys(answer.warnings + warnings)),
                "assumptions": list(dict.fromkeys(answer.assumptions + assumptions)),
            }
        )
        return unmodelled.widened(qualified, reaches) if reaches else qualified

    def _changed(self, recipe: Recipe, changes: dict[str, Any], also: dict[str, Any] | None = None) -> Outcome:
        """`also` are changes that the tool has no key for."""
        made = {name: value for name, value in changes.items() if value is not None}
        if "no_lora" in changes:
            made["no_lora"] = bool(changes["no_lora"])
        explicit = {name: value for name, value in self.fixed.items() if name not in changes and name != "like"}
        explicit |= {name: value for name, value in made.items() if name in _OUTSIDE_THE_RECIPE or not recipe.main}
        return _read(recipe, self.model, explicit | (also or {}), made)


def _missed(job: Job, changes: dict[str, Any]) -> dict[str, Any]:
    """The changes that the job does not show."""
    optional = _FOLLOW_THE_QUANTIZATION if "quant" in changes else ()
    wanted = {name: value for name, value in changes.items() if value is not None and name not in optional}
    if "no_lora" in changes:
        wanted["no_lora"] = bool(changes["no_lora"])
    return {name: value for name, value in wanted.items() if getattr(job, name) != value}


def _differences_from_trl(job: Job, fixed: dict[str, Any]) -> list[str]:
    """--loop sft is TRL's step, with fitcheck's defaults for whatever the user did not give."""
    if job.loop not in ("sft", "dpo"):
        return []
    given = settled_by(fixed)
    defaults = {
        "batch_size": (8, "batch 8"),
        "seq_len": (1024, "1,024 tokens"),
        "precision": ("fp32", "fp32 weights"),
        "autocast": ("bf16", "bf16 autocast"),
        "grad_checkpoint": (True, "checkpointing"),
    }
    if not job.no_lora:
        defaults |= {"lora_targets": ("minimal", "LoRA on q and v"), "lora_dropout": (0.05, "dropout 0.05")}
    differing = [
        words for name, (value, words) in defaults.items() if name not in given and getattr(job, name) != value
    ]
    return [f"TRL's own defaults differ: {', '.join(differing)}. --like trl takes them."] if differing else []


def _read(recipe: Recipe, model: Model, explicit: dict[str, Any], changes: dict[str, Any]) -> Outcome:
    gpu, _ = choose_gpu(Job.of(gpu=explicit.get("gpu")).gpu)
    outcome = recipe.read(model, gpu, explicit, changes)
    length_is_given = "seq_len" in explicit | changes or ("seq_len" in outcome.job.given and not recipe.is_like)
    return outcome if length_is_given else outcome._replace(job=_within_context(outcome.job, model))


def _within_context(job: Job, model: Model) -> Job:
    """The default length is at most the model's own."""
    if model.context_length and 0 < model.context_length < job.seq_len:
        return job.but(seq_len=model.context_length)
    return job


def resolve(model: str | os.PathLike[str] | None, options: dict[str, Any], recipes: Sequence[object] = ()) -> Request:
    fixed = {name: value for name, value in options.items() if value is not None}
    explicit = {name: value for name, value in fixed.items() if name != "like"}
    if not recipes and "like" not in fixed:
        job = Job.of(**explicit)
        if model is None:
            raise FitcheckError("no model is given. Name one, such as Qwen/Qwen3-8B, or pass --recipe FILE.")
        found = find_model(str(model))
        return Request(found, job if "seq_len" in fixed else _within_context(job, found), [], fixed)
    from fitcheck.sources.recipes.recipe import Recipe  # YAML is loaded for recipes alone.

    recipe = Recipe(recipes, fixed.get("like"))
    name = model or recipe.model_name()
    if name is None:
        raise FitcheckError(f"{recipe.sources[0].name} names no model. Give MODEL beside it.")
    found = find_model(str(name))
    outcome = _read(recipe, found, explicit, {})
    return Request(found, outcome.job, outcome.readings, fixed, recipe)
