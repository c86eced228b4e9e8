"""Reads a torch memory snapshot. It is a pickle of plain data, and anything more in it is refused, never run."""

import io
import pickle
from collections import Counter
from typing import Any, BinaryIO, NamedTuple, NoReturn

from fitcheck.sources.oom_log.tracebacks import Frame
from fitcheck.spec.base import MIB
from fitcheck.spec.diagnosis import MemoryReport
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Share

LIMIT_MIB = 256
_MOST_HOLDERS = 10
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
Record = dict[str, Any]
"""A segment, block, event or frame, as torch.cuda.memory._snapshot documents them."""


class Snapshot(NamedTuple):
    """One device: at the last request that failed, or else the fullest at the time of the dump."""

    report: MemoryReport
    holders: list[Share]
    frames: list[Frame]
    """Of the request that failed, outermost first."""
    expandable: bool = False
    later_allocations: int = 0


class _PlainData(pickle._Unpickler):
    """The Python unpickler: the C one sizes a table by a number that the file gives."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise FitcheckError(
            f"the pickle refers to {module}.{name}, so it is not a memory snapshot. Nothing in it was run."
        )


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")


def read_snapshot(stream: BinaryIO, name: str) -> Snapshot:
    raw = stream.read(LIMIT_MIB * MIB + 1)
    if len(raw) > LIMIT_MIB * MIB:
        raise FitcheckError(f"{name} is larger than {LIMIT_MIB} MiB, the limit. Record it with fewer max_entries.")
    try:
        return _summarize(_PlainData(io.BytesIO(raw)).load())
    except FitcheckError:
        raise
    except Exception:
        raise FitcheckError(
            f"{name} is damaged, or not a snapshot. Make one with torch.cuda.memory._dump_snapshot()."
        ) from None


def _summarize(snapshot: Any) -> Snapshot:
    if isinstance(snapshot, list):  # torch.cuda.memory_snapshot() gives the segments alone.
        snapshot = {"segments": snapshot}
    traces = snapshot.get("device_traces") or []
    reserved: Counter[int] = Counter()
    for segment in snapshot["segments"]:
        reserved[segment.get("device", 0)] += segment["total_size"]
    failures = [
        (event.get("time_us", 0), device, at)
        for device, trace in enumerate(traces)
        for at, event in enumerate(trace)
        if event["action"] == "oom"
    ]
    if not failures:
        device = max(reserved, key=reserved.__getitem__, default=0)
        return _figures(device, reserved[device], _live_blocks(snapshot["segments"], device))
    _, device, at = max(failures)
    trace, failure = traces[device], traces[device][at]
    live = _live_blocks(snapshot["segments"], device)
    _undo(trace[:at], trace[at + 1 :], live)
    grown = sum(_SEGMENT_SIGNS.get(event["action"], 0) * event.get("size", 0) for event in trace[at + 1 :])
    found = _figures(device, reserved[device] - grown, live)
    found.report.requested_mib = failure["size"] / MIB
    if "device_free" in failure:
        found.report.free_mib = failure["device_free"] / MIB
    settings = snapshot.get("allocator_settings") or {}
    return found._replace(
        frames=[_frame(frame) for frame in reversed(failure.get("frames") or [])],
        expandable=bool(settings.get("expandable_segments")),
        later_allocations=sum(event["action"] == "alloc" for event in trace[at + 1 :]),
    )


def _live_blocks(segments: list[Record], device: int) -> dict[int, Record]:
    """By address, at the time of the dump."""
    live, address = {}, 0
    for segment in segments:
        if segment.get("device", 0) != device:
            continue
        address = segment.get("address", address)
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                live[address] = block
            address += block["size"]
    return live


def _undo(before: list[Record], after: list[Record], live: dict[int, Record]) -> None:
    """Takes the live blocks back to the failure. By the time of a dump, the exception has freed the activations."""
    made = {event["addr"]: event for event in before if event["action"] == "alloc"}
    for event in reversed(after):
        if event["action"] == "alloc":
            live.pop(event["addr"], None)
        elif event["action"] == "free_requested":
            live[event["addr"]] = made.get(event["addr"], {"size": event["size"]})


def _figures(device: int, reserved_bytes: int, live: dict[int, Record]) -> Snapshot:
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for block in live.values():
        place = _place(block.get("frames") or [])
        sizes[place] += block["size"]
        counts[place] += 1
    report = MemoryReport(allocated_mib=sizes.total() / MIB, reserved_mib=reserved_bytes / MIB, device=device)
    largest = sizes.most_common(_MOST_HOLDERS)
    return Snapshot(report, [Share(name=place, mib=nbytes / MIB, count=counts[place]) for place, nbytes in largest], [])


def _frame(frame: Record) -> Frame:
    return Frame(str(frame["filename"]).replace("\\", "/"), str(frame["line"]), str(frame["name"]))


def _place(frames: list[Record]) -> str:
    """The innermost Python frame outside torch."""
    for frame in map(_frame, frames):
        if frame.file.endswith(".py") and not frame.in_torch:
            return frame.place
    return str(frames[0]["name"]) if frames else "(no stack recorded)"
