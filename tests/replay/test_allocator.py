"""The allocator against hand calculations from its documented rules, and against its invariants."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitcheck.replay.allocator import OutOfMemory
from fitcheck.replay.player import allocator_for
from fitcheck.spec.alloc_conf import AllocConf, Ties
from fitcheck.spec.base import MIB


def allocator(conf="", limit_mib=float("inf"), release=(2, 13), **settings):
    parsed = AllocConf.parse(conf, release)
    return allocator_for(parsed, limit_mib * MIB, allowed_bytes=parsed.allowed_bytes(limit_mib * MIB), **settings)


@pytest.mark.parametrize(
    ("requested", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB - 512, 10 * MIB - 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # A remainder of exactly 1 MiB is not split off.
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
    ],
)
def test_one_request(requested, allocated, reserved):
    memory = allocator()
    memory.malloc(requested)
    assert (memory.requested, memory.allocated, memory.reserved) == (requested, allocated, reserved)


def test_pools_and_streams_do_not_lend_to_each_other():
    memory = allocator()
    memory.free(memory.malloc(100 * MIB))
    memory.malloc(512)
    memory.malloc(50 * MIB, stream=1)
    assert memory.reserved == 152 * MIB


def test_the_smallest_block_that_fits_is_taken():
    memory = allocator()
    blocks = [memory.malloc(size * MIB) for size in (60, 30, 40)]
    smallest_that_fits = blocks[2].address
    for block in blocks:
        memory.free(block)
    assert memory.malloc(35 * MIB).address == smallest_that_fits


@pytest.mark.parametrize(
    ("release", "ties", "winner"),
    [((2, 13), None, 0), ((2, 11), None, 1), ((2, 11), Ties.OLDEST_SEGMENT, 0), ((2, 13), Ties.LOWEST_ADDRESS, 1)],
)
def test_ties_follow_the_release_unless_an_order_is_given(release, ties, winner):
    memory = allocator(release=release, ties=ties)
    blocks = [memory.malloc(30 * MIB) for _ in range(2)]
    for block in blocks:
        memory.free(block)
    assert memory.malloc(30 * MIB).address == blocks[winner].address


@pytest.mark.parametrize(("release", "winner"), [((2, 12), 1), ((2, 13), 0)])
def test_in_2_12_a_segment_that_was_split_loses_its_age(release, winner):
    memory = allocator(release=release)
    blocks = [memory.malloc(30 * MIB) for _ in range(2)]
    expected = blocks[winner].address
    memory.free(blocks[0])
    memory.free(memory.malloc(10 * MIB))
    memory.free(blocks[1])
    assert memory.malloc(30 * MIB).address == expected


def test_a_full_card_releases_its_cache_and_retries():
    memory = allocator(limit_mib=100)
    memory.free(memory.malloc(60 * MIB))
    memory.malloc(80 * MIB)
    assert (memory.reserved, memory.retries) == (80 * MIB, 1)


@pytest.mark.parametrize(
    ("conf", "fits"), [("", False), ("max_split_size_mb:50", True), ("expandable_segments:True", True)]
)
def test_a_small_tensor_pins_a_large_segment_unless_the_settings_prevent_it(conf, fits):
    memory = allocator(conf, limit_mib=110)
    memory.free(memory.malloc(60 * MIB))
    memory.malloc(2 * MIB)
    if fits:
        memory.malloc(79 * MIB)
        assert memory.reserved == 100 * MIB
    else:
        with pytest.raises(OutOfMemory) as failure:
            memory.malloc(79 * MIB)
        assert failure.value.requested_bytes == 80 * MIB  # torch reports the segment.


def test_expandable_segments_map_whole_pages_and_unmap_only_free_ones():
    memory = allocator("expandable_segments:True")
    first = memory.malloc(50 * MIB)
    memory.malloc(5 * MIB)
    assert (memory.allocated, memory.reserved) == (55 * MIB, 60 * MIB)
    memory.free(first)
    memory.empty_cache()
    assert memory.reserved == 20 * MIB


@pytest.mark.parametrize(
    ("divisions", "release", "rounded"),
    [
        ("4", (2, 13), 1280),
        ("1", (2, 13), 1200),
        ("[256:1,>:2]", (2, 13), 1536),
        ("[2048:4]", (2, 13), 1280),
        ("[256:2,2048:4]", (2, 13), 1200),
        ("[1024:4,>:2]", (2, 13), 1280),
        ("[1024:4,>:2]", (2, 9), 1536),
    ],
)
def test_power_of_two_divisions(divisions, release, rounded):
    memory = allocator(f"roundup_power2_divisions:{divisions}", release=release)
    memory.malloc(1200 * MIB)
    assert memory.allocated == rounded * MIB


@pytest.mark.parametrize(
    ("fraction", "reserved"),
    [("", 130), (",per_process_memory_fraction:1.0", 130), (",per_process_memory_fraction:0.9", 70)],
)
def test_garbage_collection_needs_a_memory_fraction_below_one(fraction, reserved):
    memory = allocator(f"garbage_collection_threshold:0.2{fraction}", limit_mib=200)
    memory.free(memory.malloc(60 * MIB))
    memory.malloc(70 * MIB)
    assert memory.reserved == reserved * MIB


SIZES = st.integers(1, MIB) | st.integers(MIB, 12 * MIB) | st.integers(10 * MIB, 90 * MIB)
SETTINGS = ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"]


@given(st.sampled_from(SETTINGS), st.lists(st.tuples(SIZES, st.integers(0, 1), st.integers(-40, 40)), max_size=60))
def test_invariants(conf, steps):
    memory, live = allocator(conf, limit_mib=400), []
    for size, stream, victim in steps:
        try:
            live.append(memory.malloc(size, stream))
        except OutOfMemory:
            assert memory.retries
        if live and victim > 0:
            memory.free(live.pop(victim % len(live)))
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        assert all(block.size >= block.requested and block.size % 512 == 0 for block in live)
        cached = sum(block.size for pool in memory.pools.values() for block in pool.blocks.values())
        assert sum(block.size for block in live) == memory.allocated == memory.reserved - cached
        assert memory.reserved <= 400 * MIB
    for block in live:
        memory.free(block)
    memory.empty_cache()
    assert (memory.allocated, memory.reserved) == (0, 0)
