"""A model of a CPU tier that no event describes, from the prompts that we sent and the hits in replies."""

from collections.abc import Sequence

from warmroute.routing.cache.block_tree import ASSUMED, BlockTree, Run

# Prompts are remembered this far beyond the believed size, so that a hit on one shows a larger tier.
_MARGIN = 4


class TierHistory:
    """Assumes that the tier takes every prompt, and evicts the least recently used one, last block first."""

    def __init__(self, device_blocks: int, capacity_blocks: int) -> None:
        self.capacity_blocks = capacity_blocks  # 0 while nothing shows a tier
        self.is_kept = capacity_blocks > 0  # prompts are recorded only once there is a sign of a tier
        self._is_told = capacity_blocks > 0
        self._device_blocks = device_blocks
        self.clear()

    def clear(self) -> None:
        self._tree = BlockTree()
        self._doomed: dict[Run, int] | None = None

    @property
    def block_count(self) -> int:
        return min(len(self._tree), self.capacity_blocks)

    def match(self, keys: Sequence[int]) -> int:
        if not self.capacity_blocks:
            return 0
        if self._doomed is None:
            self._doomed = self._tree.doomed(len(self._tree) - self.capacity_blocks)
        return self._tree.match(keys, self._doomed)

    def touch(self, keys: Sequence[int], now: float) -> None:
        self._tree.touch(keys, now)
        self._doomed = None

    def remember(self, keys: Sequence[int], now: float) -> None:
        self._tree.assume(keys, ASSUMED, now)
        self._tree.shrink_to(_MARGIN * max(self.capacity_blocks, self._device_blocks))
        self._doomed = None

    def leave_room(self, block_count: int) -> None:
        """Sets how many blocks history may claim, in a tier whose events account for the others."""
        self.capacity_blocks = max(block_count, 0)
        self._doomed = None

    def learn(self, keys: Sequence[int], device_blocks: int, hit_blocks: int) -> None:
        """Adjusts the tier's size to a reply's hit. Call it before `remember`.

        A block that was found shows that the tier holds at least all that was used after it. A block that was
        lost shows that it holds no more than that.
        """
        known = self._tree.match(keys, {})
        if self._is_told or known <= device_blocks + 1:
            return
        if (found := min(hit_blocks, known)) > device_blocks:
            needed = self._tree.blocks_outliving(keys, found - 1) + 1
            if needed > self._device_blocks:
                self.capacity_blocks = max(self.capacity_blocks, needed)
        # A hit that is one block short proves nothing, because the last token is always computed.
        if hit_blocks < known - 1:
            most = self._tree.blocks_outliving(keys, known - 1 if hit_blocks <= device_blocks else hit_blocks)
            self.capacity_blocks = min(self.capacity_blocks, most) if most > self._device_blocks else 0
