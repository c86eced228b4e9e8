"""A result in a notebook: the terminal's view, as HTML that takes the notebook's own colours."""

import io
from typing import Any

from rich.console import Console, Group, RenderableType

from fitcheck.report import advice, command, comparison, diagnosis, estimate, plan, profiling, serving
from fitcheck.spec.estimate import Estimate, Result

_FRAME = (
    "<pre style=\"font-family:Menlo,Consolas,'DejaVu Sans "
    "Mono',monospace;line-height:1.25;overflow-x:auto\">{code}</pre>"
)


def _estimate(answer: Estimate) -> RenderableType:
    return Group(estimate.show(answer), *([advice.show_advice(answer, answer.advice)] if answer.advice else []))


_VIEWS: dict[str, Any] = {
    "Estimate": _estimate,
    "CommandEstimate": command.show,
    "ModelProfile": profiling.show,
    "Benchmark": profiling.show_benchmark,
    "Comparison": comparison.show,
    "Calibration": comparison.show_calibration,
    "RunFile": lambda file: comparison.show_run(file, None),
    "Plan": plan.show,
    "Diagnosis": diagnosis.show,
    "ServingEstimate": serving.show,
}


def as_html(result: Result) -> str:
    console = Console(
        file=io.StringIO(), record=True, width=96, markup=False, highlight=False, emoji=False, force_jupyter=False
    )
    console.print(_VIEWS[type(result).__name__](result), crop=False)
    return console.export_html(code_format=_FRAME, inline_styles=True)
