"""fitcheck diagnose"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fitcheck import api
from fitcheck.cli import output
from fitcheck.cli.options import AsJson, Given, Like, NoCache, Recipes, takes
from fitcheck.report.diagnosis import show
from fitcheck.spec.job import Job


@takes("options", Job)
def diagnose(
    log: Annotated[
        str,
        typer.Argument(
            metavar="[LOG]", help="A log or a memory snapshot. Default: standard input.", show_default=False
        ),
    ] = "-",
    *,
    options: Given,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="With the job's options: name the tensor that failed.")
    ] = None,
    recipe: Recipes = None,
    like: Like = None,
    no_cache: NoCache = False,
    as_json: AsJson = False,
) -> int:
    """Explain a CUDA out-of-memory message, a whole log or a torch memory snapshot.

    fitcheck diagnose train.log

    fitcheck diagnose train.log --model Qwen/Qwen3-8B --batch-size 4
    """
    if log == "-" and sys.stdin.isatty():
        output.warn(["paste the message, then press Ctrl-D."], "diagnose")
    source = sys.stdin.buffer if log == "-" else Path(log)
    result = api.diagnose(source, model, recipe=recipe, like=like, cache=not no_cache, **options)
    output.answer(result, show, as_json)
    return 0
