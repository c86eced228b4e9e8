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
    atexit.register(lambda: _tell(getattr(sys, "last_value", None)))
    after_import("multiprocessing.process", _adapt_multiprocessing)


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
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if OWN_FOLDER not in frame.filename]
        places = [(frame.filename, frame.lineno, frame.line) for frame in frames]
        channel.tell("crash", "".join(traceback.format_exception_only(type(error), error)).strip(), frames=places)
