"""A result in a notebook: the terminal's view, as HTML that takes the notebook's own colours."""

import io

from rich.console import Console

from fitcheck.report.views import view
from fitcheck.spec.estimate import Result

_FONTS = "Menlo,Consolas,'DejaVu Sans Mono',monospace"
_FRAME = f'<pre style="font-family:{_FONTS};line-height:1.25;overflow-x:auto">{{code}}</pre>'


def as_html(result: Result) -> str:
    console = Console(
        file=io.StringIO(), record=True, width=96, markup=False, highlight=False, emoji=False, force_jupyter=False
    )
    console.print(view(result), crop=False)
    return console.export_html(code_format=_FRAME, inline_styles=True)
