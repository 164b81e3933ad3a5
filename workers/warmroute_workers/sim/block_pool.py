"""vLLM's pool of KV blocks: who holds each block, and which free one is overwritten next."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Stored(Struct):
    request: Any
    first_block: int
    hashes: Sequence[int]


class Removed(Struct):
    hashes: list[int]


class Cleared(Struct):
    pass


class TierStored(Struct):
    request: Any
    first_block: int
    hashes: Sequence[int]


class TierRemoved(Struct):
    hashes: list[int]


CacheEvent = Stored | Removed | Cleared | TierStored | TierRemoved


class Block(Struct, eq=False, gc=False):
    """A full block with a hash. Blocks without one are interchangeable, so the pool only counts them."""

    hash: int
    holders: int = 1


class BlockPool:
    def __init__(self, usable_blocks: int) -> None:
        self.usable_blocks = usable_blocks
        self._blank_blocks = usable_blocks
        self._evictable: OrderedDict[Block, None] = OrderedDict()
        self._cached: dict[int, Block] = {}
        self._spare_copies: dict[int, list[Block]] = {}
        self._events: list[CacheEvent] = []

    @property
    def free_blocks(self) -> int:
        return self._blank_blocks + len(self._evictable)

    def __contains__(self, block_hash: int) -> bool:
        return block_hash in self._cached

    def match(self, hashes: Sequence[int]) -> list[Block]:
        """The leading blocks that are cached. Changes nothing."""
        blocks = []
        for block in map(self._cached.get, hashes):
            if block is None:
                break
            blocks.append(block)
        return blocks

    def hold(self, blocks: list[Block]) -> None:
        evictable = self._evictable
        for block in blocks:
            if not block.holders:
                del evictable[block]
            block.holders += 1

    def allocate(self, count: int) -> None:
        """Takes blank blocks first, then those freed longest ago."""
        shortfall = count - self._blank_blocks
        self._blank_blocks = max(-shortfall, 0)
        if shortfall > 0:
            self._events.append(Removed([self._evict() for _ in range(shortfall)]))

    def store(self, request: Any, first_block: int, hashes: Sequence[int]) -> list[Block]:
        """Gives hashes to allocated blocks. A recomputed block becomes a second copy, as in vLLM."""
        blocks = list(map(Block, hashes))
        for block in blocks:
            if self._cached.setdefault(block.hash, block) is not block:
                self._spare_copies.setdefault(block.hash, []).append(block)
        self._events.append(Stored(request, first_block, hashes))
        return blocks

    def release(self, blocks: list[Block], blank_blocks: int) -> None:
        """Frees a request's blocks tail first, so that the start of a prompt is the last to go."""
        self._blank_blocks += blank_blocks
        evictable = self._evictable
        for block in reversed(blocks):
            block.holders -= 1
            if not block.holders:
                evictable[block] = None

    def clear(self) -> bool:
        """Forgets every block, unless some are in use."""
        if self.free_blocks < self.usable_blocks:
            return False
        self._blank_blocks = self.usable_blocks
        self._evictable.clear()
        self._cached.clear()
        self._spare_copies.clear()
        self._events.append(Cleared())
        return True

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def _evict(self) -> int:
        block = self._evictable.popitem(last=False)[0]
        spares = self._spare_copies.get(block.hash)
        if spares is None:
            del self._cached[block.hash]
            return block.hash
        if self._cached[block.hash] is block:
            self._cached[block.hash] = spares.pop(0)
        else:
            spares.remove(block)
        if not spares:
            del self._spare_copies[block.hash]
        return block.hash
