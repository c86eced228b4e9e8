"""The worker's own process. The client starts it in the cache folder, and passes its setup and the start-up lock."""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from fitcheck.worker import fork
from fitcheck.worker.freshness import Freshness
from fitcheck.worker.preload import preload
from fitcheck.worker.protocol import HEARTBEAT_SECONDS, Question, socket_name

IDLE_SECONDS = 600


class Server:
    def __init__(self, setup: str, freshness: Freshness, program: fork.Program) -> None:
        self.setup, self.freshness, self.program = setup, freshness, program
        self.path = Path(socket_name())
        self.path.unlink(missing_ok=True)  # That of a dead or hung worker.
        self.listener = socket.socket(socket.AF_UNIX)
        os.umask(0o177)
        self.listener.bind(str(self.path))
        self.listener.listen()
        self.bound = self.path.stat()
        self.waiting: list[socket.socket] = []

    def serve(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Until it has been idle for so long, or its socket is removed or replaced."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Forks that end are then cleared away.
        last_question = time.monotonic()
        while self._owns_the_socket() and time.monotonic() - last_question < idle_seconds:
            self._admit()
            if self.waiting:
                self._fork(self.waiting.pop(0))
                last_question = time.monotonic()
        self._retire()

    def _owns_the_socket(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self.bound)
        except FileNotFoundError:
            return False

    def _retire(self) -> None:
        if self._owns_the_socket():
            self.path.unlink(missing_ok=True)

    def _admit(self) -> None:
        """Those who wait their turn hear a heartbeat, so that a crowd does not take a busy worker for a hung one."""
        while select.select([self.listener], [], [], 0 if self.waiting else HEARTBEAT_SECONDS)[0]:
            self.waiting.append(self.listener.accept()[0])
        for connection in self.waiting:
            with suppress(OSError):
                connection.send(b"\n")

    def _fork(self, connection: socket.socket) -> None:
        if os.fork():
            connection.close()
            return
        try:
            for inherited in (self.listener, *self.waiting):
                inherited.close()
            fork.answer(connection, self._may_answer, self.program)
        finally:  # After any failure too: the client sees the connection close, and works the answer out itself.
            os._exit(0)

    def _may_answer(self, question: Question) -> bool:
        if question.setup == self.setup and self.freshness.holds():
            return True
        self._retire()
        return False


def main(setup: str, lock: int) -> None:
    freshness = Freshness()
    preload()
    from fitcheck.cli.main import run_without_a_gpu

    freshness.note_imports()
    server = Server(setup, freshness, run_without_a_gpu)
    os.close(lock)
    server.serve()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    os._exit(0)  # Unloading the libraries would take seconds.
