"""Where fitcheck keeps things, and which libraries it runs on."""

import os
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version
from platformdirs import user_cache_path, user_config_path

from fitcheck.spec.errors import FitcheckError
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
    """Of those that are installed. It imports none of them."""
    versions = {"fitcheck": __version__}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return dict(sorted(versions.items()))


def release(version: str) -> Release:
    """`2.13.0+cpu` as (2, 13). Text that is no version gives ()."""
    try:
        return Version(version).release[:2]
    except InvalidVersion:
        return ()


def torch_release() -> Release:
    installed = release(library_versions().get("torch", ""))
    if not installed:
        raise FitcheckError("torch's version cannot be read from this environment. Install torch with pip.")
    return installed


def modelled_release(torch_version: str | None) -> Release:
    """The release that `--torch-version` names, else the installed one."""
    return nearest_modelled(torch_release()) if torch_version is None else parse_release(torch_version)
