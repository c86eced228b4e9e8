"""The allocator with expandable_segments: one address range for each pool, mapped page by page."""

from fitcheck.replay.allocator import MIN_BLOCK, SMALL_SEGMENT, Allocator, round_up
from fitcheck.replay.blocks import Block, Pool

_RANGE_BYTES = 1 << 54


class ExpandableAllocator(Allocator):
    def empty_cache(self) -> None:
        """Unmap the pages that lie entirely inside a free block."""
        for pool in self.pools.values():
            page = self._page(pool)
            for block in list(pool.at_least(0)):
                assert pool.head
                offset = block.address - pool.head.address
                start, end = round_up(offset, page), (offset + block.size) // page * page
                if start >= end:
                    continue
                pool.remove(block)
                if start > offset:
                    before, block = block, block.split_off_front(start - offset)
                    pool.add(before)
                if block.size > end - start:
                    pool.add(block.split(end - start))
                block.mapped = False
                self.reserved -= block.size
                if pool.put_back(block).whole_segment:  # Nothing is mapped, so the address range goes too.
                    pool.head = None

    def _page(self, pool: Pool) -> int:
        return SMALL_SEGMENT if pool.small else self.conf.large_segment_bytes

    def _splits(self, block: Block, size: int) -> bool:
        return block.size - size >= MIN_BLOCK

    def _cached(self, pool: Pool, size: int) -> Block | None:
        """Best fit, where a block that can grow counts with the unmapped space after it."""
        best = None
        for block in pool.at_least(size):
            if best and _reach(block) >= _reach(best):
                break
            best = block
        if best is None or (best.size >= self.conf.max_split_bytes and not self._may_take_oversize(best, size)):
            return None
        pool.remove(best)
        return best

    def _grow(self, pool: Pool, size: int) -> Block | None:
        """Map the missing pages at the first gap where free and unmapped space add up."""
        pool.head = pool.head or Block(pool, self._address(_RANGE_BYTES), _RANGE_BYTES, mapped=False)
        block = _first_gap(pool.head, size)
        if block is None:
            return None
        while not block.mapped or block.size < size:
            gap = block.next if block.mapped else block
            assert gap
            pages = min(gap.size, round_up(size - (block.size if block.mapped else 0), self._page(pool)))
            if self.reserved + pages > self.limit_bytes:
                return None
            if pages < gap.size:
                gap.split(pages)
            gap.mapped = True
            self.reserved += pages
            block = pool.put_back(gap)
        pool.remove(block)
        return block

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        return False

    def _collect_garbage(self) -> None:
        """The collector passes expandable segments by."""


def _reach(block: Block) -> int:
    return block.size + (block.next.size if block.next and not block.next.mapped else 0)


def _first_gap(head: Block, size: int) -> Block | None:
    block: Block | None = head
    while block:
        if not block.mapped:
            start = block.prev if block.prev and block.prev.free else block
            room, cursor = 0, start
            while cursor.free:
                room += cursor.size
                if room >= size:
                    return start
                if cursor.next is None:
                    break
                cursor = cursor.next
        block = block.next
    return None
