"""The store of a process group whose other ranks never come."""

from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

_PATIENCE = timedelta(seconds=10)
_NCCL_ID_BYTES = 128
"""The size of NCCL's ncclUniqueId."""


def store_for(rank: int) -> Any:
    """Rank 0 writes what it needs. Any other would wait for rank 0 to write each communicator's id."""
    if rank != 0:
        return _answering_store()
    store = dist.HashStore()
    store.set_timeout(_PATIENCE)
    return store


@cache  # torch holds only the C++ half of a store that is written in Python.
def _answering_store() -> Any:
    return _AnsweringStore()


class _AnsweringStore(dist.Store):
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes:
        return self._values.get(key, bytes(_NCCL_ID_BYTES))

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, b"0")) + amount
        self._values[key] = b"%d" % total
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Every key has an answer."""

    def clone(self) -> "_AnsweringStore":
        return self
