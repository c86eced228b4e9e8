"""How large a GPU is, for the few kernels that size a buffer by it.

Cards of one generation share their tapes, so the generation's most used card stands for all of them.
"""

from typing import NamedTuple

from fitcheck.spec.target import Target


class Chip(NamedTuple):
    multiprocessors: int
    threads_each: int
    """How many threads one multiprocessor keeps resident."""


_A100 = Chip(108, 2048)
_CHIPS = {
    (7, 0): Chip(40, 1024),  # T4
    (8, 0): _A100,
    (8, 6): Chip(82, 1536),  # RTX 3090
    (8, 9): Chip(128, 1536),  # RTX 4090
    (9, 0): Chip(132, 2048),  # H100
    (10, 0): Chip(148, 2048),  # B200
    (12, 0): Chip(170, 1536),  # RTX 5090
}


def chip_of(target: Target) -> Chip:
    return _CHIPS.get(target.capability, _A100)
