"""fitcheck profile"""

from pathlib import Path
from typing import Annotated

import typer

from fitcheck import api
from fitcheck.cli import output
from fitcheck.cli.options import OUTPUT, AsJson, CalibrationPath, Given, Html, Like, NoCache, Recipes, takes
from fitcheck.report import profiling as report
from fitcheck.spec.job import Job
from fitcheck.spec.profiling import ProfileSettings


@takes("options", Job)
@takes("settings", ProfileSettings)
def profile(
    target: Annotated[
        str | None,
        typer.Argument(metavar="ENTRY.py|MODEL", help="An entry file, which is run, or a model.", show_default=False),
    ] = None,
    *,
    options: Given,
    settings: Given,
    recipe: Recipes = None,
    like: Like = None,
    calibration: CalibrationPath = None,
    no_cache: NoCache = False,
    explain: Annotated[bool, typer.Option("--explain", help="List every row.", rich_help_panel=OUTPUT)] = False,
    chrome_trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.", rich_help_panel=OUTPUT)
    ] = None,
    snapshot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a snapshot for torch's memory visualizer.", rich_help_panel=OUTPUT),
    ] = None,
    html: Html = None,
    as_json: AsJson = False,
) -> int:
    """Attribute memory, FLOPs and time to modules and lines of code.

    An entry file defines model_provider(), input_provider(batch_size) and iteration_provider(model).

    fitcheck profile examples/resnet.py --gpu t4 --batch-size 64
    """
    with output.working("Tracing the step"):
        result = api.profile(
            target,
            recipe=recipe,
            like=like,
            calibration=calibration,
            cache=not no_cache,
            chrome_trace=chrome_trace,
            snapshot=snapshot,
            **options,
            **settings,
        )
    output.warn(result.warnings if as_json else ())
    output.answer(result, lambda answer: report.show(answer, explain), as_json, html)
    output.close_with_the_verdict(result, as_json)
    return 1 if result.checkpointing and result.checkpointing.blocks is None else result.verdict.exit_code
