"""Where answers, progress and warnings go."""

import codecs
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from fitcheck.spec.errors import FitcheckError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from fitcheck.spec.estimate import Footprint, Result


Shown = TypeVar("Shown", bound="Result")


_IN_ASCII = dict(zip("×·µ√█▚▓▞▒░▁▂▃▄▅▆▇", "x.uv#%@+=-_.,:=+*", strict=True))


def survive_any_encoding() -> None:
    """A pipe on Windows, or the C locale, cannot carry the bars' glyphs. A closed stream carries nothing."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115 - it lasts as long as the program

    def substitute(error: Any) -> tuple[str, int]:
        return "".join(_IN_ASCII.get(char, "?") for char in error.object[error.start : error.end]), error.end

    codecs.register_error("fitcheck", substitute)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fitcheck")


def write(content: str) -> None:
    """A reader that has gone away is not an error: the exit code still carries the verdict."""
    try:
        sys.stdout.write(content)
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise FitcheckError(
                f"cannot write the answer: {error.strerror}. Free space or redirect it elsewhere."
            ) from None


def show(view: "RenderableType") -> None:
    from rich.console import Console

    # Rich flushes its file even when it captures, so it gets one that cannot fail.
    real, drawn = Console(), io.StringIO()
    like_stdout: dict[str, Any] = {
        "force_terminal": real.is_terminal,
        "color_system": real.color_system,
        "width": real.width,
    }
    Console(file=drawn, markup=False, highlight=False, emoji=False, **like_stdout).print(view, crop=False)
    write("".join(line.rstrip() + "\n" for line in drawn.getvalue().splitlines()))


def show_json(answer: "Result | dict[str, Any]", **settings: Any) -> None:
    data = answer if isinstance(answer, dict) else answer.model_dump(mode="json", **settings)
    write(json.dumps(data, indent=1) + "\n")


def answer(result: Shown, view: Callable[[Shown], "RenderableType"], as_json: bool, html: Path | None = None) -> None:
    save_html(result, html)
    if as_json:
        show_json(result)
    else:
        show(view(result))


def close_with_the_verdict(answer: "Footprint", as_json: bool) -> None:
    """In a terminal the report's first line has scrolled away by now."""
    if sys.stdout.isatty() and not as_json:
        from fitcheck.report.footprint import closing_line

        show(closing_line(answer))


def warn(lines: Iterable[str], label: str = "warning") -> None:
    for line in lines:
        remark(f"{label}: {''.join(char if char.isprintable() else ' ' for char in line)}\n")


def remark(text: str) -> None:
    """Where stderr is full or gone, the remark is lost and the exit code stays what it would have been."""
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Python flushes the stream again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@cache
def warn_once(line: str) -> None:
    warn([line])


def save_html(answer: "Result", path: Path | None) -> None:
    if path is not None:
        from fitcheck import api

        api.save_html(answer, path)


@contextmanager
def working(message: str) -> Iterator[Callable[[str], None]]:
    """A spinner on stderr, where that is a terminal. Gives a function that changes its text."""
    with progress(message, quiet=not sys.stderr.isatty()) as tell:
        yield tell


@contextmanager
def progress(message: str, quiet: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a function that says what is going on: beside a spinner in a terminal, and in a line elsewhere."""
    if quiet or not sys.stderr.isatty():
        yield (lambda _: None) if quiet else cache(lambda news: warn([news], label="fitcheck"))
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    from fitcheck.report.text import text

    spinner = Spinner("dots", text(message))
    with Live(spinner, console=Console(stderr=True), transient=True, refresh_per_second=6, redirect_stdout=False):
        yield lambda news: spinner.update(text=text(news))


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Being terminated, or losing the terminal, unwinds as Ctrl-C does, so that what was started is ended."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
