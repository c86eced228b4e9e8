"""fitcheck estimate"""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from fitcheck import api
from fitcheck.cli import output
from fitcheck.cli.options import (
    OUTPUT,
    AsJson,
    CalibrationPath,
    Engine,
    Given,
    Html,
    Like,
    ModelName,
    NoCache,
    Recipes,
    takes,
)
from fitcheck.spec.estimate import Estimate
from fitcheck.spec.job import Job


@takes("options", Job)
def estimate(
    model: ModelName = None,
    *,
    options: Given,
    recipe: Recipes = None,
    like: Like = None,
    engine: Engine = "trace",
    calibration: CalibrationPath = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Give no verdict if a recipe has a key that is not modelled.")
    ] = False,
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
    wants_advice = advise or (advise is None and engine.lower() == "trace" and not as_json and sys.stdout.isatty())
    shown: list[Estimate] = []
    with ExitStack() as spinner:
        tell = spinner.enter_context(output.working("Tracing the step"))

        def show_guess(guess: Estimate) -> None:
            tell(f"Tracing the step; provisional, by formula: about {guess.predicted.process_mib:,.0f} MiB")

        def show_verdict(answer: Estimate) -> None:
            nonlocal tell
            spinner.close()
            shown.append(answer)
            if as_json:
                output.warn(answer.warnings)
            else:
                from fitcheck.report.estimate import show

                output.show(show(answer, explain))
            if wants_advice:
                tell = spinner.enter_context(output.working("Looking for what else fits (Ctrl-C skips this)"))

        try:
            api.estimate(
                model,
                recipe=recipe,
                like=like,
                calibration=calibration,
                cache=not no_cache,
                engine=engine,
                strict=strict,
                advise=wants_advice,
                progress=lambda news: tell(news),
                provisional=show_guess if sys.stderr.isatty() else None,
                answered=show_verdict,
                **options,
            )
        except KeyboardInterrupt:
            if advise or not shown:
                raise
    answer = shown[0]
    if answer.advice and not as_json:
        from fitcheck.report.advice import show_advice

        output.show(show_advice(answer, answer.advice))
    output.save_html(answer, html)
    if as_json:
        output.show_json(answer, exclude=None if explain else {"timeline"})
    output.close_with_the_verdict(answer, as_json)
    return answer.verdict.exit_code
