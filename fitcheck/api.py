"""The Python API. Keyword options are the command line's, with underscores; bad input raises FitcheckError."""

import io
import shlex
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fitcheck.analysis import compare as comparing
from fitcheck.analysis import diagnose as diagnosing
from fitcheck.analysis import infer as inferring
from fitcheck.analysis.advice import Advisor
from fitcheck.analysis.command.answer import run_command
from fitcheck.analysis.estimator import Estimator
from fitcheck.analysis.plan import Planner
from fitcheck.analysis.profiler import Profiler
from fitcheck.analysis.request import resolve
from fitcheck.report.plan import add_commands
from fitcheck.running.attempt import Listener
from fitcheck.sources.files import write_atomically
from fitcheck.sources.models import find_model
from fitcheck.sources.runs import read_runs
from fitcheck.spec.base import Options
from fitcheck.spec.command import CommandEstimate, CommandSettings
from fitcheck.spec.diagnosis import Diagnosis
from fitcheck.spec.estimate import Estimate, Result
from fitcheck.spec.job import Job
from fitcheck.spec.plan import Plan, PlanSettings
from fitcheck.spec.profiling import ModelProfile, ProfileSettings
from fitcheck.spec.run import Comparison
from fitcheck.spec.serving import Serving, ServingEstimate

PathLike = str | Path
Recipes = PathLike | Sequence[PathLike]
Settings = TypeVar("Settings", bound=Options)


def estimate(
    model: PathLike | None = None,
    *,
    recipe: Recipes = (),
    engine: str = "trace",
    profile: PathLike | None = None,
    advise: bool = False,
    cache: bool = True,
    **options: Any,
) -> Estimate:
    """Predict the peak GPU memory of one training step."""
    request = resolve(model, options, _several(recipe))
    estimator = Estimator.of(request.model, profile, cache)
    answer = estimator.estimate(request.job, engine.lower())
    answer.recipes = request.recipes
    if advise:
        answer.advice = Advisor(estimator, engine.lower()).advise(request.job, answer)
    return answer


def run(
    command: str | Sequence[PathLike], *, progress: Callable[[str], None] | None = None, **options: Any
) -> CommandEstimate:
    """Really execute a command for a few steps, on the null GPU, and say whether it fits. This is no sandbox.

    A string is split as a shell would split it. `progress` is told what is going on.
    """
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    listener = Listener(progress or (lambda _: None), lambda text: warnings.warn(text, stacklevel=1))
    return run_command(words, CommandSettings.of(**options), listener)


def plan(
    model: PathLike | None = None,
    *,
    recipe: Recipes = (),
    profile: PathLike | None = None,
    cache: bool = True,
    **options: Any,
) -> Plan:
    """Search for the settings, sizes or cards that fit."""
    settings = _take(PlanSettings, options)
    request = resolve(model, options, _several(recipe))
    return add_commands(
        Planner(Estimator.of(request.model, profile, cache), request, settings).plan(), model, _several(recipe), profile
    )


def infer(model: PathLike, *, profile: PathLike | None = None, cache: bool = True, **options: Any) -> ServingEstimate:
    """Predict what serving takes."""
    return inferring.infer(Estimator.of(find_model(str(model)), profile, cache), Serving.of(**options))


def diagnose(log: str, model: PathLike | None = None, **options: Any) -> Diagnosis:
    """Explain the text of an out-of-memory message or log. With the job, name the tensor too."""
    job = None if model is None else (Estimator.of(find_model(str(model))), Job.of(**options))
    return diagnosing.diagnose(io.BytesIO(log.encode(errors="replace")), "the text", job)


def compare(*runs: PathLike) -> Comparison:
    """Predict run files again, and give the errors."""
    return comparing.compare(*read_runs(runs), comparing.Predictor())


def profile(
    model: Any,
    inputs: Any = None,
    *,
    iteration: Callable[[Any], Callable[..., Any]] | None = None,
    profile: PathLike | None = None,
    **options: Any,
) -> ModelProfile:
    """Profile an nn.Module with its inputs, an entry file, or a transformers model.

    A module is left untouched. Its step is AdamW on the sum of its output, unless `iteration`, a function like an
    entry file's iteration_provider, says otherwise.
    """
    from fitcheck.profiling import subject

    settings = _take(ProfileSettings, options)
    if isinstance(model, str | Path) and not str(model).endswith(".py"):
        return Profiler(Estimator.of(find_model(str(model)), profile), Job.of(**options), settings).profile()[0]
    own = (
        subject.from_file(Path(model))
        if isinstance(model, str | Path)
        else subject.from_module(model, inputs, iteration)
    )
    return Profiler.of_own_code(own, options, settings, profile).profile()[0]


def save_html(result: Result, path: PathLike) -> None:
    """Write an estimate, a plan, a comparison or a profile as one self-contained page."""
    from fitcheck.report.html import page

    write_atomically(Path(path), page(result))


def _several(recipe: Recipes) -> list[PathLike]:
    return [recipe] if isinstance(recipe, str | Path) else list(recipe)


def _take(kind: type[Settings], options: dict[str, Any]) -> Settings:
    return kind.of(**{name: options.pop(name) for name in kind.model_fields if name in options})
