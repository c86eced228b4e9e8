"""The allocator's two data structures: a block, and a pool of free blocks."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

ADDRESS_BITS = 62
_serials = count()


class Block:
    """A stretch of one segment, linked to its neighbours there."""

    __slots__ = ("address", "free", "freed_at", "key", "mapped", "next", "pool", "prev", "requested", "serial", "size")

    def __init__(self, pool: "Pool", address: int, size: int, mapped: bool = True) -> None:
        self.pool, self.address, self.size, self.mapped = pool, address, size, mapped
        self.prev: Block | None = None
        self.next: Block | None = None
        self.free = True
        self.requested = self.freed_at = 0
        self.key = 0
        """Its place in the pool's order, while it is in the pool."""
        self.serial = next(_serials)
        """When torch would have made its record of this block."""

    def split(self, size: int) -> "Block":
        """Keep the low `size` bytes; return the rest."""
        rest = Block(self.pool, self.address + size, self.size - size, self.mapped)
        rest.prev, rest.next = self, self.next
        if self.next:
            self.next.prev = rest
        self.next, self.size = rest, size
        return rest

    def split_off_front(self, size: int) -> "Block":
        """Like `split`, where torch makes the new record for the low part and leaves the old one to the rest."""
        rest = self.split(size)
        self.serial, rest.serial = rest.serial, self.serial
        return rest

    @property
    def whole_segment(self) -> bool:
        return self.prev is None and self.next is None


class Pool:
    """The free blocks of one size class on one stream, ordered by size, then by address or by serial."""

    def __init__(self, small: bool, least_remainder: int, by_serial: bool = False) -> None:
        self.small, self.by_serial = small, by_serial
        self.least_remainder = least_remainder
        """A block is split only if this much of it would be left."""
        self.keys: list[int] = []
        self.blocks: dict[int, Block] = {}
        self.head: Block | None = None
        """With expandable segments, the start of the pool's one address range."""

    def add(self, block: Block) -> None:
        block.key = key = block.size << ADDRESS_BITS | (block.serial if self.by_serial else block.address)
        insort(self.keys, key)
        self.blocks[key] = block

    def remove(self, block: Block) -> None:
        del self.keys[bisect_left(self.keys, block.key)], self.blocks[block.key]

    def take_best_fit(self, size: int) -> Block | None:
        keys = self.keys
        index = bisect_left(keys, size << ADDRESS_BITS)
        return self.blocks.pop(keys.pop(index)) if index < len(keys) else None

    def carve(self, size: int) -> Block | None:
        """Takes the best fit, and leaves here what is worth splitting off, as torch does with its default settings.

        A replay spends most of its time here and in `put_back`, so both spell out what other methods would do.
        """
        keys = self.keys
        index = bisect_left(keys, size << ADDRESS_BITS)
        if index == len(keys):
            return None
        rest = self.blocks.pop(keys.pop(index))
        if rest.size - size < self.least_remainder:
            return rest
        front = Block(self, rest.address, size)
        front.prev, front.next = rest.prev, rest
        if rest.prev:
            rest.prev.next = front
        rest.prev = front
        rest.address += size
        rest.size -= size
        rest.key = key = rest.size << ADDRESS_BITS | (rest.serial if self.by_serial else rest.address)
        insort(keys, key)
        self.blocks[key] = rest
        return front

    def at_least(self, size: int) -> Iterator[Block]:
        start = bisect_left(self.keys, size << ADDRESS_BITS)
        return (self.blocks[self.keys[index]] for index in range(start, len(self.keys)))

    def put_back(self, block: Block) -> Block:
        """Merge a free block with its free neighbours, and keep the result if it is mapped."""
        keys, blocks = self.keys, self.blocks
        before, after, mapped = block.prev, block.next, block.mapped
        if after and after.free and after.mapped == mapped:
            if mapped:
                del keys[bisect_left(keys, after.key)], blocks[after.key]
            block.size += after.size
            after = block.next = after.next
        if before and before.free and before.mapped == mapped:
            if mapped:
                del keys[bisect_left(keys, before.key)], blocks[before.key]
            before.size += block.size
            before.next = after
            before.serial = block.serial  # torch keeps the record of the block that came back.
            block = before
        if after:
            after.prev = block
        if mapped:
            block.key = key = block.size << ADDRESS_BITS | (block.serial if self.by_serial else block.address)
            insort(keys, key)
            blocks[key] = block
        return block
