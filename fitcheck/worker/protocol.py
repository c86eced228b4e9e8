"""Where the worker listens, and what it and its client say to each other.

Each message is a line of JSON. The worker forks and sends a Reply, the client sends its three standard streams and a
Question, and a second Reply ends it. An empty line only says that the worker is still alive.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

HEARTBEAT_SECONDS = 0.2

# Python, the loader and the libraries read variables that start with these once, at import. All others are read when
# they are needed, by which time the fork has taken on the client's.
_READ_AT_IMPORT = (
    "PYTHON", "LD_", "DYLD_", "LANG", "LC_", "HOME", "XDG_CACHE_HOME", "TMPDIR",
    "HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "USE_", "DISABLE_", "DO_NOT_TRACK",
    "TORCH", "PYTORCH_", "PEFT_", "ACCELERATE_", "BNB_", "TRL_", "PYDANTIC_",
)  # fmt: skip


class Question(NamedTuple):
    setup: str
    """See `describe_setup`. A worker answers only questions with the setup that it was started in."""
    arguments: list[str]
    folder: str
    environment: dict[str, str]
    umask: int
    stdout_encoding: str
    stderr_encoding: str


class Reply(NamedTuple):
    """The first names the process that answers, and the last gives the exit code. Hanging up declines the question."""

    pid: int
    exit_code: int | None = None
    stdout: str = ""
    """What is to go to a file or a pipe, one character a byte. A terminal is written to directly."""


def encode(message: Question | Reply) -> bytes:
    return json.dumps(message).encode() + b"\n"


def socket_name() -> str:
    """One for each user, machine and installation, since they may share a cache folder."""
    return f"worker-{_digest([os.getuid(), os.uname().nodename, sys.executable, __file__])[:12]}.sock"


def import_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


def describe_setup() -> str:
    """What decides which code an import gives and how it behaves, apart from the files themselves."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_READ_AT_IMPORT))
    return _digest([sys.version, tuple(sys.flags), import_path(), variables])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
