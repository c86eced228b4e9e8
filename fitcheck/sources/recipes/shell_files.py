"""The files that a shell command changes, as far as its words tell."""

import glob
import os
import re
from itertools import pairwise
from pathlib import Path

from fitcheck.sources.recipes.source import UNKNOWN

_EDITORS = ("sed", "perl", "yq")
_COPIERS = ("cp", "mv", "ln", "install", "rsync", "scp")
_INTERPRETER = re.compile(r"python[\d.]*|perl|ruby|node")
_OUTPUT_FLAG = re.compile(r"-[oO]|--(out|save|dest)[\w-]*")
_CONFIG_NAME = re.compile(r"[\w.-]+\.(?:ya?ml|json)\b")
_WRITING_CODE = re.compile(
    r"""dump\b|write|save|rename|replace|copy|move|link|system|subprocess|["'][wa>]\w?["']|r\+"""
)


def changed_by(words: list[str], folder: Path) -> list[str]:
    """Patterns of absolute paths. `folder` is where the command runs."""
    program, arguments = Path(words[0]).name, words[1:]
    operands = [word for word in arguments if not word.startswith("-")]
    if program in _COPIERS:
        return [_pattern(name, folder) for name in _destinations(program, arguments)]
    if program == "tee" or (program in _EDITORS and any(re.match(r"-\w*i|--in-?place", word) for word in arguments)):
        return [edited(name, folder) for name in operands]
    parts = [part for word in arguments for part in word.split("=", 1)]
    outputs = [name for flag, name in pairwise(parts) if _OUTPUT_FLAG.fullmatch(flag) and _CONFIG_NAME.search(name)]
    return [_pattern(name, folder) for name in outputs]


def is_interpreter(program: str) -> bool:
    return bool(_INTERPRETER.fullmatch(Path(program).name))


def changed_by_code(code: str) -> list[str]:
    """Code that writes anything may write each config that it names, in any folder."""
    if not _WRITING_CODE.search(code):
        return []
    return [f"*/{name}" for name in _CONFIG_NAME.findall(code)]


def edited(name: str, folder: Path) -> str:
    """A file in a folder that is not known may be any file of its name."""
    return f"*/{Path(name).name}" if UNKNOWN in str(folder / name) else _pattern(name, folder)


def exactly(name: str, folder: Path) -> str:
    return glob.escape(os.path.normpath(folder.absolute() / name))


def _pattern(name: str, folder: Path) -> str:
    """The shell's wildcards in the name are kept."""
    return os.path.normpath(Path(glob.escape(str(folder.absolute()))) / name)


def _destinations(program: str, arguments: list[str]) -> list[str]:
    """The last operand is a file or a folder, and so is each of the others."""
    operands = [word for word in arguments if not word.startswith("-")]
    if "-t" in arguments[:-1] and program not in ("rsync", "scp"):
        operands.append(arguments[arguments.index("-t") + 1])
    elif program == "ln" and len(operands) == 1:
        operands.append(".")
    if len(operands) < 2:
        return []
    *sources, target = operands
    names = [target, *(f"{target}/{Path(source).name}" for source in sources)]
    if any(re.fullmatch(r"-\w*[rRa]\w*|--recursive", word) for word in arguments):
        is_merged = any(source.endswith(("/", "/.")) for source in sources)
        names += [f"{name}/*" for name in names if is_merged or name != target]
    return names
