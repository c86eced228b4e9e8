"""Puts a function of the agent around one of a library's."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def replace(owner: Any, name: str, value: Any) -> None:
    """A name that has moved is an AttributeError, which ends the run. Setting it anyway would change nothing."""
    getattr(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the original, then the original's arguments."""

    def install(wrapper: Callable[..., Any]) -> None:
        is_classmethod = isinstance(inspect.getattr_static(owner, name), classmethod)
        original = getattr(owner, name).__func__ if is_classmethod else getattr(owner, name)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, classmethod(patched) if is_classmethod else patched)

    return install
