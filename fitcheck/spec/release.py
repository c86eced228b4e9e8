"""The releases of torch that are modelled."""

from contextlib import suppress

from packaging.version import InvalidVersion, Version

Release = tuple[int, ...]
"""The major and the minor number, such as (2, 13)."""

OLDEST: Release = (2, 4)
NEWEST: Release = (2, 14)
USUAL: Release = (2, 13)
"""For a `Target` or an `AllocConf` that is built without a release."""

NEWEST_TESTED: dict[str, Release] = {
    "torch": NEWEST,
    "transformers": (5, 27),
    "peft": (0, 22),
    "bitsandbytes": (0, 50),
    "accelerate": (1, 16),
}
"""Of the libraries that a trace runs. A test holds this to the constraints files."""


def parse_release(text: str) -> Release:
    """Read `2.9`, `2.9.1` or `2.9.1+cu128`. Raises ValueError with the cause and the fix."""
    with suppress(InvalidVersion):
        if OLDEST <= (release := Version(text).release[:2]) <= NEWEST:
            return release
    known = f"{release_name(OLDEST)} to {release_name(NEWEST)}"
    raise ValueError(f"--torch-version must be a release from {known}, such as 2.9 or 2.9.1, not {text[:60]!r}.")


def nearest_modelled(release: Release) -> Release:
    return min(max(release, OLDEST), NEWEST)


def release_name(release: Release) -> str:
    return ".".join(map(str, release))
