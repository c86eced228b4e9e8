"""The real allocator's history: every allocation and free on each card, with the line of code that asked."""

import gc
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...nullgpu import calls, device, library, paths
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
_LONGEST_UNDRAINED = 50_000
"""Events that may wait in torch's own buffer, which bounds the RAM that their frames take."""
_recording = _is_own_call = False
_draining = threading.Lock()
_drained = 0
"""How many allocations and frees there had been when the history was last drained."""
_events: dict[int, list[tuple[str, int, int, int, int]]] = defaultdict(list)
_sites: dict["Site", int] = {}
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
    _recording = True

    @around(torch._C, "_cuda_record_memory_history")
    def start(run: Any, *args: Any) -> None:
        if _is_own_call:
            run(*args)

    torch._C._cuda_record_memory_history_legacy = lambda *_, **__: None
    _restart()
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


def _restart() -> None:
    global _is_own_call
    _is_own_call = True
    torch.cuda.memory._record_memory_history(context="alloc", stacks="python", clear_history=True)
    _is_own_call = False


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


def drain_if_long() -> None:
    """torch keeps a call stack for each event, and reading a million of them at once would take gigabytes."""
    if sum(positions()) - _drained > _LONGEST_UNDRAINED:
        _drain()


@contextmanager
def _without_collector() -> Iterator[None]:
    """A snapshot's many objects would set it off, which takes seconds and frees the command's tensors early."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collector()
def _drain() -> list[dict[str, Any]]:
    """Condense what torch has recorded, and let it start afresh. Gives the segments as they are now."""
    global _drained
    with _draining:
        snapshot = torch.cuda.memory._snapshot()
        _drained = sum(positions())
        _restart()
        by_stack: dict[tuple[int, ...], int] = {}
        for card, trace in enumerate(snapshot["device_traces"]):
            for entry in (entry for entry in trace if entry["action"] in _ACTIONS):
                frames = entry["frames"] if entry["action"] == "alloc" else ()
                stack = tuple(map(id, frames))  # torch makes one object for each distinct frame.
                if stack not in by_stack:
                    site = _site((frame["filename"], frame["line"], frame["name"]) for frame in frames)
                    by_stack[stack] = _sites.setdefault(site, len(_sites))
                _events[card].append(
                    (_ACTIONS[entry["action"]], entry["addr"], entry["size"], entry["stream"], by_stack[stack])
                )
        return list(snapshot["segments"])


def condensed() -> dict[str, Any]:
    segments, cards = _drain(), []
    for card in _cards():
        _keep_peaks(card)
        private = [segment for segment in segments if segment["device"] == card and any(segment["segment_pool_id"])]
        cards.append(
            {
                "events": _events[card],
                "private_segments": [(segment["address"], segment["total_size"]) for segment in private],
                "foreign_bytes": _foreign_bytes(card),
                "peak_allocated_bytes": _peaks[card, "allocated_bytes"],
                "peak_reserved_bytes": _peaks[card, "reserved_bytes"],
            }
        )
    shapes = [(*key, *found) for key, found in list(device.shapes.items())]
    return {"cards": cards, "sites": list(_sites), "shapes": shapes}


def _foreign_bytes(card: int) -> int:
    """What libraries have taken past torch's allocator. On a real card that is part of the context."""
    if not channel.settings().on_null_gpu:
        return 0
    return library.used_bytes(card) - int(torch._C._cuda_memoryStats(card)["reserved_bytes"]["all"]["current"])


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
