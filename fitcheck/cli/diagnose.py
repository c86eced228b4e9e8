"""fitcheck diagnose"""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from fitcheck.analysis import diagnose as analysis
from fitcheck.analysis.estimator import Estimator
from fitcheck.analysis.request import resolve
from fitcheck.cli import output
from fitcheck.cli.options import AsJson, Given, NoCache, Recipes, takes
from fitcheck.report.diagnosis import show
from fitcheck.spec.errors import FitcheckError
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
    no_cache: NoCache = False,
    as_json: AsJson = False,
) -> int:
    """Explain a CUDA out-of-memory message, a whole log or a torch memory snapshot.

    fitcheck diagnose train.log

    fitcheck diagnose train.log --model Qwen/Qwen3-8B --batch-size 4
    """
    job = None
    if model or recipe:
        request = resolve(model, options, recipe or ())
        job = Estimator.of(request.model, use_cache=not no_cache), request.job
    elif options:
        raise FitcheckError("the job's options need its model. Add --model NAME or --recipe FILE.")
    if log == "-" and sys.stdin.isatty():
        output.warn(["paste the message, then press Ctrl-D."], "diagnose")
    try:
        with nullcontext(sys.stdin.buffer) if log == "-" else Path(log).open("rb") as stream:
            result = analysis.diagnose(stream, "the input" if log == "-" else log, job)
    except OSError as error:
        raise FitcheckError(f"cannot read {log[:80]}: {error.strerror}. Give a file, or pipe the message in.") from None
    output.answer(result, show, as_json)
    return 0
