"""fitcheck measure"""

from pathlib import Path
from typing import Annotated

import typer

from fitcheck import api
from fitcheck.analysis.runs.compare import summarize
from fitcheck.analysis.runs.measuring import reports
from fitcheck.cli import output
from fitcheck.cli.options import OUTPUT, AsJson, Given, Html, Like, ModelName, NoCache, Recipes, takes
from fitcheck.report.comparison import show_run
from fitcheck.sources.files import write_atomically
from fitcheck.spec.job import Job
from fitcheck.spec.run import Comparison, MeasureSettings


@takes("options", Job)
@takes("settings", MeasureSettings)
def measure(
    model: ModelName = None,
    *,
    options: Given,
    settings: Given,
    recipe: Recipes = None,
    like: Like = None,
    no_predict: Annotated[bool, typer.Option("--no-predict", help="Only measure.")] = False,
    no_cache: NoCache = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the run file.", rich_help_panel=OUTPUT)
    ] = None,
    html: Html = None,
    as_json: AsJson = False,
) -> int:
    """Run the step on a real device, and set the prediction against it. Out of memory exits 1.

    fitcheck measure Qwen/Qwen3-0.6B --random-weights --out run.json

    fitcheck measure Qwen/Qwen3-8B --qlora --device null --gpu h100

    torchrun --nproc-per-node 2 -m fitcheck measure Qwen/Qwen3-0.6B --parallel fsdp2
    """
    file = api.measure(
        model,
        recipe=recipe,
        like=like,
        predict=not no_predict,
        cache=not no_cache,
        warn=output.warn_once,
        **options,
        **settings,
    )
    if not reports(file):
        return 0
    if as_json:
        output.show_json(file)
    else:
        output.show(show_run(file, file.compared))
        output.write(f"\n{file.markdown_row}\n" if file.markdown_row else "")
    if out:
        write_atomically(out, file.model_dump_json(indent=1) + "\n")
    compared = [file.compared] if file.compared else []
    output.save_html(Comparison(runs=compared, summary=summarize(compared)) if compared else file, html)
    return 1 if file.measured.oom else 0
