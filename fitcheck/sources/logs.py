"""Whatever holds a failure (text, a file, a stream, an exception) as a stream of bytes."""

import io
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fitcheck.spec.errors import FitcheckError


@contextmanager
def opened(log: Any) -> Iterator[tuple[BinaryIO, str]]:
    """The stream, and what to call it in a message."""
    if isinstance(log, BaseException):
        log = "".join(traceback.format_exception(log))
    if isinstance(log, str):
        log = log.encode(errors="replace")
    if isinstance(log, bytes):
        yield io.BytesIO(log), "the text"
    elif isinstance(log, os.PathLike):
        try:
            with Path(log).open("rb") as stream:
                yield stream, str(log)
        except OSError as error:
            raise FitcheckError(
                f"cannot read {str(log)[:80]}: {error.strerror}. Give a file, or pipe the message in."
            ) from None
    elif isinstance(log, io.BufferedIOBase):
        yield log, "the input"  # type: ignore[misc]
    else:
        raise FitcheckError(f"cannot diagnose a {type(log).__name__}. Give the log's text, its Path or the exception.")
