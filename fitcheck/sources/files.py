"""Reads files as people save them, and writes files so that nothing is lost."""

import json
import os
from pathlib import Path
from typing import Any

from fitcheck.spec.base import MIB
from fitcheck.spec.errors import FitcheckError


def read_text(path: Path, limit_mib: int) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(min(limit_mib * MIB, os.fstat(file.fileno()).st_size or limit_mib * MIB) + 1)
    except OSError as error:
        raise FitcheckError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > limit_mib * MIB:
        raise FitcheckError(f"{path} is larger than {limit_mib} MiB, the limit for such a file. Check the path.")
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a\0")


def parse_json(text: str, name: object) -> Any:
    if not text.strip():
        raise FitcheckError(f"{name} is empty. Save or download it again.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise broken_json(name, error) from None


def broken_json(name: object, error: ValueError | RecursionError) -> FitcheckError:
    if isinstance(error, json.JSONDecodeError):
        where = f"line {error.lineno}, column {error.colno}"
        return FitcheckError(f"{name} is truncated or not valid JSON at {where}. Fix it or save it again.")
    return FitcheckError(f"{name} is nested too deeply, or holds too long a number, to be read. Check the path.")


def read_json_object(path: Path, limit_mib: int = 16) -> dict[str, Any]:
    value = parse_json(read_text(path, limit_mib), path)
    if not isinstance(value, dict):
        raise FitcheckError(f"{path} is JSON, but not one object in braces. Check the path.")
    return value


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    raw = content.encode() if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_bytes(raw)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}.tmp")
        try:
            draft.write_bytes(raw)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FitcheckError(f"cannot write {path}: {error.strerror}. Free space or choose another path.") from None
