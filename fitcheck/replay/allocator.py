"""A model of PyTorch's CUDA caching allocator."""

import math

from fitcheck.replay.blocks import ADDRESS_BITS, Block, Pool
from fitcheck.spec.alloc_conf import MIB, AllocConf, Ties

MIN_BLOCK = 512
SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
OWN_SEGMENT_FROM = 10 * MIB


class OutOfMemory(Exception):
    def __init__(self, requested_bytes: int) -> None:
        self.requested_bytes = requested_bytes
        """What torch's message calls "tried to allocate": the segment, not the tensor."""


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def segment_size(size: int, conf: AllocConf) -> int:
    """What the allocator asks of the driver when no cached block fits."""
    if size <= SMALL_REQUEST:
        return SMALL_SEGMENT
    return conf.large_segment_bytes if size < OWN_SEGMENT_FROM else round_up(size, 2 * MIB)


class Allocator:
    """Best fit over cached segments. `ties` overrides the order of the release that `conf` names."""

    def __init__(
        self,
        conf: AllocConf | None = None,
        limit_bytes: float = math.inf,
        ties: Ties | None = None,
        allowed_bytes: float = math.inf,
    ) -> None:
        self.conf = conf or AllocConf()
        self.limit_bytes = limit_bytes
        """What the driver has to give."""
        self.allowed_bytes = allowed_bytes
        """What per_process_memory_fraction lets the allocator ask for."""
        self.allocated = self.reserved = self.requested = self.retries = 0
        self.pools: dict[tuple[int, bool], Pool] = {}
        self._ties = ties or self.conf.ties
        self._carves = self.conf.max_split_bytes == math.inf and not self.conf.expandable_segments
        """Whether nothing but its size decides if a cached block is taken and split."""
        self._rounds_to_divisions = bool(self.conf.divisions)
        self._searches = 0
        """Large requests so far, on any stream: the clock by which the collector ages a free segment."""
        self._cursor = 1 << (ADDRESS_BITS - 1)

    def malloc(self, nbytes: int, stream: int = 0) -> Block:
        if self._rounds_to_divisions:
            size = self._round(nbytes)
        else:
            size = (nbytes + MIN_BLOCK - 1) // MIN_BLOCK * MIN_BLOCK or MIN_BLOCK
        small = size <= SMALL_REQUEST
        pool = self.pools.get((stream, small)) or self._new_pool(stream, small)
        if not small:
            self._searches += 1
        block = pool.carve(size) if self._carves else None
        if block is None:
            block = self._cached(pool, size) or self._fresh(pool, size)
            if self._splits(block, size):
                pool.add(block.split_off_front(size))
        block.free, block.requested = False, nbytes
        self.allocated += block.size
        self.requested += nbytes
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        self.requested -= block.requested
        block.free = True
        block.pool.put_back(block).freed_at = self._searches

    def empty_cache(self) -> None:
        """Give every entirely free segment back to the driver."""
        for pool in self.pools.values():
            for block in list(pool.blocks.values()):
                if block.whole_segment:
                    self._release(block)

    def _new_pool(self, stream: int, small: bool) -> Pool:
        least_remainder = MIN_BLOCK if small else SMALL_REQUEST + 1
        pool = self.pools[stream, small] = Pool(small, least_remainder, by_serial=self._ties is Ties.OLDEST_BLOCK)
        return pool

    def _round(self, nbytes: int) -> int:
        divisions = self.conf.divisions_at(nbytes)
        if divisions > 1 and nbytes > MIN_BLOCK * divisions:
            return round_up(nbytes, (1 << nbytes.bit_length() - 1) // divisions)
        return max(MIN_BLOCK, round_up(nbytes, MIN_BLOCK))

    def _splits(self, block: Block, size: int) -> bool:
        leaves_enough = block.size - size >= block.pool.least_remainder
        return leaves_enough and (block.pool.small or size < self.conf.max_split_bytes)

    def _cached(self, pool: Pool, size: int) -> Block | None:
        block = pool.take_best_fit(size)
        if block and block.size >= self.conf.max_split_bytes and not self._may_take_oversize(block, size):
            pool.add(block)
            return None
        return block

    def _may_take_oversize(self, block: Block, size: int) -> bool:
        return size >= self.conf.max_split_bytes and block.size < size + self.conf.max_non_split_rounding_bytes

    def _fresh(self, pool: Pool, size: int) -> Block:
        self._collect_garbage()
        block = self._grow_if_allowed(pool, size)
        if block is None and self._release_oversize(pool, size):
            block = self._grow_if_allowed(pool, size)
        if block is None:
            self.retries += 1
            self.empty_cache()
            block = self._grow_if_allowed(pool, size)
        if block is None:
            raise OutOfMemory(segment_size(size, self.conf))
        return block

    def _grow_if_allowed(self, pool: Pool, size: int) -> Block | None:
        """The fraction is checked against a whole new segment, even where expanding one would map less."""
        if self.reserved + segment_size(size, self.conf) > self.allowed_bytes:
            return None
        return self._grow(pool, size)

    def _grow(self, pool: Pool, size: int) -> Block | None:
        size = segment_size(size, self.conf)
        if self.reserved + size > self.limit_bytes:
            return None
        self.reserved += size
        return Block(pool, self._address(size), size)

    def _address(self, size: int) -> int:
        """Addresses descend, as the driver's do. Where the oldest segment wins they ascend, which has that effect."""
        if self._ties is Ties.OLDEST_SEGMENT:
            self._cursor += size
            return self._cursor - size
        self._cursor -= size
        return self._cursor

    def _release(self, block: Block) -> None:
        block.pool.remove(block)
        self.reserved -= block.size

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """Under max_split_size_mb: one block that is large enough, or else the largest until they add up."""
        if self.conf.max_split_bytes == math.inf:
            return False
        wanted = max(size, int(self.conf.max_split_bytes))
        oversize = [block for block in pool.at_least(int(self.conf.max_split_bytes)) if block.whole_segment]
        for block in [block for block in oversize if block.size >= wanted][:1] or reversed(oversize):
            self._release(block)
            wanted -= block.size
            if wanted <= 0:
                return True
        return False

    def _collect_garbage(self) -> None:
        """Past the threshold, release the idle large segments of at least average age, pass after pass."""
        if not self.conf.gc_threshold:
            return
        while self.reserved > self.conf.gc_threshold * self.allowed_bytes:
            ages = {
                block: self._searches - block.freed_at
                for pool in self.pools.values()
                for block in pool.blocks.values()
                if not pool.small and block.whole_segment
            }
            if not ages:
                return
            total = sum(ages.values())
            for block, age in ages.items():
                if age * len(ages) >= total:
                    self._release(block)
