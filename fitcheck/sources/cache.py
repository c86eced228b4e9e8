"""A bounded store of JSON values. It may fail in any way: a bad entry is a miss, and a failed write is nothing."""

import hashlib
import json
import os
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fitcheck.sources.files import write_atomically
from fitcheck.sources.places import cache_folder, library_versions
from fitcheck.spec.base import MIB
from fitcheck.spec.errors import FitcheckError

MOST_BYTES = 256 * MIB
MOST_ENTRIES = 4000
_SUFFIX = ".json.z"


@cache
def _installation() -> str:
    """The versions, and fitcheck's own files too, since a checkout changes without a new version."""
    stamps = [
        (name, stat.st_mtime_ns, stat.st_size)
        for folder, _, names in os.walk(Path(__file__).parent.parent)
        for name in names
        if name.endswith(".py") and (stat := os.stat(f"{folder}/{name}"))  # noqa: PTH116 - on the start-up path
    ]
    return json.dumps([library_versions(), sorted(stamps)])


def key_of(*parts: Any) -> str:
    return hashlib.sha256((_installation() + json.dumps(parts, sort_keys=True)).encode()).hexdigest()[:32]


def read(key: str) -> Any:
    path = cache_folder() / f"{key}{_SUFFIX}"
    try:
        value = json.loads(zlib.decompress(path.read_bytes()))  # zlib's checksum catches corruption.
    except (OSError, ValueError, zlib.error):
        return None
    with suppress(OSError):
        path.touch()
    return value


def write(key: str, value: Any) -> None:
    with suppress(FitcheckError, OSError):
        write_atomically(cache_folder() / f"{key}{_SUFFIX}", zlib.compress(json.dumps(value).encode(), 1))
        _trim()


def keys_starting(prefix: str) -> list[str]:
    return [path.name.removesuffix(_SUFFIX) for path in cache_folder().glob(f"{prefix}*{_SUFFIX}")]


def _trim() -> None:
    """Drop the least recently used entries, and the drafts that killed runs left behind."""
    with os.scandir(cache_folder()) as entries:
        files = [
            (entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in entries if _SUFFIX in entry.name
        ]
    total = 0
    for count, (_, size, path) in enumerate(sorted(files, reverse=True)):
        total += size
        if total > MOST_BYTES or count >= MOST_ENTRIES:
            Path(path).unlink(missing_ok=True)
