"""Imports and runs the heavy libraries without their chatter or their network calls."""

import gc
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import cache, partial, wraps
from typing import Any

from fitcheck.workload.patches import patch

_TURN = threading.RLock()
"""Patches hold for the whole process. Two threads that overlapped would each put back the other's."""


@contextmanager
def quiet() -> Iterator[None]:
    """Every use of the libraries is inside this, so it is also where threads take turns."""
    with _TURN, warnings.catch_warnings(), redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        level = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)


@contextmanager
def without_collector() -> Iterator[None]:
    """The cycle collector would free tensors at moments that differ from run to run, and it slows imports."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()
        yield


def _compile_at_first_call(compiler: Callable[..., Any], function: Any = None, **settings: Any) -> Any:
    """bitsandbytes compiles its CPU fallbacks as it is imported, and importing the compiler takes seconds."""
    if function is None:
        return partial(_compile_at_first_call, compiler, **settings)
    compiled = cache(lambda: compiler(function, **settings))
    return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))


def import_libraries() -> None:
    with quiet(), without_collector():
        import torch

        with ExitStack() as stack, suppress(ImportError):
            if "kernels" not in sys.modules:  # On some CPUs bitsandbytes would ask the Hub for a kernel.
                sys.modules["kernels"] = None  # type: ignore[assignment]
                stack.callback(sys.modules.pop, "kernels")
            stack.enter_context(patch("torch.compile", partial(_compile_at_first_call, torch.compile)))
            import bitsandbytes  # noqa: F401
        import peft  # noqa: F401
    if not gc.isenabled():  # Whoever collects by hand need not walk the libraries' objects each time.
        gc.freeze()
