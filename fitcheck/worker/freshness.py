"""Tells whether the code that the worker holds is still the code on disk."""

import os
import sys
from pathlib import Path

Stamp = tuple[int, int, int] | None
_INSTALLATION_RECORDS = (".dist-info", ".egg-info", ".egg-link", ".pth")


class Freshness:
    """Made before the imports, so that an upgrade in the middle of them shows too."""

    def __init__(self) -> None:
        self._installed = _installed()
        self._stamps = {str(path): _stamp(str(path)) for path in Path(__file__).parent.parent.rglob("*.py")}

    def note_imports(self) -> None:
        """A checkout of a library changes without a new version, so each module's own file is watched."""
        for module in list(sys.modules.values()):
            path = getattr(module, "__dict__", {}).get("__file__")  # Asking a lazy module for it would import more.
            if isinstance(path, str) and Path(path).is_absolute():
                self._stamps.setdefault(path, _stamp(path))

    def holds(self) -> bool:
        return _installed() == self._installed and all(_stamp(path) == stamp for path, stamp in self._stamps.items())


def _installed() -> dict[str, Stamp]:
    """Libraries also look at import for others that they can use, so any new package counts."""
    records = (
        entry.path
        for folder in sys.path
        if Path(folder).is_dir()
        for entry in os.scandir(folder)
        if entry.name.endswith(_INSTALLATION_RECORDS)
    )
    return {path: _stamp(path) for path in records}


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116 - pathlib would take several times as long over thousands of files
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
