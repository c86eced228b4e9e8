"""Reads run files, ours and those of the script that `measure` replaces."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from fitcheck.sources import older_runs
from fitcheck.sources.config_checks import check_config
from fitcheck.sources.files import broken_json, read_text
from fitcheck.sources.gpus import match_gpu
from fitcheck.sources.models import find_model
from fitcheck.sources.versions import release
from fitcheck.spec.errors import FitcheckError, describe_invalid
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.release import nearest_modelled, release_name
from fitcheck.spec.run import RunFile

MOST_FILES = 100_000
_LIMIT_MIB = 64
_JSON_START = re.compile(r'\{\s*["}]|\[\s*\{')
_UNNAMED_RELEASE = (2, 10)
"""The T4 runs whose files name no release show its order of ties and its workspaces."""


class Run(NamedTuple):
    source: str
    file: RunFile

    @property
    def job(self) -> Job:
        """With the release of torch that ran it."""
        if self.file.command is not None:
            raise FitcheckError("it holds a command, which has no prediction. Give two such files, or --baseline.")
        job = self.file.job or older_runs.job_of(self.file.run)
        ran_on = release(self.file.versions.get("torch") or job.torch_version or "") or _UNNAMED_RELEASE
        return job.model_copy(update={"torch_version": release_name(nearest_modelled(ran_on))})

    def model(self) -> Model:
        file = self.file
        if file.full_config is not None:
            check_config(file.full_config, self.source)
            return Model(id=file.model_id, origin="run file", config=file.full_config)
        try:
            return find_model(file.model_id)
        except FitcheckError as not_found:
            if file.architecture is None:
                raise
            try:
                return older_runs.model_of(file.model_id, file.architecture)
            except FitcheckError as error:
                raise FitcheckError(f"{not_found} And {error}") from None

    def gpu(self) -> Gpu | None:
        """None for a run on the CPU."""
        if self.file.gpu.lower() == "cpu":
            return None
        found = self.file.device or match_gpu(str(self.file.run.get("gpu_key"))) or match_gpu(self.file.gpu)
        if found is None:
            raise FitcheckError(f'no GPU named "{self.file.gpu}". Add it to your own gpus.toml.')
        return found


def read_runs(patterns: Iterable[str | Path]) -> tuple[list[Run], list[str]]:
    """The runs, and one line for each file or entry that was skipped."""
    runs, skipped = [], []
    paths = list(dict.fromkeys(path for pattern in patterns for path in _expand(str(pattern))))
    if len(paths) > MOST_FILES:
        raise FitcheckError(f"{len(paths):,} files are past the limit of {MOST_FILES:,}. Name fewer.")
    for path in paths:
        entries: list[Any] = []
        try:
            for value in _json_among_log_lines(read_text(path, _LIMIT_MIB), path):
                entries += _entries(value)
            if not entries:
                raise FitcheckError(f"{path} holds no run. Make one with `fitcheck measure --json`.")
        except FitcheckError as error:
            skipped.append(str(error))
        for index, entry in enumerate(entries):
            source = f"{path}#{index + 1}" if len(entries) > 1 else str(path)
            try:
                runs.append(Run(source, _parse(entry)))
            except FitcheckError as error:
                skipped.append(f"{source}: {error}")
    if not runs:
        raise FitcheckError(skipped[0] if skipped else "no run files there. Make one with `fitcheck measure --json`.")
    return runs, skipped


def _expand(pattern: str) -> Iterator[Path]:
    """A folder gives its JSON files. A glob is expanded here, for shells that do not."""
    found = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH110, PTH207
    for path in map(Path, found or [pattern]):
        if found and path.is_dir():
            yield from sorted(file for file in path.rglob("*") if file.suffix.lower() in (".json", ".jsonl"))
        else:
            yield path


def _json_among_log_lines(text: str, path: Path) -> Iterator[Any]:
    """Each JSON object or list of objects. A run file is often redirected output, with the libraries' lines in it."""
    if not text.strip():
        raise FitcheckError(f"{path} is empty. Save or download it again.")
    decoder, position = json.JSONDecoder(), 0
    while match := _JSON_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, match.start())
        except RecursionError as error:
            raise broken_json(path, error) from None
        except ValueError as error:
            before_it = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
            if not before_it.strip():  # It starts its line, so it is no part of a log line.
                raise broken_json(path, error) from None
            line_end = text.find("\n", match.start())
            position = len(text) if line_end < 0 else line_end
        else:
            yield value


def _entries(value: Any) -> list[Any]:
    """Other JSON in the file, such as a log line, is not an entry."""
    value = value.get("runs", [value]) if isinstance(value, dict) else value
    items = value if isinstance(value, list) else []
    return [item for item in items if isinstance(item, dict) and {"measured", "model_id"} & item.keys()]


def _parse(entry: dict[str, Any]) -> RunFile:
    if isinstance(entry.get("schema_version"), int) and entry["schema_version"] > 1:
        raise FitcheckError("it was written by a newer fitcheck. Upgrade fitcheck.")
    try:
        run = RunFile.model_validate(entry)
    except ValidationError as error:
        raise FitcheckError(f"{describe_invalid(error)}. Fix it, or measure again.") from None
    if run.measured.peak_allocated_mib is None and run.measured.oom is None:
        raise FitcheckError("measured.peak_allocated_mib is missing. Measure again.")
    if run.job:  # Whether a model's own code may run is for the user to say, never for a file.
        run.job = run.job.model_copy(update={"trust_remote_code": False})
    return run
