"""Answers one question in a fork of the worker, as the client's own process would have."""

import io
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from fitcheck.worker.protocol import HEARTBEAT_SECONDS, Question, Reply, encode

Program = Callable[[list[str]], int]
"""From the command line's arguments to the exit code."""


def answer(connection: socket.socket, may_answer: Callable[[Question], bool], program: Program) -> None:
    speaking = threading.Lock()

    def say(line: bytes) -> None:
        with speaking:
            connection.sendall(line)

    say(encode(Reply(os.getpid())))
    threading.Thread(target=_keep_in_touch, args=[say], daemon=True).start()
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    question = Question(*json.loads(connection.makefile("rb").readline()))
    if not may_answer(question):
        return
    held_back = _become_the_client(question, streams)
    exit_code = program(question.arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    os.closerange(0, 3)  # Whoever reads the client's pipes waits until every copy of them is closed.
    say(encode(Reply(os.getpid(), exit_code, held_back.getvalue().decode("latin-1"))))


def _keep_in_touch(say: Callable[[bytes], None]) -> None:
    """Tells the client that the work goes on, and ends the work once the client is gone."""
    try:
        while True:
            say(b"\n")
            time.sleep(HEARTBEAT_SECONDS)
    except OSError:
        os._exit(0)


def _become_the_client(question: Question, streams: list[int]) -> io.BytesIO:
    """Output for a file or a pipe is held back in the returned buffer, so that a fork that dies leaves none of it."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    held_back = io.BytesIO()
    stdout = io.FileIO(1, "w", closefd=False)
    stderr = io.FileIO(2, "w", closefd=False)
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(stdout) if stdout.isatty() else held_back, question.stdout_encoding)
    sys.stderr = io.TextIOWrapper(io.BufferedWriter(stderr), question.stderr_encoding, line_buffering=True)
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    os.chdir(question.folder)
    os.umask(question.umask)
    os.environ.clear()
    os.environ.update(question.environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return held_back
