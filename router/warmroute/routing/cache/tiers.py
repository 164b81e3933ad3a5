"""A worker's slower tiers: how large they are, and how far they hold a prompt's full-attention blocks.

Their events are the truth. History stands in for a tier that sends none, and for blocks that were stored
before this router listened.
"""

from collections.abc import Sequence

from warmroute.routing.cache.offload import CPU, OffloadedBlocks
from warmroute.routing.cache.tier_history import TierHistory


class Tiers:
    """The CPU tier's size is learnt, unless `told_blocks` gives it. All sizes are in blocks."""

    def __init__(self, announced: OffloadedBlocks, device_blocks: int, told_blocks: int) -> None:
        self.announced = announced
        self.history = TierHistory(device_blocks, told_blocks)
        self.is_silent = False  # the worker's events have stopped
        self._device_blocks = device_blocks
        self.told_blocks = told_blocks

    @property
    def exist(self) -> bool:
        return self.announced.has_heard or self.history.capacity_blocks > 0

    @property
    def has_live_events(self) -> bool:
        return self.announced.has_heard and not self.is_silent

    @property
    def cpu_blocks(self) -> int:
        return (self.announced.block_count(CPU) if self.has_live_events else 0) + self.history.block_count

    @property
    def cpu_capacity_blocks(self) -> int:
        """0 without a tier. One that has not yet evicted is taken to be half full."""
        if self.told_blocks:
            return self.told_blocks
        if not self.announced.has_heard:
            return self.history.capacity_blocks
        return self.announced.cpu_capacity_blocks or max(2 * self.announced.block_count(CPU), 1)

    def reach(self, keys: Sequence[int], depth: int, *, with_storage: bool) -> int:
        """Where the blocks end that can be loaded from block `depth` on, or `depth` if there are none."""
        end = max(depth, self.history.match(keys))
        if self.has_live_events:
            end = self.announced.reach(keys, end, with_storage=with_storage)
        return end if end - depth >= self.announced.chunk_blocks else depth

    def note_use(
        self, keys: Sequence[int], device_blocks: int, predicted: int, reported: int | None, now: float
    ) -> None:
        """Notes that a prompt has run.

        `device_blocks` of it were on the GPU. `predicted` and `reported` are its whole hit in blocks, by our
        count and by the worker's.
        """
        history, announced = self.history, self.announced
        unexpected_hit = reported if reported is not None and reported > predicted else 0
        history.is_kept = history.is_kept or unexpected_hit > 0 or announced.has_heard
        if not history.is_kept:
            return
        capacity = self.cpu_capacity_blocks
        if self.has_live_events:
            history.touch(keys, now)
            if unexpected_hit and not announced.count_from(keys[:unexpected_hit], unexpected_hit - 1):
                history.remember(keys[:unexpected_hit], now)
            # History gets the room that events do not account for.
            named = announced.block_count(CPU)
            history.leave_room(capacity - named if self.told_blocks else capacity + self._device_blocks)
            return
        if announced.has_heard:
            history.leave_room(capacity)
        elif reported is not None:
            history.learn(keys, device_blocks, reported)
        history.remember(keys, now)
