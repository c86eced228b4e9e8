"""A YAML or JSON recipe, or an object of arguments, as keys and values."""

import dataclasses
import os
import re
from enum import Enum
from pathlib import Path
from typing import Any

import yaml

from fitcheck.sources.files import parse_json
from fitcheck.spec.errors import FitcheckError, first_line

LIMIT_MIB = 1
_MOST_VALUES = 100_000


def normal(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def flattened(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted names, which is how a command line overrides them. An empty section stays."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + normal(key)
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{name}.")
        else:
            flat[name] = value
    return flat


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() == ".json" or bool(re.match(r'\s*\{\s*"', text))


def parse(text: str, path: Path) -> dict[str, Any]:
    values = parse_json(text, path) if is_json(text, path) else parse_yaml(text, path)
    if not isinstance(values, dict):
        raise FitcheckError(f"{path} is not a recipe: it holds no keys and values. Check the path.")
    try:
        return flattened(values)
    except RecursionError:
        raise FitcheckError(f"{path} is nested too deeply to be read. Check the path.") from None


def parse_yaml(text: str, path: Path) -> Any:
    try:
        values = yaml.safe_load(text.replace("\xa0", " ").expandtabs(2))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f" at line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else f": {first_line(error)}"
        raise FitcheckError(f"{path} is not valid YAML{cause}. Fix that line.") from None
    except (RecursionError, ValueError, OverflowError) as error:
        raise FitcheckError(f"{path} cannot be read as YAML: {first_line(error)}. Fix the file.") from None
    pending, count = [values], 0
    while pending:  # Aliases can make a small file stand for an endless one.
        value, count = pending.pop(), count + 1
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        if count + len(pending) > _MOST_VALUES:
            raise FitcheckError(
                f"{path} expands to more than {_MOST_VALUES:,} values, the limit. Remove its nested aliases."
            )
    return values


def fields_of(arguments: Any) -> dict[str, Any]:
    """The fields of TrainingArguments, LoraConfig or their like, as a file would hold them."""
    fields = [field.name for field in dataclasses.fields(arguments) if field.init and not field.name.startswith("_")]
    return flattened({name: _plain(getattr(arguments, name, None)) for name in fields})


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set):
        return sorted(value)
    if dataclasses.is_dataclass(value):
        return fields_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, bool | int | float | None) else str(value).removeprefix("torch.")
