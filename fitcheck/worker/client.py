"""Hands a question to the worker. Whatever goes wrong, the caller is told to work the answer out itself.

This runs before every question, so it imports little.
"""

import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path

from fitcheck.sources.places import cache_folder
from fitcheck.worker.protocol import Question, Reply, describe_setup, encode, import_path, socket_name

_COMMANDS = ("estimate", "plan", "infer", "diagnose")
"""Those that trace, and neither use a GPU nor run a user's code."""
_COLD_OPTIONS = ("--trust-remote-code", "--help", "-h")
_OWN_STREAMS = ("/dev/fd/", "/dev/std", "/dev/tty", "/proc/self/")
"""Such a path means something else in another process."""

# A worker that is silent for this long counts as hung. A healthy one speaks five times a second, but a busy fork may
# hold Python's lock for a while.
_SECONDS_TO_START_ANSWERING = 1.5
_SECONDS_BETWEEN_HEARTBEATS = 4


def is_wanted(arguments: list[str]) -> bool:
    if os.name != "posix" or not arguments or arguments[0] not in _COMMANDS:
        return False
    if None in (sys.stdin, sys.stdout, sys.stderr):
        return False
    if any(word in _COLD_OPTIONS or any(path in word for path in _OWN_STREAMS) for word in arguments):
        return False
    if arguments[0] == "diagnose" and not sys.stdin.isatty():  # A piped log could not be read again after a failure.
        return False
    if switch := os.environ.get("FITCHECK_WARM"):
        return switch.lower() in ("1", "true", "yes", "on")
    return sys.stdout.isatty() and not os.environ.get("CI")


def ask(arguments: list[str]) -> int | None:
    """The exit code, or None if no worker answered. In that case one is started for the next question."""
    try:
        last = _converse(arguments)
    except (OSError, ValueError):
        last = None
    if last is None:
        with suppress(OSError):
            _start_worker(cache_folder())
        return None
    try:
        _write_out(last.stdout.encode("latin-1"))
    except BrokenPipeError:  # The reader has gone, and the exit code still carries the verdict.
        pass
    except OSError:  # A full disk, say. The program meets it too, and explains it.
        return None
    return last.exit_code


def _converse(arguments: list[str]) -> Reply | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_SECONDS_TO_START_ANSWERING)
        with chdir(cache_folder()):  # A socket's path may be only about 100 bytes long.
            if os.lstat(socket_name()).st_uid != os.getuid():  # The question holds the environment, tokens included.
                return None
            connection.connect(socket_name())
        replies = (Reply(*json.loads(line)) for line in connection.makefile("rb") if line.strip())
        fork = next(replies, None)
        if fork is None:
            return None
        connection.settimeout(_SECONDS_BETWEEN_HEARTBEATS)
        # Only now, with a process that can be ended: in a hung worker's queue they would keep a pipe open for ever.
        socket.send_fds(connection, [b" "], [0, 1, 2])
        connection.sendall(encode(_question(arguments)))
        return _await_answer(fork.pid, replies)


def _question(arguments: list[str]) -> Question:
    umask = os.umask(0)
    os.umask(umask)
    encodings = sys.stdout.encoding, sys.stderr.encoding
    return Question(describe_setup(), arguments, str(Path.cwd()), dict(os.environ), umask, *encodings)


def _await_answer(pid: int, replies: Iterator[Reply]) -> Reply | None:
    interrupted = False

    def interrupt(*_: object) -> None:
        """The fork decides what Ctrl-C means: during the advice, it skips only that."""
        nonlocal interrupted
        interrupted = True
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGINT)

    last = None
    handler = signal.signal(signal.SIGINT, interrupt)
    try:
        last = next(replies, None)
    except TimeoutError:
        os.kill(pid, signal.SIGKILL)  # It must not wake up later, and write to the terminal.
    finally:
        signal.signal(signal.SIGINT, handler)
        if last is None and interrupted:
            raise KeyboardInterrupt
    return last


def _write_out(content: bytes) -> None:
    while content:
        content = content[os.write(1, content) :]


def _start_worker(folder: Path) -> None:
    """The worker inherits the lock and keeps it until it listens, so that many questions at once start only one."""
    import fcntl
    import subprocess

    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder / f"{socket_name()}.lock", os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        subprocess.Popen(
            [sys.executable, "-P", "-m", "fitcheck.worker.server", describe_setup(), str(lock)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock],
            start_new_session=True,
        )
    finally:
        os.close(lock)
