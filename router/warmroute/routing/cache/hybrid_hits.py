"""Applies the hit rule to one prompt and one mirror of a cache, on the GPU and in its tiers."""

from collections.abc import Callable, Sequence

from warmroute.routing.cache.block_tree import Handle
from warmroute.routing.cache.checkpoints import ExpectedCheckpoints, HandleAt
from warmroute.routing.cache.event_reader import EventReader
from warmroute.routing.cache.groups import Holds
from warmroute.routing.cache.keys import Prefix
from warmroute.routing.cache.layout_reader import LayoutReader


class HybridLookup:
    """One prompt in a cache that has several groups, or a drafter that drops a block.

    Each result is a pair: the hit, and how far full attention alone would reach. `are_events_due` says that
    the events of the request that ended last are still coming, and `is_on_history` that none come at all.
    """

    def __init__(
        self,
        prefix: Prefix,
        layouts: LayoutReader,
        mirror: EventReader,
        expected: ExpectedCheckpoints,
        *,
        are_events_due: bool,
        is_on_history: bool,
    ) -> None:
        self._prefix = prefix
        self._layout = layout = layouts.layout
        self._numbers = layouts.numbers
        self._mirror = mirror
        self._expected = expected
        self._are_events_due = are_events_due
        self._is_on_history = is_on_history
        self._keys = prefix.keys(layout.block_tokens, layout.lookahead_tokens)
        self._limit_tokens = layout.reusable_tokens(prefix.token_count)
        if layout.drops_last_block and layout.is_hybrid:  # the block that it drops may hold the last token
            self._limit_tokens = prefix.token_count - prefix.token_count % layout.step_tokens

    def on_device(self, matched_blocks: int) -> tuple[int, int]:
        handles = self._mirror.tree.handles_along(self._keys)
        handle_at = self._mirror.inner_blocks.finder(self._prefix, self._layout, handles)
        copies = [self._mirror.checkpoints.copies[number] for number in self._numbers]
        sizes = [group.block_tokens for group in self._layout.groups]
        return self._apply_rule(
            matched_blocks, 0, handle_at, lambda group, end: handle_at(end, sizes[group]) in copies[group]
        )

    def in_tier(self, start_tokens: int, end_blocks: int, *, with_storage: bool) -> tuple[int, int]:
        """For a worker that has the prompt up to `start_tokens`, and finds its blocks up to `end_blocks`."""
        layout, offloaded, numbers = self._layout, self._mirror.offloaded, self._numbers
        start_blocks = start_tokens // layout.block_tokens
        handles: list[Handle | None] = [None] * start_blocks
        handles += offloaded.handles_of(self._keys[start_blocks : end_blocks + 1])
        handle_at = self._mirror.inner_blocks.finder(self._prefix, layout, handles)

        def holds(group: int, end: int) -> bool:
            size = layout.groups[group].block_tokens
            if offloaded.chunk_blocks > 1:  # a chunk is named by its last block
                end += -end % (size * offloaded.chunk_blocks)
            return end <= start_blocks * layout.block_tokens or offloaded.has_checkpoint(
                numbers[group], handle_at(end, size), with_storage=with_storage
            )

        return self._apply_rule(end_blocks, start_tokens, handle_at, holds, in_tier=True)

    def checkpoint_keys(self, positions: Sequence[int]) -> list[int]:
        return [key for key in map(self._key_at, positions) if key is not None]

    def _apply_rule(
        self, blocks: int, least_tokens: int, handle_at: HandleAt, holds: Holds, *, in_tier: bool = False
    ) -> tuple[int, int]:
        layout = self._layout
        size, step = layout.block_tokens, layout.step_tokens
        full_tokens = min(blocks * size, self._limit_tokens)
        # A partial block can add up to a block less one unit.
        longest = min(full_tokens + max(size - step, 0), self._limit_tokens)
        if layout.full_group is not None:
            partial_ends = range(longest, full_tokens, -step)
            full_tokens = next((end for end in partial_ends if holds(layout.full_group, end)), full_tokens)
        hit_tokens = layout.hit_tokens(full_tokens, holds, least_tokens)
        if layout.is_hybrid:
            positions = range(longest - longest % step - step * layout.drops_last_block, hit_tokens, -step)
            hit_tokens = next(filter(self._is_expected(handle_at, in_tier), positions), hit_tokens)
        return hit_tokens, max(full_tokens - full_tokens % step, hit_tokens)

    def _is_expected(self, handle_at: HandleAt, in_tier: bool) -> Callable[[int], bool]:
        """A test for a checkpoint that our own requests leave, and that events could not have shown yet."""
        layout, expected = self._layout, self._expected
        size = layout.block_tokens

        def is_expected(position: int) -> bool:
            key = self._key_at(position)
            if key in expected.open:
                return not in_tier
            if key not in expected.past:
                return False
            is_latest = not in_tier and key in expected.latest
            if is_latest and (self._are_events_due or handle_at(position, size) is None):
                return True
            # Events cannot speak of a checkpoint whose blocks were stored before this router listened.
            needed = [ends for group in layout.other_groups.values() if (ends := group.needed_ends(position))]
            boundaries = {end - end % size for ends in needed for end in (ends[0], ends[-1])} - {0}
            if in_tier:
                boundaries = {position - position % size} - {0}
            return self._is_on_history or any(handle_at(end, size) is None for end in boundaries)

        return is_expected

    def _key_at(self, position: int) -> int | None:
        layout = self._layout
        size = layout.step_tokens if position % layout.block_tokens else layout.block_tokens
        keys = self._prefix.keys(size, layout.lookahead_tokens)
        return keys[position // size - 1] if 0 < position // size <= len(keys) else None
