"""vLLM's KV tier in host memory. It gets every prompt, and evicts the least recently used block."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby, takewhile

from warmroute_workers.sim.block_pool import CacheEvent, TierRemoved, TierStored

_HASH_BITS = 64


class CpuTier:
    """All cache groups share its capacity."""

    def __init__(self, capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._events: list[CacheEvent] = []

    @property
    def fill(self) -> float:
        return len(self._blocks) / self.capacity_blocks

    def count(self, hashes: Sequence[int], group: int = 0) -> int:
        """How many of the leading blocks are here. Changes nothing."""
        return len(list(takewhile(self._blocks.__contains__, _keys(group, hashes))))

    def store(self, run: TierStored) -> None:
        """Announces only those of the run's blocks that were not here."""
        blocks, keys = self._blocks, _keys(run.group, run.hashes[: self.capacity_blocks])
        stored, start = [], 0
        for is_held, alike in groupby(map(blocks.__contains__, keys)):
            end = start + len(list(alike))
            if not is_held:
                first, hashes = run.first_block + start, run.hashes[start:end]
                stored.append(TierStored(run.request, first, hashes, run.group, run.is_partial))
            start = end
        for event in stored:
            blocks.update(dict.fromkeys(_keys(run.group, event.hashes)))
        self.touch(run)
        if (excess := len(blocks) - self.capacity_blocks) > 0:
            self._announce_removal([blocks.popitem(last=False)[0] for _ in range(excess)])
        self._events += stored

    def touch(self, run: TierStored) -> None:
        """Marks blocks as used, the last one first, so that the start of a prompt is evicted last."""
        blocks = self._blocks
        for key in filter(blocks.__contains__, reversed(_keys(run.group, run.hashes))):
            blocks.move_to_end(key)

    def clear(self) -> None:
        """Empties the tier. As in vLLM, no event announces that."""
        self._blocks.clear()

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def _announce_removal(self, keys: list[int]) -> None:
        if not max(keys) >> _HASH_BITS:
            self._events.append(TierRemoved(keys))
            return
        for group, alike in groupby(keys, lambda key: key >> _HASH_BITS):
            self._events.append(TierRemoved([key % (1 << _HASH_BITS) for key in alike], group))


def _keys(group: int, hashes: Sequence[int]) -> Sequence[int]:
    """The group's number goes above the hash, so that a plain model's hashes serve as they are."""
    return [group << _HASH_BITS | each for each in hashes] if group else hashes
