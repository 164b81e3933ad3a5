"""vLLM's KV tier in host memory: every prompt is copied there, and the least recently used block goes."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from warmroute_workers.sim.block_pool import CacheEvent, TierRemoved, TierStored


class CpuTier:
    def __init__(self, capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._events: list[CacheEvent] = []

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def __contains__(self, block_hash: int) -> bool:
        return block_hash in self._blocks

    def count(self, hashes: Sequence[int]) -> int:
        """How many of the leading blocks are here. Changes nothing."""
        return len(list(takewhile(self._blocks.__contains__, hashes)))

    def store(self, request: Any, first_block: int, hashes: Sequence[int]) -> None:
        blocks, hashes = self._blocks, hashes[: self.capacity_blocks]
        stored, start = [], 0
        for is_held, group in groupby(map(blocks.__contains__, hashes)):
            end = start + len(list(group))
            if not is_held:
                stored.append(TierStored(request, first_block + start, hashes[start:end]))
            start = end
        for event in stored:
            blocks.update(dict.fromkeys(event.hashes))
        self.touch(hashes)
        if (excess := len(blocks) - self.capacity_blocks) > 0:
            self._events.append(TierRemoved([blocks.popitem(last=False)[0] for _ in range(excess)]))
        self._events += stored

    def touch(self, hashes: Sequence[int]) -> None:
        """Tail first, so that the start of a prompt is the last to go."""
        blocks = self._blocks
        for block_hash in filter(blocks.__contains__, reversed(hashes)):
            blocks.move_to_end(block_hash)

    def clear(self) -> None:
        """As in vLLM, no event says so."""
        self._blocks.clear()

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events
