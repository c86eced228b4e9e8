"""A bounded store of JSON values. It may fail in any way: a bad entry is a miss, and a failed write is nothing."""

import hashlib
import json
import os
import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fitcheck.sources.files import write_atomically
from fitcheck.sources.places import cache_folder
from fitcheck.sources.versions import library_versions
from fitcheck.spec.base import MIB
from fitcheck.spec.errors import FitcheckError

MOST_BYTES = 256 * MIB
MOST_ENTRIES = 4000
_SUFFIX = ".json.z"
_ENTRY = r"[0-9a-f]{32}(-\d+)*" + re.escape(_SUFFIX)
_OWN_FILE = re.compile(rf"{_ENTRY}|\.{_ENTRY}\.[0-9a-f]{{12}}\.tmp")
"""An entry under a key of `key_of`, with any sizes after it, or write_atomically's draft of one."""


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
    """Drop the least recently used entries and drafts. The folder may hold a user's files too, which are left alone."""
    with os.scandir(cache_folder()) as entries:
        own = [entry for entry in entries if _OWN_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)]
    total_bytes = 0
    for count, entry in enumerate(sorted(own, key=lambda entry: entry.stat().st_mtime, reverse=True), 1):
        total_bytes += entry.stat().st_size
        if total_bytes > MOST_BYTES or count > MOST_ENTRIES:
            Path(entry.path).unlink(missing_ok=True)
