"""Lets the commonest view operators pass the recorder by. They allocate nothing, and are nearly half of all calls."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_VIEWS = (
    "_reshape_alias", "alias", "as_strided", "detach", "expand", "permute", "select.int", "slice.Tensor",
    "split.Tensor", "split_with_sizes", "squeeze.dim", "t", "transpose.int", "unsqueeze", "view",
)  # fmt: skip


@contextmanager
def unwatched() -> Iterator[None]:
    """Tensor subclasses such as DTensor would not see these operators either, so none may be in use."""
    library = torch.library.Library("aten", "IMPL", "Python")
    try:
        for name in _VIEWS:
            library.impl(name, torch.library.fallthrough_kernel)
        yield
    finally:
        library._destroy()
