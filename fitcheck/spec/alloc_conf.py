"""The settings of PYTORCH_ALLOC_CONF that change what the allocator does, and the release that reads them."""

import math
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from fitcheck.spec.errors import did_you_mean
from fitcheck.spec.release import USUAL, Release

MIB = 1 << 20
_SIZES = {
    "max_split_size_mb": "max_split_bytes",
    "max_non_split_rounding_mb": "max_non_split_rounding_bytes",
    "large_segment_size_mb": "large_segment_bytes",
}
_FRACTIONS = {"garbage_collection_threshold": "gc_threshold", "per_process_memory_fraction": "memory_fraction"}
_WITHOUT_EFFECT = ("pinned_", "release_lock_on_cudamalloc", "graph_capture_record_stream_reuse")
_KEYS = [*_SIZES, *_FRACTIONS, "expandable_segments", "roundup_power2_divisions", "backend"]
_INTERVALS = 16
"""torch keeps a count of divisions for each power of two from 1 MiB to 32 GiB."""


class Ties(Enum):
    """Which of several equal free blocks the allocator takes."""

    LOWEST_ADDRESS = auto()
    """The driver hands out descending addresses, so this is the newest segment's."""
    OLDEST_BLOCK = auto()
    """The one whose record was made first. A split makes a record for the part that it hands out."""
    OLDEST_SEGMENT = auto()
    """And within that segment, the lowest address."""


@dataclass(frozen=True)
class AllocConf:
    expandable_segments: bool = False
    max_split_bytes: float = math.inf
    max_non_split_rounding_bytes: int = 20 * MIB
    large_segment_bytes: int = 20 * MIB
    gc_threshold: float = 0.0
    memory_fraction: float | None = None
    divisions: tuple[int, ...] = ()
    """Into how many steps each interval between two powers of two is divided."""
    torch_version: Release = USUAL

    @property
    def ties(self) -> Ties:
        if self.torch_version >= (2, 13):
            return Ties.OLDEST_SEGMENT
        return Ties.OLDEST_BLOCK if self.torch_version >= (2, 12) else Ties.LOWEST_ADDRESS

    def divisions_at(self, nbytes: int) -> int:
        return self.divisions[_interval(nbytes)] if self.divisions else 0

    def allowed_bytes(self, capacity_bytes: float) -> float:
        """The fraction is of the whole card, context included. From torch 2.10, a fraction of 1 is none at all."""
        if self.memory_fraction is None or (self.memory_fraction == 1 and self.torch_version >= (2, 10)):
            return math.inf
        return round(self.memory_fraction * capacity_bytes)

    @classmethod
    def parse(cls, text: str, torch_version: Release = USUAL) -> "AllocConf":
        """Read `key:value,key:value`. Raises ValueError with the cause and the fix."""
        found: dict[str, Any] = {}
        text = re.sub(r"^pytorch_\w*alloc_conf=", "", "".join(text.lower().split())).strip("\"'")
        for item in filter(None, re.split(r",(?![^\[]*\])", text)):
            key, _, value = item.partition(":")
            if key in _SIZES and re.fullmatch("[0-9]{1,9}", value):
                found[_SIZES[key]] = int(value) * MIB
            elif key in _FRACTIONS and re.fullmatch(r"0?\.[0-9]*[1-9][0-9]*|1(\.0*)?", value):
                found[_FRACTIONS[key]] = float(value)
            elif key == "expandable_segments" and value in ("true", "false"):
                found[key] = value == "true"
            elif key == "roundup_power2_divisions":
                found["divisions"] = _divisions(value, torch_version)
            elif key == "backend" and value != "native":
                raise ValueError("--alloc-conf: only backend:native is modelled. Drop the backend.")
            elif key in _KEYS and key != "backend":
                raise ValueError(f"--alloc-conf: {value!r} is no value for {key}. Write it as in PYTORCH_ALLOC_CONF.")
            elif key != "backend" and not key.startswith(_WITHOUT_EFFECT):
                raise ValueError(f"--alloc-conf has no setting {key!r}; write key:value.{did_you_mean(key, _KEYS)}")
        if "large_segment_bytes" in found:
            found.setdefault("max_non_split_rounding_bytes", found["large_segment_bytes"])
        conf = cls(**found, torch_version=torch_version)
        if conf.large_segment_bytes <= 10 * MIB:
            raise ValueError("--alloc-conf: large_segment_size_mb must be above 10.")
        for key in ("max_split_size_mb", "max_non_split_rounding_mb"):
            if getattr(conf, _SIZES[key]) < conf.large_segment_bytes:
                raise ValueError(f"--alloc-conf: {key} must be at least {conf.large_segment_bytes // MIB}.")
        if conf.gc_threshold == 1:
            raise ValueError("--alloc-conf: garbage_collection_threshold must be below 1.")
        return conf


def _divisions(value: str, torch_version: Release) -> tuple[int, ...]:
    """One count for all sizes, or a list such as `[256:1,512:2,>:4]`.

    An entry sets the interval that begins at its size in MiB, and the first entry all below it too. An interval that
    the list skips is not rounded. `>` sets all above the entry before it, and up to torch 2.9 that entry too.
    """
    if _is_power_of_two(value):
        return (int(value),) * _INTERVALS
    counts, last, first_entry = [0] * _INTERVALS, 0, True
    for entry in value.removeprefix("[").removesuffix("]").split(","):
        edge, _, count = entry.partition(":")
        if not (edge == ">" or _is_power_of_two(edge)) or not (count == "0" or _is_power_of_two(count)):
            raise ValueError(
                "--alloc-conf: roundup_power2_divisions takes a power of two, or a list of them like [256:1,>:4]."
            )
        if edge == ">":
            intervals = range(last + 1 if torch_version >= (2, 10) else last, _INTERVALS)
        else:
            last = _interval(int(edge) * MIB)
            intervals = range(0 if first_entry else last, last + 1)
            first_entry = False
        for interval in intervals:
            counts[interval] = int(count)
    return tuple(counts)


def _interval(nbytes: int) -> int:
    """0 below 2 MiB, 1 below 4 MiB, and so on. The last interval has no end."""
    return min(max(0, nbytes.bit_length() - MIB.bit_length()), _INTERVALS - 1)


def _is_power_of_two(text: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,9}", text)) and int(text).bit_count() == 1
