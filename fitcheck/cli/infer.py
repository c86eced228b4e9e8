"""fitcheck infer"""

from typing import Annotated

import typer

from fitcheck import api
from fitcheck.cli import output
from fitcheck.cli.options import AsJson, CalibrationPath, Given, Html, NoCache, takes
from fitcheck.report.serving import show
from fitcheck.spec.serving import Serving


@takes("options", Serving)
def infer(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a folder or a config.json.", show_default=False)
    ],
    *,
    options: Given,
    calibration: CalibrationPath = None,
    no_cache: NoCache = False,
    html: Html = None,
    as_json: AsJson = False,
) -> int:
    """Predict what serving takes: weights, KV cache and concurrent requests.

    fitcheck infer Qwen/Qwen3-8B --gpu 4090 --batch-size 4 --seq-len 8192

    fitcheck infer Qwen/Qwen3-32B --runtime vllm --gpu h100 --tensor-parallel-size 2
    """
    with output.working("Tracing the model"):
        answer = api.infer(model, calibration=calibration, cache=not no_cache, **options)
    output.warn(answer.warnings if as_json else ())
    output.answer(answer, show, as_json, html)
    return answer.verdict.exit_code
