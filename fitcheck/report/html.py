"""Lays a result's view out as one self-contained page, which needs no network and runs no script."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.console import Group
from rich.table import Table
from rich.text import Text

from fitcheck.report.charts import Chart
from fitcheck.report.text import Notes, TerminalOnly
from fitcheck.report.views import view
from fitcheck.spec.estimate import Result
from fitcheck.spec.version import __version__


class Span(NamedTuple):
    text: str
    style: str
    """Rich's words, such as "bold green", which the page's style sheet has as classes."""


Words = list[Span]


@dataclass
class Block:
    """One part of a page. The template has a layout for each kind."""

    kind: str
    words: Words = field(default_factory=list)
    rows: list[list[Words]] = field(default_factory=list)
    right_aligned: list[bool] = field(default_factory=list)
    svg: str = ""


def page(result: Result) -> str:
    blocks = list(_blocks(view(result, explain=True)))
    heading = blocks.pop(0).words if blocks[0].kind == "text" else [Span(type(result).__name__, "")]
    environment = Environment(loader=PackageLoader("fitcheck.report"), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        title=getattr(result, "model_id", type(result).__name__),
        heading=heading,
        sections=[(kind, list(alike)) for kind, alike in groupby(blocks, key=lambda block: block.kind)],
        version=__version__,
    )


def _blocks(part: object) -> Iterator[Block]:
    match part:
        case Group():
            for inner in part.renderables:
                yield from _blocks(inner)
        case TerminalOnly():
            yield from _blocks(part.on_a_page)
        case "":
            pass
        case Text() | str():
            is_code = isinstance(part, Text) and part.no_wrap
            yield Block("code" if is_code else "text", _words(part))
        case Notes():
            if part.lines:
                yield Block("notes", [Span(part.label.strip(), part.style)], [[_words(line)] for line in part.lines])
        case Table():
            if part.row_count:
                columns = [[_words(column.header), *map(_words, column.cells)] for column in part.columns]
                rows = [list(row) for row in zip(*columns, strict=True)]
                yield Block("table", rows=rows, right_aligned=[column.justify == "right" for column in part.columns])
        case Chart():
            yield Block("chart", _words(part.title), svg=part.svg())
        case _:
            raise TypeError(f"a page has no layout for {type(part).__name__}: build views from report/text.py")


def _words(value: object) -> Words:
    if not isinstance(value, Text):
        return [Span(str(value), "")]
    edges = sorted({edge for span in value.spans for edge in (span.start, span.end)})
    return [
        Span(piece.plain, " ".join([str(value.style), *(str(span.style) for span in piece.spans)]).strip())
        for piece in value.divide(edges)
        if piece.plain
    ]
