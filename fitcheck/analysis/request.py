"""From what the user gave (a model, recipes, options) to a model and a job."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fitcheck.sources.gpus import choose_gpu
from fitcheck.sources.models import find_model
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Estimate
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.recipe import RecipeReading


class Request(NamedTuple):
    model: Model
    job: Job
    recipes: list[RecipeReading]
    fixed: dict[str, Any]
    """The options that the user gave outright. A search leaves these alone."""

    @property
    def warnings(self) -> list[str]:
        return [line for reading in self.recipes for line in reading.warnings]

    def job_with(self, changes: dict[str, Any]) -> Job:
        """The job that the user gets by making these changes, in the options or in the recipe. None withdraws one."""
        return self.job.but(**changes)

    def recipe_lines(self, changes: dict[str, Any]) -> list[str]:
        """The changes as lines for the user's recipe; none without a recipe."""
        from fitcheck.sources.recipes.edits import lines_for

        return lines_for(self.recipes[0].tool, changes) if self.recipes else []

    def qualify(self, answer: Estimate, strict: bool = False) -> Estimate:
        """Adds to an answer what the recipes say, and what they leave unknown."""
        answer.recipes = self.recipes
        answer.warnings += self.warnings
        return answer


def resolve(
    model: str | os.PathLike[str] | None, options: dict[str, Any], recipes: Sequence[str | Path] = ()
) -> Request:
    fixed = {name: value for name, value in options.items() if value is not None}
    if not recipes:
        job = Job.of(**fixed)
        if model is None:
            raise FitcheckError("no model is given. Name one, such as Qwen/Qwen3-8B, or pass --recipe FILE.")
        return Request(find_model(str(model)), job, [], fixed)
    from fitcheck.sources.recipes import combine, read_recipes

    readings = read_recipes([Path(path) for path in recipes], choose_gpu(fixed.get("gpu"))[0].half)
    name = model or next((reading.model for reading in readings if reading.model), None)
    if name is None:
        raise FitcheckError(f"{recipes[0]} names no model. Give MODEL beside --recipe.")
    found = find_model(str(name))
    return Request(found, combine(readings, fixed, found), readings, fixed)
