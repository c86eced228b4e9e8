"""Tells of the exception that ends a process, with its traceback."""

import atexit
import sys
import traceback
from typing import Any

from ...nullgpu.imports import after_import
from ...nullgpu.paths import OWN_FOLDER
from . import channel
from .patches import around


def watch() -> None:
    atexit.register(tell_of_last)
    after_import("multiprocessing.process", _adapt_multiprocessing)


def tell_of_last() -> None:
    _tell(getattr(sys, "last_value", None))


def _adapt_multiprocessing(module: Any) -> None:
    """Its children print their exception themselves, and their parent says only that they died."""

    @around(module.BaseProcess, "run")
    def run(target: Any, process: Any) -> None:
        try:
            target(process)
        except Exception as error:
            _tell(error)
            raise


def _tell(error: BaseException | None) -> None:
    if error is not None:
        own = (OWN_FOLDER, str(channel.folder() / "notebook.py"))
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(own)]
        places = [(frame.filename, frame.lineno, frame.line) for frame in frames]
        channel.tell("crash", "".join(traceback.format_exception_only(type(error), error)).strip(), frames=places)
