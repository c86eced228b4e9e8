"""The lines of code that read a value which is not real, and what they were given."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .values import Kind

_GIVEN = {
    Kind.NUMBER: "a float reads as 1 and a flag as false, so the loss is finite",
    Kind.NO_OVERFLOW: "no gradient overflows",
    Kind.TOKEN: "an ordinary token is chosen, so generation never ends early",
    Kind.ROUTING: "choices are spread evenly, as are tokens over experts",
    Kind.SELECTION: "a mask selects everything",
}
_OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Read(NamedTuple):
    line: str
    given: str
    decides_sizes: bool
    """With other values, tensors could have had other sizes."""

    def sentence(self) -> str:
        return f"{self.line} reads a value that the null GPU does not compute: {self.given}."


_reads: dict[Read, None] = {}


def note(kind: Kind, decides_sizes: bool = False) -> None:
    if kind is not Kind.REAL:
        given = _GIVEN[Kind.NUMBER if kind is Kind.HOLLOW else kind]
        _reads[Read(_reading_line(), given, decides_sizes or kind in (Kind.ROUTING, Kind.SELECTION))] = None


def noted() -> list[Read]:
    return list(_reads)


def _reading_line() -> str:
    """The innermost line outside torch and fitcheck, else the innermost line of torch."""
    frame, in_torch = sys._getframe(1), None
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith((_OWN_FOLDER, "<frozen")):
            line = f"{short_path(path)}:{frame.f_lineno}"
            if not line.startswith("torch/") and (is_installed(path) or is_users(path)):
                return line
            in_torch = in_torch or line
        frame = frame.f_back  # type: ignore[assignment]
    return in_torch or "one of torch's kernels"


def is_installed(path: str) -> bool:
    return "-packages/" in path


@cache
def is_users(path: str) -> bool:
    """Whether a file is neither installed, nor Python's, nor fitcheck's."""
    return not is_installed(path) and not path.startswith((_OWN_FOLDER, _STANDARD_LIBRARY, "<frozen"))


@cache
def short_path(path: str) -> str:
    if is_installed(path):
        return path.rpartition("-packages/")[2]
    return path.removeprefix(str(Path.cwd()) + os.sep)
