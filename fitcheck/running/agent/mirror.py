"""A copy of a folder that can be written to without touching the original."""

import os
import shutil
from pathlib import Path

_LARGEST_COPIED_BYTES = 1 << 20


def mirror(source: Path, target: Path) -> None:
    """Small files are copied, since those are the ones that get rewritten. Large ones are linked."""

    def copy_or_link(original: str, copy: str) -> None:
        if Path(original).is_file() and Path(original).stat().st_size <= _LARGEST_COPIED_BYTES:
            shutil.copy2(original, copy)
        else:
            Path(copy).symlink_to(os.path.realpath(original))

    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, copy_function=copy_or_link, dirs_exist_ok=True)
