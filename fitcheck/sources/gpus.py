"""The GPU table: the built-in cards, the user's own, and the one in this machine."""

import os
import re
import shutil
import tomllib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fitcheck.sources.files import read_text
from fitcheck.sources.places import config_folder
from fitcheck.spec.errors import FitcheckError, describe_invalid, did_you_mean
from fitcheck.spec.gpu import Gpu

DEFAULT_GPU = "rtx-4090"
FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parent.parent


def user_table() -> Path:
    return Path(os.environ.get("FITCHECK_GPUS") or config_folder() / "gpus.toml")


def all_gpus() -> dict[str, Gpu]:
    """The user's table overrides the built-in one field by field."""
    own = user_table()
    return _merged(own, read_text(own, 1) if "FITCHECK_GPUS" in os.environ or os.path.isfile(own) else "")  # noqa: PTH113


@lru_cache(maxsize=4)
def _merged(own: Path, own_text: str) -> dict[str, Gpu]:
    # A wheel carries the table inside the package; a checkout keeps it at the top.
    built_in = next(path for path in (_PACKAGE / "gpus.toml", _PACKAGE.parent / "gpus.toml") if path.exists())
    rows = _rows(built_in, read_text(built_in, 1))
    for key, row in _rows(own, own_text).items():
        rows[key] = rows.get(key, {}) | row
    gpus = {}
    for key, row in rows.items():
        try:
            gpus[key] = Gpu.model_validate({"key": key, "name": key} | row)
        except ValidationError as error:
            raise FitcheckError(f"{own}, [{key}]: {describe_invalid(error)}. Fix that entry.") from None
    return gpus


def _rows(path: Path, text: str) -> dict[str, dict[str, Any]]:
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FitcheckError(f"{path} is not valid TOML: {error}. Fix that line.") from None
    if table.pop("schema_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise FitcheckError(f"{path} was written for a newer fitcheck. Upgrade fitcheck.")
    rows = {}
    for key, row in table.items():
        if not isinstance(row, dict):
            raise FitcheckError(f"{path}: {key} stands outside any card. Put it under a heading such as [my-card].")
        row = {name.lower(): value for name, value in row.items()}
        if isinstance(row.get("compute_capability"), int | float):
            row["compute_capability"] = f"{row['compute_capability']:.1f}"
        rows[key.lower()] = row
    return rows


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|amd|instinct|rtx|(?<=\d)gb|[^a-z0-9]", "", name.lower())


def match_gpu(name: str, benchmarked: Sequence[Gpu] = ()) -> Gpu | None:
    gpus = {gpu.key: gpu for gpu in benchmarked} | all_gpus()
    if name.lower() in gpus:
        return gpus[name.lower()]
    wanted = _plain(name)
    for gpu in reversed(gpus.values()):
        if wanted and wanted in map(_plain, (gpu.key, gpu.name, *gpu.aliases, *gpu.device_names)):
            return gpu
    return None


def find_gpu(name: str, benchmarked: Sequence[Gpu] = ()) -> Gpu:
    if gpu := match_gpu(name, benchmarked):
        return gpu
    raise FitcheckError(f'no GPU named "{name}".{did_you_mean(name, all_gpus())} `fitcheck gpus` lists all.')


def choose_gpu(name: str | None, vram_mib: int | None = None, benchmarked: Sequence[Gpu] = ()) -> tuple[Gpu, str]:
    """The card, and how it was chosen: given, detected or default."""
    if name is not None:
        gpu, chosen = find_gpu(name, benchmarked), "given"
    elif local := local_gpu():
        gpu, chosen = local, "detected"
    else:
        gpu, chosen = find_gpu(DEFAULT_GPU), "default"
    return (gpu.model_copy(update={"capacity_mib": vram_mib}) if vram_mib else gpu), chosen


def describe_device(name: str, capacity_mib: int, compute_capability: str) -> Gpu:
    """The table's entry for a real device, or one made from what the device reports."""
    known = match_gpu(name)
    # One name can cover cards of several sizes.
    if known and abs(known.capacity_mib - capacity_mib) < 0.1 * capacity_mib:
        return known
    key = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return Gpu(key=key, name=name, capacity_mib=capacity_mib, compute_capability=compute_capability)


def local_gpu() -> Gpu | None:
    """Asks nvidia-smi, which starts no CUDA context."""
    program = shutil.which("nvidia-smi")
    visible = os.environ.get("FITCHECK_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    visible = visible.split(",")[0].strip()
    if program is None or visible in ("", "-1"):
        return None
    import subprocess

    query = ["--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits", f"--id={visible}"]
    try:
        answer = subprocess.run([program, *query], capture_output=True, text=True, timeout=5, check=True)
        name, total_mib, capability = (part.strip() for part in answer.stdout.splitlines()[0].split(","))
        return describe_device(name, int(total_mib), capability)
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
