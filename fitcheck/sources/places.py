"""Where fitcheck keeps things, and which libraries it runs on."""

import os
import re
import sys
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path, user_config_path

from fitcheck.spec.release import Release, nearest_modelled, parse_release
from fitcheck.spec.version import __version__

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "trl")


def config_folder() -> Path:
    return Path(os.environ.get("FITCHECK_CONFIG_DIR") or user_config_path("fitcheck", appauthor=False))


def cache_folder() -> Path:
    return Path(os.environ.get("FITCHECK_CACHE_DIR") or user_cache_path("fitcheck", appauthor=False))


def null_gpu_folder() -> Path:
    """What is compiled for the null GPU. It is the one place where a command under `run` can really write."""
    return cache_folder() / "null-gpu"


@cache
def library_versions() -> dict[str, str]:
    """Read from the names of the installed metadata folders, which costs no import."""
    versions = {"fitcheck": __version__}
    for entry in sys.path:
        try:
            names = os.listdir(entry or ".")  # noqa: PTH208 - pathlib is several times slower here
        except OSError:
            continue
        for name in names:
            library, _, version = name.removesuffix(".dist-info").partition("-")
            if library in _LIBRARIES and name.endswith(".dist-info"):
                versions.setdefault(library, version)
    return dict(sorted(versions.items()))


def release(version: str) -> tuple[int, ...]:
    """`2.13.0+cpu` as (2, 13)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def torch_release() -> tuple[int, ...]:
    return release(library_versions().get("torch", "2.13"))


def modelled_release(torch_version: str | None) -> Release:
    """The release that `--torch-version` names, else the installed one."""
    return nearest_modelled(torch_release()) if torch_version is None else parse_release(torch_version)
