"""A replay in the format of torch's memory visualizer."""

import pickle
from typing import Any

from fitcheck.replay.allocator import Allocator
from fitcheck.replay.blocks import Block, Pool
from fitcheck.replay.tape import Allocation, Tape
from fitcheck.spec.alloc_conf import AllocConf
from fitcheck.spec.release import USUAL, Release

_FIRST_ADDRESS = 0x7F00_0000_0000
"""The viewer is JavaScript, whose numbers must stay below 2**53."""


class _Observed(Allocator):
    def __init__(self, torch_version: Release) -> None:
        super().__init__(AllocConf(torch_version=torch_version))
        self._cursor = _FIRST_ADDRESS
        self.segments: list[Block] = []

    def _grow(self, pool: Pool, size: int) -> Block | None:
        block = super()._grow(pool, size)
        self.segments += [block] if block else []
        return block


def memory_snapshot(tape: Tape, torch_version: Release = USUAL) -> bytes:
    allocator, trace = _Observed(torch_version), []
    blocks: dict[int, Block] = {}
    segments: list[dict[str, Any]] = []
    for time, event in enumerate(tape.events):
        allocation = tape.allocations[max(event, ~event)]
        if allocation.stream < 0 or not allocation.nbytes:
            continue
        common = {"stream": allocation.stream, "time_us": time, "frames": _frames(allocation)}
        if event < 0:
            block = blocks.pop(~event)
            trace += [
                common | {"action": action, "addr": block.address, "size": allocation.nbytes}
                for action in ("free_requested", "free_completed")
            ]
            allocator.free(block)
            continue
        before = allocator.reserved
        block = blocks[event] = allocator.malloc(allocation.nbytes, allocation.stream)
        if size := allocator.reserved - before:
            kind = "small" if block.pool.small else "large"
            segments.append(
                {
                    "device": 0,
                    "address": block.address,
                    "total_size": size,
                    "stream": allocation.stream,
                    "segment_type": kind,
                    "segment_pool_id": (0, 0),
                    "frames": [],
                }
            )
            trace.append(common | {"action": "segment_alloc", "addr": block.address, "size": size})
        trace.append(common | {"action": "alloc", "addr": block.address, "size": allocation.nbytes})
    owners = {block.address: tape.allocations[index] for index, block in blocks.items()}
    for segment, first in zip(segments, allocator.segments, strict=True):
        segment["blocks"] = _blocks(first, owners)
        used = [block for block in segment["blocks"] if block["state"] != "inactive"]
        segment["allocated_size"] = segment["active_size"] = sum(block["size"] for block in used)
        segment["requested_size"] = sum(block["requested_size"] for block in used)
    return pickle.dumps({"segments": segments, "device_traces": [trace]}, protocol=4)


def _blocks(block: Block | None, owners: dict[int, Allocation]) -> list[dict[str, Any]]:
    found = []
    while block:
        owner = owners.get(block.address)
        state = (
            {"state": "active_allocated", "requested_size": owner.nbytes, "frames": _frames(owner)}
            if owner
            else {"state": "inactive", "requested_size": 0, "frames": []}
        )
        found.append({"address": block.address, "size": block.size} | state)
        block = block.next
    return found


def _frames(allocation: Allocation) -> list[dict[str, Any]]:
    file, _, line = allocation.line.rpartition(":")
    return [
        {
            "name": f"{allocation.module} {allocation.op} {list(allocation.shape)} {allocation.dtype}".strip(),
            "filename": file or allocation.kind,
            "line": int(line or 0),
        }
    ]
