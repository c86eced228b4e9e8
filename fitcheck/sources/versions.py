"""Which libraries fitcheck runs on."""

from contextlib import suppress
from functools import cache
from importlib import metadata

from packaging.version import InvalidVersion, Version

from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.release import Release, nearest_modelled, parse_release
from fitcheck.spec.version import __version__

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "trl")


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
