"""Writes small scripts, and runs them under `fitcheck run`."""

import sys
import textwrap
from pathlib import Path

import fitcheck

BIN = Path(sys.executable).parent
PRELUDE = "import os, sys, torch\nfrom torch import nn\nMIB = 1 << 20\n"


def script(source, name="train.py"):
    """In the working folder."""
    Path(name).write_text(PRELUDE + textwrap.dedent(source).lstrip("\n"))
    return name


def line_of(text, name="train.py"):
    number = next(at for at, line in enumerate(Path(name).read_text().splitlines(), 1) if text in line)
    return f"{name}:{number}"


def run_script(source, *arguments, **options):
    return fitcheck.run([sys.executable, script(source), *map(str, arguments)], **{"gpu": "t4"} | options)


def said(answer, words):
    return any(words in line for line in (*answer.warnings, *answer.assumptions))
