"""The allocator's model against torch's own allocator, block for block, on seeded random traffic."""

import random
import re
from typing import NamedTuple

import pytest
import torch
import twin

from fitcheck.replay.allocator import OutOfMemory
from fitcheck.replay.player import allocator_for
from fitcheck.sources.versions import torch_release
from fitcheck.spec.alloc_conf import AllocConf, Ties
from fitcheck.spec.base import MIB

STREAMS, STEPS, STEPS_BETWEEN_LAYOUTS = 3, 2500, 10
SMALL_CARD = {"capacity_mib": 1600, "context_mib": 301}
"""The traffic reaches its limit again and again."""


class State(NamedTuple):
    allocated: int
    reserved: int
    requested: int
    retries: int
    refused: int | None
    """What the last request "tried to allocate", if it failed."""
    layout: list | None
    """Each segment as its stream and its blocks in order. A block is its size and the step that took it, or -1."""


class Torch:
    def __init__(self):
        self.streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(STREAMS - 1))]
        self.pointers = {}
        torch._C._cuda_attach_out_of_memory_observer(self._note_refusal)

    def _note_refusal(self, _device, nbytes, *_):
        self.refused = nbytes

    def malloc(self, step, nbytes, stream):
        try:
            self.pointers[step] = torch.cuda.caching_allocator_alloc(nbytes, stream=self.streams[stream])
        except torch.OutOfMemoryError:
            raise OutOfMemory(self.refused) from None

    def free(self, step):
        torch.cuda.caching_allocator_delete(self.pointers.pop(step))

    def empty_cache(self):
        torch.cuda.empty_cache()

    def counters(self):
        stats = torch.cuda.memory_stats_as_nested_dict()
        sizes = [stats[f"{name}_bytes"]["all"]["current"] for name in ("allocated", "reserved", "requested")]
        return *sizes, stats["num_alloc_retries"]

    def segments(self):
        owners = {pointer: step for step, pointer in self.pointers.items()}
        handles = [stream.cuda_stream for stream in self.streams]
        for segment in torch.cuda.memory_snapshot():
            blocks = [(block["size"], owners.get(block["address"], -1)) for block in segment["blocks"]]
            yield handles.index(segment["stream"]), blocks


class Model:
    def __init__(self, allocator):
        self.allocator, self.blocks = allocator, {}

    def malloc(self, step, nbytes, stream):
        self.blocks[step] = self.allocator.malloc(nbytes, stream)

    def free(self, step):
        self.allocator.free(self.blocks.pop(step))

    def empty_cache(self):
        self.allocator.empty_cache()

    def counters(self):
        return self.allocator.allocated, self.allocator.reserved, self.allocator.requested, self.allocator.retries

    def segments(self):
        """torch lists each mapped stretch of an expandable segment as a segment."""
        owners = {block: step for step, block in self.blocks.items()}
        streams = {pool: stream for (stream, _), pool in self.allocator.pools.items()}
        cached = [block for pool in streams for block in pool.blocks.values()]
        for first in (*owners, *cached):
            if first.prev and first.prev.mapped:
                continue
            blocks, block = [], first
            while block and block.mapped:
                blocks.append((block.size, owners.get(block, -1)))
                block = block.next
            yield streams[first.pool], blocks


def random_size(chance):
    """Sizes repeat, as a model's do, so that free blocks tie; and they fall on and beside each rule's edge."""
    kind = chance.random()
    if kind < 0.4:
        return chance.choice([4096, MIB // 2, 4 * MIB, 16 * MIB, 32 * MIB, 64 * MIB])
    if kind < 0.6:
        edge = chance.choice([1, 2, 9, 10, 11, 19, 20, 39, 40, 44, 60, 64]) * MIB
        return edge + chance.choice([-512, 0, 0, 1])
    return int(2 ** chance.uniform(*chance.choice([(0, 20), (20, 28)])))


def drive(allocator, seed):
    """The state after each step. The live set swells and shrinks, as in training."""
    chance, live, states = random.Random(seed), [], []
    for step in range(STEPS):
        refused, action = None, chance.random()
        share_of_frees = 0.3 if step % 250 < 125 else 0.7
        if action > 0.995:
            allocator.empty_cache()
        elif live and action < share_of_frees:
            allocator.free(live.pop(chance.randrange(len(live))))
        else:
            try:
                allocator.malloc(step, random_size(chance), max(0, chance.randrange(-2, STREAMS)))
                live.append(step)
            except OutOfMemory as error:
                refused = error.requested_bytes
        layout = None if step % STEPS_BETWEEN_LAYOUTS else sorted(allocator.segments())
        states.append(State(*allocator.counters(), refused, layout))
    return states


def both(settings, seed=0, ties=None, **card):
    """torch's states and the model's."""
    conf = AllocConf.parse(settings, torch_release())
    if "large_segment_size_mb" in settings and torch_release() < (2, 11):
        pytest.skip("this torch has no large_segment_size_mb")
    fraction_by_call = conf.memory_fraction and torch_release() < (2, 10)  # It is no setting there.
    if fraction_by_call:
        settings = re.sub("per_process_memory_fraction:[0-9.]+,?", "", settings)

    def on_card():
        if fraction_by_call:
            torch.cuda.set_per_process_memory_fraction(conf.memory_fraction)
        return torch.cuda.mem_get_info(), drive(Torch(), seed)

    (free, capacity), real = twin.on_null_gpu(on_card, alloc_conf=settings, **card)
    return real, drive(Model(allocator_for(conf, free, ties, conf.allowed_bytes(capacity))), seed)


def assert_agree(real, modelled):
    for step, (expected, state) in enumerate(zip(real, modelled, strict=True)):
        assert state == expected, f"step {step}"


SETTINGS = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:40",
    "max_split_size_mb:40,max_non_split_rounding_mb:64",
    "max_split_size_mb:40,expandable_segments:True",
    "large_segment_size_mb:44",
    "large_segment_size_mb:44,max_split_size_mb:64",
    "large_segment_size_mb:44,expandable_segments:True",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[4:2,8:1,16:8,>:4]",
    "roundup_power2_divisions:[2:8,32:2]",
    "roundup_power2_divisions:[>:2]",
    "roundup_power2_divisions:1024",
    "garbage_collection_threshold:0.5",
]
FRACTIONS = [
    "per_process_memory_fraction:0.6",
    "per_process_memory_fraction:0.6,expandable_segments:True",
    "per_process_memory_fraction:0.6,garbage_collection_threshold:0.5",
    "per_process_memory_fraction:0.95,garbage_collection_threshold:0.6",
    "per_process_memory_fraction:1.0,garbage_collection_threshold:0.5",
    "per_process_memory_fraction:0.7,garbage_collection_threshold:0.5,max_split_size_mb:40",
    "per_process_memory_fraction:0.7,garbage_collection_threshold:0.5,expandable_segments:True",
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_with_room_to_spare(settings):
    real, modelled = both(settings, seed=1)
    assert_agree(real, modelled)
    assert real[-1].retries == 0


@pytest.mark.parametrize("settings", SETTINGS + FRACTIONS)
def test_at_the_limit_of_the_card(settings):
    real, modelled = both(settings, seed=2, **SMALL_CARD)
    assert_agree(real, modelled)
    refusals = sum(state.refused is not None for state in real)
    assert refusals > 0
    if "garbage" not in settings:  # The collector leaves a retry little to release.
        assert real[-1].retries > refusals


@pytest.mark.parametrize("ties", Ties)
def test_only_the_order_of_this_release_agrees(ties):
    real, modelled = both("", ties=ties)
    assert (modelled == real) == (ties is AllocConf(torch_version=torch_release()).ties)
