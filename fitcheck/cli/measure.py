"""fitcheck measure"""

import os
from pathlib import Path
from typing import Annotated

import typer

from fitcheck.analysis.compare import Predictor, summarize
from fitcheck.analysis.measuring import add_prediction, measure_job
from fitcheck.analysis.request import resolve
from fitcheck.cli import output
from fitcheck.cli.options import OUTPUT, AsJson, Given, Html, ModelName, NoCache, Recipes, takes
from fitcheck.report.comparison import markdown_row, show_run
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
    how, request = MeasureSettings.of(**settings), resolve(model, options, recipe or ())
    output.warn(line for reading in request.recipes for line in reading.warnings)
    file = measure_job(request, how, output.warn)
    if os.environ.get("RANK", "0") != "0" and not file.measured.oom:
        return 0
    said = len(file.warnings)
    with output.working("Tracing the same step"):
        compared = None if no_predict else add_prediction(file, Predictor(use_cache=not no_cache))
    output.warn(file.warnings[said:])
    file.markdown_row = markdown_row(compared) if compared else None
    if as_json:
        output.show_json(file)
    else:
        output.show(show_run(file, compared))
        output.write(f"\n{file.markdown_row}\n" if file.markdown_row else "")
    if out:
        write_atomically(out, file.model_dump_json(indent=1) + "\n")
    output.save_html(Comparison(runs=[compared], summary=summarize([compared])) if compared else file, html)
    return 1 if file.measured.oom else 0
