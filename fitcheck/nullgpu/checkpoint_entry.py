"""One tensor of a checkpoint, as its header describes it."""

import math
from typing import NamedTuple

import torch


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    content: bytes = b""
    """The real bytes, for the few entries that describe others."""

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)
