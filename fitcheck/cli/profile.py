"""fitcheck profile"""

from pathlib import Path
from typing import Annotated

import typer

from fitcheck.analysis.estimator import Estimator
from fitcheck.analysis.profiler import Profiler
from fitcheck.analysis.request import resolve
from fitcheck.cli import output
from fitcheck.cli.options import OUTPUT, AsJson, Given, Html, NoCache, ProfilePath, Recipes, takes
from fitcheck.replay.snapshot import memory_snapshot
from fitcheck.report import profiling as report
from fitcheck.sources.files import write_atomically
from fitcheck.spec.errors import FitcheckError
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
    profile: ProfilePath = None,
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
    how = ProfileSettings.of(**settings)
    if target and target.lower().endswith(".py"):
        from fitcheck.profiling.subject import from_file

        if recipe:
            raise FitcheckError(f"--recipe describes a transformers job, and {target} defines its own step. Drop it.")
        profiler = Profiler.of_own_code(from_file(Path(target)), options, how, profile)
    else:
        model, job, readings, _ = resolve(target, options, recipe or ())
        output.warn(line for reading in readings for line in reading.warnings)
        profiler = Profiler(Estimator.of(model, profile, not no_cache), job, how)
    with output.working("Tracing the step"):
        result, tape = profiler.profile()
    if chrome_trace:
        write_atomically(chrome_trace, report.chrome_trace(result, tape.ops, profiler.roofline.seconds))
    if snapshot:
        write_atomically(snapshot, memory_snapshot(tape, profiler.device.target(profiler.job).torch_version))
    output.answer(result, lambda answer: report.show(answer, explain), as_json, html)
    return 1 if result.checkpointing and result.checkpointing.blocks is None else result.verdict.exit_code
