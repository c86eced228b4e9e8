"""The allocator's two data structures: a block, and a pool of free blocks."""

from bisect import bisect_left, insort
from collections.abc import Iterator

ADDRESS_BITS = 62


class Block:
    """A stretch of one segment, linked to its neighbours there."""

    __slots__ = ("address", "free", "freed_at", "mapped", "next", "pool", "prev", "requested", "size")

    def __init__(self, pool: "Pool", address: int, size: int, mapped: bool = True) -> None:
        self.pool, self.address, self.size, self.mapped = pool, address, size, mapped
        self.prev: Block | None = None
        self.next: Block | None = None
        self.free = True
        self.requested = self.freed_at = 0

    def split(self, size: int) -> "Block":
        """Keep the low `size` bytes; return the rest."""
        rest = Block(self.pool, self.address + size, self.size - size, self.mapped)
        rest.prev, rest.next = self, self.next
        if self.next:
            self.next.prev = rest
        self.next, self.size = rest, size
        return rest

    def absorb(self, following: "Block") -> None:
        self.size += following.size
        self.next = following.next
        if self.next:
            self.next.prev = self

    @property
    def whole_segment(self) -> bool:
        return self.prev is None and self.next is None


class Pool:
    """The free blocks of one size class on one stream, ordered by size, then by address."""

    def __init__(self, small: bool) -> None:
        self.small = small
        self.keys: list[int] = []
        self.blocks: dict[int, Block] = {}
        self.head: Block | None = None
        """With expandable segments, the start of the pool's one address range."""

    def add(self, block: Block) -> None:
        key = block.size << ADDRESS_BITS | block.address
        insort(self.keys, key)
        self.blocks[key] = block

    def remove(self, block: Block) -> None:
        key = block.size << ADDRESS_BITS | block.address
        del self.keys[bisect_left(self.keys, key)], self.blocks[key]

    def take_best_fit(self, size: int) -> Block | None:
        keys = self.keys
        index = bisect_left(keys, size << ADDRESS_BITS)
        return self.blocks.pop(keys.pop(index)) if index < len(keys) else None

    def at_least(self, size: int) -> Iterator[Block]:
        start = bisect_left(self.keys, size << ADDRESS_BITS)
        return (self.blocks[self.keys[index]] for index in range(start, len(self.keys)))

    def put_back(self, block: Block) -> Block:
        """Merge a free block with its free neighbours, and keep the result if it is mapped."""
        before, after, mapped = block.prev, block.next, block.mapped
        if after and after.free and after.mapped == mapped:
            if mapped:
                self.remove(after)
            block.absorb(after)
        if before and before.free and before.mapped == mapped:
            if mapped:
                self.remove(before)
            before.absorb(block)
            block = before
        if mapped:
            self.add(block)
        return block
