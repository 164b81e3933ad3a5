"""vLLM's pool of KV blocks: who holds each block, and which free one is overwritten next.

All cache groups take their blocks from this one pool. A prefix has the same hash in each of them.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby, repeat, takewhile
from operator import attrgetter
from typing import Any

from msgspec import Struct


class Stored(Struct):
    """Consecutive blocks of one group. For a partial block, `first_block` counts hashes, and not whole
    blocks.
    """

    request: Any
    first_block: int
    hashes: Sequence[int]
    group: int = 0
    is_partial: bool = False
    skipped_blocks: Sequence[int] = ()  # the numbers of those that were not kept, and so have no hash here

    @property
    def kept_blocks(self) -> Sequence[int]:
        """The number of the block that each hash names."""
        span = range(self.first_block, self.first_block + len(self.hashes) + len(self.skipped_blocks))
        return sorted(set(span).difference(self.skipped_blocks)) if self.skipped_blocks else span


class Removed(Struct):
    hashes: list[int]
    group: int = 0


class Cleared(Struct):
    pass


class TierStored(Struct):
    request: Any
    first_block: int
    hashes: Sequence[int]
    group: int = 0
    is_partial: bool = False


class TierRemoved(Struct):
    hashes: list[int]
    group: int = 0


CacheEvent = Stored | Removed | Cleared | TierStored | TierRemoved


class Block(Struct, eq=False, gc=False):
    """A block with a hash. Blocks without one are interchangeable, so the pool only counts them."""

    hash: int
    group: int
    holders: int = 1
    # If a prompt ended inside this block, the hash of that part, by which the block can be found too.
    partial_hash: int | None = None


class BlockPool:
    def __init__(self, usable_blocks: int, group_count: int = 1) -> None:
        self.usable_blocks = usable_blocks
        self._blank_blocks = usable_blocks
        self._evictable: OrderedDict[Block, None] = OrderedDict()
        self._stale: OrderedDict[Block, None] = OrderedDict()  # evicted before all others
        self._cached: list[dict[int, Block]] = [{} for _ in range(group_count)]
        self._spare_copies: list[dict[int, list[Block]]] = [{} for _ in range(group_count)]
        self._events: list[CacheEvent] = []

    @property
    def free_blocks(self) -> int:
        return self._blank_blocks + len(self._evictable) + len(self._stale)

    def find(self, group: int, block_hash: int) -> Block | None:
        return self._cached[group].get(block_hash)

    def match(self, hashes: Sequence[int], group: int = 0) -> list[Block]:
        """The leading blocks that are cached. Changes nothing."""
        return list(takewhile(bool, map(self._cached[group].get, hashes)))  # type: ignore[arg-type]

    def hold(self, blocks: list[Block]) -> None:
        evictable, stale = self._evictable, self._stale
        for block in blocks:
            if not block.holders:
                del (stale if stale and block in stale else evictable)[block]
            block.holders += 1

    def allocate(self, count: int) -> None:
        """Takes blank blocks first, then stale ones, then those freed longest ago."""
        shortfall = count - self._blank_blocks
        self._blank_blocks = max(-shortfall, 0)
        if shortfall > 0:
            evicted = [(self._stale or self._evictable).popitem(last=False)[0] for _ in range(shortfall)]
            for group, blocks in groupby(evicted, attrgetter("group")):
                self.remove_hashes(group, list(blocks))

    def store(self, event: Stored) -> list[Block]:
        """Gives hashes to allocated blocks. A recomputed block becomes a second copy, as in vLLM."""
        blocks = list(map(Block, event.hashes, repeat(event.group)))
        cached, spare_copies = self._cached[event.group], self._spare_copies[event.group]
        for block in blocks:
            if cached.setdefault(block.hash, block) is not block:
                spare_copies.setdefault(block.hash, []).append(block)
        self._events.append(event)
        return blocks

    def store_inside(self, block: Block, event: Stored) -> None:
        """Lets a whole block also serve as the event's partial one."""
        [block.partial_hash] = [partial_hash] = event.hashes
        if self._cached[block.group].setdefault(partial_hash, block) is not block:
            self._spare_copies[block.group].setdefault(partial_hash, []).append(block)
        self._events.append(event)

    def remove_hashes(self, group: int, blocks: list[Block]) -> None:
        """Takes blocks out of the cache, and announces that. One that a request still holds becomes blank."""
        cached, spare_copies, hashes = self._cached[group], self._spare_copies[group], []
        for block in blocks:
            if block.hash in spare_copies:
                self._remove_copy(block, block.hash)
            else:
                del cached[block.hash]
            hashes.append(block.hash)
            if block.partial_hash is not None:
                self._remove_copy(block, block.partial_hash)
                hashes.append(block.partial_hash)
        self._events.append(Removed(hashes, group))

    def release(self, blocks: list[Block], blank_blocks: int = 0) -> None:
        """Frees a request's blocks tail first, so that the start of a prompt is the last to go."""
        self._blank_blocks += blank_blocks
        evictable = self._evictable
        for block in reversed(blocks):
            block.holders -= 1
            if not block.holders:
                evictable[block] = None

    def mark_stale(self, group: int, block_hash: int) -> None:
        block = self.find(group, block_hash)
        if block is not None and not block.holders:
            del (self._stale if block in self._stale else self._evictable)[block]
            self._stale[block] = None

    def clear(self) -> bool:
        """Forgets every block, unless some are in use."""
        if self.free_blocks < self.usable_blocks:
            return False
        self._blank_blocks = self.usable_blocks
        self._evictable, self._stale = OrderedDict(), OrderedDict()
        self._cached = [{} for _ in self._cached]
        self._spare_copies = [{} for _ in self._cached]
        self._events.append(Cleared())
        return True

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def _remove_copy(self, block: Block, block_hash: int) -> None:
        cached, spare_copies = self._cached[block.group], self._spare_copies[block.group]
        copies = [cached.pop(block_hash), *spare_copies.pop(block_hash, ())]
        copies.remove(block)
        if copies:
            cached[block_hash] = copies.pop(0)
        if copies:
            spare_copies[block_hash] = copies
