"""The releases of torch that are modelled."""

import re

Release = tuple[int, ...]
"""The major and the minor number, such as (2, 13)."""

OLDEST: Release = (2, 4)
NEWEST: Release = (2, 14)
USUAL: Release = (2, 13)
"""For a `Target` or an `AllocConf` that is built without a release."""


def parse_release(text: str) -> Release:
    """Read `2.9`, `2.9.1` or `2.9.1+cu128`. Raises ValueError with the cause and the fix."""
    match = re.fullmatch(r"v?([0-9]{1,3})\.([0-9]{1,3})(\.[0-9][\w.]*)?(\+[\w.]+)?", text.strip().lower())
    if match and OLDEST <= (release := (int(match[1]), int(match[2]))) <= NEWEST:
        return release
    known = f"{release_name(OLDEST)} to {release_name(NEWEST)}"
    raise ValueError(f"--torch-version must be a release from {known}, such as 2.9 or 2.9.1, not {text[:60]!r}.")


def nearest_modelled(release: Release) -> Release:
    return min(max(release, OLDEST), NEWEST)


def release_name(release: Release) -> str:
    return ".".join(map(str, release))
