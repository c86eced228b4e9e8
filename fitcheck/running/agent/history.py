"""The real allocator's history: every allocation and free on each card, with the line of code that asked."""

import traceback
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...nullgpu import calls, device, paths
from . import channel
from .patches import around

_ACTIONS = {
    "alloc": "alloc",
    "free_requested": "free",
    "segment_alloc": "reserve",
    "segment_map": "reserve",
    "segment_free": "release",
    "segment_unmap": "release",
}
_recording = False
_peaks: dict[tuple[int, str], int] = Counter()
_earlier_events: dict[int, int] = Counter()


class Site(NamedTuple):
    """What the call stack of an allocation tells."""

    line: str = ""
    """The innermost line of the user's own code."""
    place: str = ""
    """The innermost line of a library other than torch."""
    op: str = ""
    in_model: bool = False
    kind: str = ""
    """A component, where the stack alone gives it away."""


def record() -> None:
    """The command's own calls can neither stop the record nor hide a peak."""
    global _recording
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python")
    _recording = True
    torch._C._cuda_record_memory_history = torch._C._cuda_record_memory_history_legacy = lambda *_, **__: None
    for owner in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):

        @around(torch._C, owner)
        def reset_peaks(reset: Any, card: int) -> None:
            _keep_peaks(card)
            reset(card)

    for owner in ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"):

        @around(torch._C, owner)
        def reset_counts(reset: Any, card: int) -> None:
            _earlier_events[card] = positions()[card]
            reset(card)


def _cards() -> range:
    return range(torch._C._cuda_getDeviceCount() if _recording else 0)


def _keep_peaks(card: int) -> None:
    statistics = torch._C._cuda_memoryStats(card)
    for name in ("allocated_bytes", "reserved_bytes"):
        _peaks[card, name] = max(_peaks[card, name], statistics[name]["all"]["peak"])


def positions() -> list[int]:
    """For each card, how many allocations and frees there have been."""
    counts = (torch._C._cuda_memoryStats(card)["allocation"]["all"] for card in _cards())
    return [_earlier_events[card] + count["allocated"] + count["freed"] for card, count in enumerate(counts)]


def condensed() -> dict[str, Any]:
    snapshot = torch.cuda.memory._snapshot()
    sites: dict[Site, int] = {}
    by_stack: dict[tuple[int, ...], int] = {}
    cards = []
    for card, trace in zip(_cards(), snapshot["device_traces"], strict=False):
        events = []
        for entry in trace:
            if entry["action"] not in _ACTIONS:
                continue
            frames = entry.get("frames", ())
            stack = tuple(map(id, frames))  # torch makes one object for each distinct frame.
            if stack not in by_stack:
                site = _site((frame["filename"], frame["line"], frame["name"]) for frame in frames)
                by_stack[stack] = sites.setdefault(site, len(sites))
            events.append((_ACTIONS[entry["action"]], entry["addr"], entry["size"], entry["stream"], by_stack[stack]))
        _keep_peaks(card)
        own = [segment for segment in snapshot["segments"] if segment["device"] == card]
        cards.append(
            {
                "events": events,
                "private_segments": [(it["address"], it["total_size"]) for it in own if any(it["segment_pool_id"])],
                "peak_allocated_bytes": _peaks[card, "allocated_bytes"],
                "peak_reserved_bytes": _peaks[card, "reserved_bytes"],
            }
        )
    shapes = [(*key, *found) for key, found in device.shapes.items()] if channel.settings().on_null_gpu else []
    return {"cards": cards, "sites": list(sites), "shapes": shapes}


def site_of_caller() -> Site:
    frames = traceback.walk_stack(None)
    return _site((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)


def _site(frames: Iterable[tuple[str, int, str]]) -> Site:
    """The frames run from the innermost outwards."""
    line = place = op = kind = ""
    in_model = False
    for path, number, function in frames:
        if path == calls.__file__ and function.startswith(calls.KERNEL_PREFIX):
            op = function.removeprefix(calls.KERNEL_PREFIX)
        elif paths.is_users(path):
            line = line or f"{paths.short_path(path)}:{number}"
        elif paths.is_installed(path):
            in_model = in_model or function == "_call_impl"
            kind = kind or _kind(path, function)
            if not line and not place and not paths.short_path(path).startswith(("torch/", "triton/")):
                place = f"{paths.short_path(path)}:{number}"
    return Site(line, place, op, in_model, kind)


def _kind(path: str, function: str) -> str:
    if "all_gather" in function or "allgather" in function or "unshard" in function:
        return "weight"
    if "vllm" in path and "kv_cache" in function:
        return "cache"
    if function in ("_ddp_init_helper", "_pre_forward") and path.endswith("parallel/distributed.py"):
        return "gradient"
    if "fp32_partitions" in function or path.endswith("torch/optim/optimizer.py"):
        return "optimizer"
    return ""
