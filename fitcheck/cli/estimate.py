"""fitcheck estimate"""

import sys
from typing import Annotated

import typer

from fitcheck.analysis.estimator import Estimator
from fitcheck.analysis.request import resolve
from fitcheck.cli import output
from fitcheck.cli.options import OUTPUT, AsJson, Engine, Given, Html, ModelName, NoCache, ProfilePath, Recipes, takes
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.job import Job


@takes("options", Job)
def estimate(
    model: ModelName = None,
    *,
    options: Given,
    recipe: Recipes = None,
    engine: Engine = "trace",
    profile: ProfilePath = None,
    no_cache: NoCache = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Go down to modules and tensors.", rich_help_panel=OUTPUT)
    ] = False,
    advise: Annotated[
        bool | None,
        typer.Option(
            help="Search for what else fits. Default: in a terminal.", rich_help_panel=OUTPUT, show_default=False
        ),
    ] = None,
    html: Html = None,
    as_json: AsJson = False,
) -> int:
    """Predict the peak GPU memory of one training step.

    fitcheck estimate meta-llama/Llama-3.1-8B --qlora --gpu 4090

    fitcheck estimate --recipe train.yaml --gpu a100-80
    """
    request = resolve(model, options, recipe or ())
    estimator, job, engine = Estimator.of(request.model, profile, not no_cache), request.job, engine.lower()
    with output.working(_provisional(estimator, job)):
        answer = estimator.estimate(job, engine)
    answer.recipes = request.recipes
    if as_json:
        output.warn([*answer.warnings, *(line for reading in request.recipes for line in reading.warnings)])
    else:
        from fitcheck.report.estimate import show

        output.show(show(answer, explain))
    if advise or (advise is None and engine == "trace" and not as_json and sys.stdout.isatty()):
        from fitcheck.analysis.advice import Advisor
        from fitcheck.report.estimate import show_advice

        try:
            with output.working("Looking for what else fits (Ctrl-C skips this)"):
                answer.advice = Advisor(estimator, engine).advise(job, answer)
        except KeyboardInterrupt:
            if advise:
                raise
        if answer.advice and not as_json:
            output.show(show_advice(answer, answer.advice))
    output.save_html(answer, html)
    if as_json:
        output.show_json(answer, exclude=None if explain else {"timeline"})
    return answer.verdict.exit_code


def _provisional(estimator: Estimator, job: Job) -> str:
    """What the spinner says: the formula's figure, where there is one and someone to see it."""
    try:
        guess = estimator.estimate(job, "formula") if sys.stderr.isatty() else None
    except FitcheckError:
        guess = None
    return "Tracing the step" + (
        f"; provisional, by formula: about {guess.predicted.process_mib:,.0f} MiB" if guess else ""
    )
