"""Runs independent searches side by side, in forks that share this process's imports."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from fitcheck.spec.errors import FitcheckError

Outcome = TypeVar("Outcome")
_inherited: list[Callable[[], Any]] = []
"""In a fork: the tasks. They come with the fork, so they need not be pickled."""


def allowed() -> int:
    """The command line sets this. Another program may have threads or a GPU context, which a fork would break."""
    count = os.environ.get("FITCHECK_PROCESSES") or "1"
    if not count.isdecimal() or int(count) < 1:
        raise FitcheckError(f"FITCHECK_PROCESSES is {count!r}. Set it to a whole number from 1, or unset it.")
    return int(count) if sys.platform == "linux" else 1  # macOS's system libraries do not survive a fork.


def run_all(tasks: list[Callable[[], Outcome]]) -> Generator[Outcome, None, None]:
    """Their outcomes, in order. Until one of them has had to load torch they run here, so that it is loaded once."""
    for index, task in enumerate(tasks):
        count = min(allowed(), len(tasks) - index)
        if count > 1 and "torch" in sys.modules:
            yield from _in_forks(tasks[index:], count)
            return
        yield task()


def _in_forks(tasks: list[Callable[[], Outcome]], count: int) -> Iterator[Outcome]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _prepare_fork, (tasks,))
    try:
        yield from pool.map(_run_inherited, range(len(tasks)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _prepare_fork(tasks: list[Callable[[], Any]]) -> None:
    _inherited[:] = tasks
    os.environ["FITCHECK_PROCESSES"] = "1"
    sys.stdout = sys.stderr = io.StringIO()  # The spinner's thread may have held the terminal's lock at the fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the parent, and with it this.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _run_inherited(index: int) -> Any:
    return _inherited[index]()
