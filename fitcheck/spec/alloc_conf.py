"""The settings of PYTORCH_ALLOC_CONF that change what the allocator does, and the release that reads them."""

import math
import re
from dataclasses import dataclass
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


@dataclass(frozen=True)
class AllocConf:
    expandable_segments: bool = False
    max_split_bytes: float = math.inf
    max_non_split_rounding_bytes: int = 20 * MIB
    large_segment_bytes: int = 20 * MIB
    gc_threshold: float = 0.0
    memory_fraction: float | None = None
    divisions: tuple[tuple[float, int], ...] = ()
    """Pairs of (sizes below this many bytes, divisions of a power of two), ascending."""
    torch_version: Release = USUAL

    @property
    def oldest_first(self) -> bool:
        """Whether the oldest segment wins among equal free blocks. Before 2.13, the lowest address does."""
        return self.torch_version >= (2, 13)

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
                found["divisions"] = _divisions(value)
            elif key == "backend" and value != "native":
                raise ValueError("--alloc-conf: only backend:native is modelled. Drop the backend.")
            elif key in _KEYS and key != "backend":
                raise ValueError(f"--alloc-conf: {value!r} is no value for {key}. Write it as in PYTORCH_ALLOC_CONF.")
            elif key != "backend" and not key.startswith(_WITHOUT_EFFECT):
                raise ValueError(f"--alloc-conf has no setting {key!r}; write key:value.{did_you_mean(key, _KEYS)}")
        conf = cls(**found, torch_version=torch_version)
        if conf.large_segment_bytes <= 10 * MIB:
            raise ValueError("--alloc-conf: large_segment_size_mb must be above 10.")
        if conf.max_split_bytes < conf.large_segment_bytes:
            raise ValueError(f"--alloc-conf: max_split_size_mb must be at least {conf.large_segment_bytes // MIB}.")
        return conf


def _divisions(value: str) -> tuple[tuple[float, int], ...]:
    """One count, or `[256:1,512:2,>:4]`: a count for the sizes up to each power-of-two interval, in MiB."""
    pairs = [item.rpartition(":") for item in value.strip("[]").split(",")]
    if not all(re.fullmatch(r"(>:|[0-9]{1,9}:)?[0-9]{1,9}", "".join(pair)) for pair in pairs) or any(
        int(count) & (int(count) - 1) for _, _, count in pairs
    ):
        raise ValueError("--alloc-conf: roundup_power2_divisions takes a power of two, or a list like [256:1,>:4].")
    return tuple(sorted((2 * int(edge) * MIB if edge.isdigit() else math.inf, int(n)) for edge, _, n in pairs))
