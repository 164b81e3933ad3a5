"""Blocks in a worker's slower tiers: host memory and storage."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from warmroute.routing.cache.block_tree import Handle


class OffloadedBlocks:
    """Flat tables, since tiers announce blocks in any order and often without a parent."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._tiers: dict[str, OrderedDict[Handle, int]] = {}
        self._tier_counts: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._tier_counts)

    def count_from(self, keys: Sequence[int], depth: int) -> int:
        """How many consecutive blocks of a prompt are here, from block `depth` on."""
        held = self._tier_counts
        if depth >= len(keys) or keys[depth] not in held:
            return 0
        return len(list(takewhile(held.__contains__, keys[depth:])))

    def key_of(self, handle: Handle) -> int | None:
        return next((tier[handle] for tier in self._tiers.values() if handle in tier), None)

    def store(self, medium: str, blocks: Iterable[tuple[Handle, int]]) -> None:
        tier = self._tiers.setdefault(medium, OrderedDict())
        for handle, key in blocks:
            if handle not in tier:
                tier[handle] = key
                self._tier_counts[key] = self._tier_counts.get(key, 0) + 1
        while len(tier) > self._max_blocks:
            self.remove(medium, [next(iter(tier))])

    def remove(self, medium: str, handles: Iterable[Handle]) -> None:
        tier = self._tiers.get(medium)
        for handle in handles:
            key = tier.pop(handle, None) if tier else None
            if key is not None and (left := self._tier_counts.pop(key) - 1):
                self._tier_counts[key] = left
