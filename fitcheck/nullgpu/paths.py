"""Whose code a file is."""

import os
import re
from functools import cache
from pathlib import Path

OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep
_COPY = re.compile(r".*/fitcheck-run-[^/]*/folder(?=/)")
"""Where the working folder is copied to, on a system with no overlay."""
_PYTHONS_OWN = re.compile(r"<frozen|<string>|.*/lib(64)?/python3\.\d+t?/|.*/fitcheck-run-[^/]*/notebook\.py")


def is_installed(path: str) -> bool:
    """Whether a file is a library's. fitcheck's own are not, though it is installed too."""
    return "-packages/" in path and not path.startswith(OWN_FOLDER)


@cache
def is_users(path: str) -> bool:
    """Whether a file is neither installed, nor Python's, nor fitcheck's, nor the script that starts a tool."""
    starts_a_tool = Path(path).parent.name == "bin" and not path.endswith(".py")
    is_generated = path.startswith("<eval_with_key>") or "/torchinductor_" in path
    return not (
        is_installed(path) or path.startswith(OWN_FOLDER) or _PYTHONS_OWN.match(path) or starts_a_tool or is_generated
    )


@cache
def short_path(path: str) -> str:
    if is_installed(path):
        return path.rpartition("-packages/")[2]
    return _COPY.sub("", path).removeprefix(_COPY.sub("", str(Path.cwd())) + os.sep)
