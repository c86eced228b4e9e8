"""Reads a torch memory snapshot. It is a pickle of plain data, and anything more in it is refused, never run."""

import io
import pickle
from collections import Counter
from pathlib import PurePath
from typing import Any, BinaryIO, NoReturn

from fitcheck.spec.base import MIB
from fitcheck.spec.diagnosis import MemoryReport
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.estimate import Share

LIMIT_MIB = 256


class _PlainData(pickle._Unpickler):
    """The Python unpickler: the C one sizes a table by a number that the file gives."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise FitcheckError(
            f"the pickle refers to {module}.{name}, so it is not a memory snapshot. Nothing in it was run."
        )


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")


def read_snapshot(stream: BinaryIO, name: str) -> tuple[MemoryReport, list[Share]]:
    """The fullest device's figures, with the failed request if one was recorded, and who holds the most."""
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


def _summarize(snapshot: Any) -> tuple[MemoryReport, list[Share]]:
    segments, traces = (
        (snapshot["segments"], snapshot.get("device_traces", [])) if isinstance(snapshot, dict) else (snapshot, [])
    )
    reserved: Counter[int] = Counter()
    for segment in segments:
        reserved[segment.get("device", 0)] += segment["total_size"]
    device = max(reserved, key=reserved.__getitem__, default=0)
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for block in (block for segment in segments if segment.get("device", 0) == device for block in segment["blocks"]):
        if block["state"] == "active_allocated":
            place = _place(block.get("frames") or [])
            sizes[place] += block["size"]
            counts[place] += 1
    report = MemoryReport(allocated_mib=sizes.total() / MIB, reserved_mib=reserved[device] / MIB, device=device)
    failures = [event for trace in traces[device : device + 1] for event in trace if event["action"] == "oom"]
    if failures:
        report.requested_mib, report.free_mib = failures[-1]["size"] / MIB, failures[-1].get("device_free", 0) / MIB
    return report, [Share(name=place, mib=nbytes / MIB, count=counts[place]) for place, nbytes in sizes.most_common(10)]


def _place(frames: list[dict[str, Any]]) -> str:
    """The innermost Python frame outside torch."""
    for frame in frames:
        file = str(frame["filename"]).replace("\\", "/")
        if file.endswith(".py") and "/torch/" not in file:
            return f"{PurePath(file).name}:{frame['line']} {frame['name']}"
    return str(frames[0]["name"]) if frames else "(no stack recorded)"
