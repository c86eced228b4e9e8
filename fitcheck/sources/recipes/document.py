"""A recipe file as a dict: YAML, JSON, or the flags of a launch script, which is read and never run."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from fitcheck.sources.files import json_values, read_text
from fitcheck.spec.errors import FitcheckError, first_line

LIMIT_MIB = 1
_MOST_VALUES = 100_000
_LAUNCHER = re.compile(
    r"^[^#\n:]*\b(python[\d.]*|torchrun|accelerate|deepspeed|trl|axolotl|llamafactory-cli|tune)\s", re.M
)
_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.S)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)


class Document(NamedTuple):
    path: Path
    text: str
    values: dict[str, Any]
    is_script: bool = False


def load(path: Path) -> Document:
    text = read_text(path, LIMIT_MIB)
    suffix = path.suffix.lower()
    if not text.strip():
        raise FitcheckError(f"{path} is empty. Give the file that the training tool reads.")
    if suffix == ".json" or re.match(r'\s*\{\s*"', text):
        values = max(json_values(text, path), key=lambda value: len(str(value)))
    elif suffix in (".sh", ".bash", ".slurm", ".sbatch") or (
        suffix not in (".yaml", ".yml") and _LAUNCHER.search(text)
    ):
        return Document(path, text, _script(text, path), is_script=True)
    else:
        values = _yaml(text, path)
    if not isinstance(values, dict):
        raise FitcheckError(f"{path} is not a recipe: it holds no keys and values. Check the path.")
    return Document(path, text, values)


def _yaml(text: str, path: Path) -> Any:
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
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        if count + len(pending) > _MOST_VALUES:
            raise FitcheckError(
                f"{path} expands to more than {_MOST_VALUES:,} values, the limit. Remove its nested aliases."
            )
    return values


def _script(text: str, path: Path) -> dict[str, Any]:
    """Plain variables are substituted; nothing else of the shell is."""
    variables: dict[str, str] = {}
    values: dict[str, Any] = {}

    def substitute(word: str) -> str:
        pattern = r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)"
        return re.sub(pattern, lambda found: variables.get(found[1] or found[3], found[2] or found[0]), word)[:4096]

    try:
        lines = [shlex.split(line, comments=True) for line in _commands(text)]
    except ValueError as error:
        raise FitcheckError(f"{path} cannot be read as a shell script: {error}. Fix its quotes.") from None
    for words in lines:
        key = None
        launches = bool(_LAUNCHER.search(" ".join(words) + " ")) or any(word.startswith("--") for word in words)
        for word in map(substitute, words):
            if word in ("|", ">", ">>", "&&", ";", "&", "2>&1"):
                key = None
            elif flag := _FLAG.fullmatch(word):
                key = flag[1].replace("-", "_")
                values[key] = [] if flag[2] is None else [flag[2]]
            elif key and word.endswith((".py", ".yaml", ".yml")) and values[key]:
                key = None
            elif key and not re.fullmatch(r"-[a-z]", word):
                values[key].append(word)
            elif assignment := _ASSIGNMENT.fullmatch(word):
                variables[assignment[1]] = assignment[2]
            else:
                key = None
            if key is None and launches and word.endswith((".yaml", ".yml")) and "=" not in word:
                values["config"] = [word]
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if name in variables:
            values["alloc_conf"] = [variables[name]]
    return {key: _flag_value(words) for key, words in values.items()}


def _commands(text: str) -> list[str]:
    lines = [line for line in text.split("\n") if not line.lstrip().startswith("#")]
    return re.sub(r"\\[ \t]*\n", " ", "\n".join(lines)).split("\n")


def _flag_value(words: list[str]) -> Any:
    if len(words) != 1:
        return words or True
    with suppress(ValueError, RecursionError):
        return json.loads(words[0].lower() if words[0].lower() in ("true", "false") else words[0])
    return words[0]
