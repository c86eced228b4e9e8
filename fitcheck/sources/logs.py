"""Whatever holds a failure (text, a file, a stream, an exception) as a stream of bytes."""

import gzip
import io
import os
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from fitcheck.spec.errors import FitcheckError

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zX": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh9": "bzip2"}
"""Each format's first four bytes."""


@contextmanager
def opened(log: object) -> Iterator[tuple["io.BufferedReader[Any]", str]]:
    """The stream, unpacked if it is gzip, and what to call it in a message."""
    with _as_bytes(log) as (raw, name):
        stream = io.BufferedReader(cast(io.RawIOBase, raw))
        head = stream.peek(4)[:4]
        if head in _OTHER_ARCHIVES:
            raise FitcheckError(f"{name} is a {_OTHER_ARCHIVES[head]} archive. Unpack it; only gzip is read as it is.")
        try:
            if head.startswith(_GZIP):
                yield io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=stream))), name
            else:
                yield stream, name
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise FitcheckError(
                f"{name} is a damaged or unfinished gzip file. Pipe what is left of it in, with zcat."
            ) from None
        finally:
            stream.detach()  # The caller's own stream stays open.


@contextmanager
def _as_bytes(log: object) -> Iterator[tuple[BinaryIO, str]]:
    if isinstance(log, BaseException):
        log = "".join(traceback.format_exception(log))
    if isinstance(log, io.TextIOBase):
        log = log.read()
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
        yield cast(BinaryIO, log), "the input"
    else:
        raise FitcheckError(f"cannot diagnose a {type(log).__name__}. Give the log's text, its Path or the exception.")
