"""Applies the hit rule to one prompt and one mirror of a cache, on the GPU and in its tiers."""

from collections.abc import Container, Iterable, Iterator, Sequence
from heapq import merge
from itertools import compress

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
        self._block_keys = prefix.keys(layout.block_tokens, layout.lookahead_tokens)
        self._step_keys = prefix.keys(layout.step_tokens, layout.lookahead_tokens)
        self._limit_tokens = layout.reusable_tokens(prefix.token_count)
        if layout.drops_last_block and layout.is_hybrid:  # the block that it drops may hold the last token
            self._limit_tokens = prefix.token_count - prefix.token_count % layout.step_tokens

    def on_device(self, matched_blocks: int) -> tuple[int, int]:
        layout, handles = self._layout, self._mirror.tree.handles_along(self._block_keys)
        handle_at = self._mirror.inner_blocks.finder(self._prefix, layout, handles, self._may_guess)
        copies = [self._mirror.checkpoints.copies[number] for number in self._numbers]
        sizes = [group.block_tokens for group in layout.groups]

        def holds(group: int, end: int) -> bool:
            return handle_at(end, sizes[group]) in copies[group]

        full_tokens, longest = self._full_attention(matched_blocks, holds)
        positions = self._positions_with_checkpoint(full_tokens, handles, copies)
        hit_tokens = layout.hit_tokens(full_tokens, holds, positions=positions)
        hit_tokens = self._with_expected(hit_tokens, longest, handle_at, in_tier=False)
        return hit_tokens, max(full_tokens, hit_tokens)

    def in_tier(self, start_tokens: int, end_blocks: int, *, with_storage: bool) -> tuple[int, int]:
        """For a worker that has the prompt up to `start_tokens`, and finds its blocks up to `end_blocks`."""
        handle_at, holds = self._tier(start_tokens, end_blocks, with_storage)
        full_tokens, longest = self._full_attention(end_blocks, holds)
        hit_tokens = self._layout.hit_tokens(full_tokens, holds, start_tokens)
        hit_tokens = self._with_expected(hit_tokens, longest, handle_at, in_tier=True)
        return hit_tokens, max(full_tokens, hit_tokens)

    def in_whole_blocks(self, start_tokens: int, end_blocks: int) -> int:
        """The hit in the CPU tier if partial blocks are left aside."""
        size, (_, holds) = self._layout.block_tokens, self._tier(start_tokens, end_blocks, False)
        end = end_blocks * size
        return self._layout.hit_tokens(end, holds, start_tokens, positions=range(end, start_tokens, -size))

    def checkpoint_keys(self, positions: Iterable[int]) -> list[int]:
        counts = [position // self._layout.step_tokens for position in positions]
        return [self._step_keys[count - 1] for count in counts if 0 < count <= len(self._step_keys)]

    def _tier(self, start_tokens: int, end_blocks: int, with_storage: bool) -> tuple[HandleAt, Holds]:
        layout, offloaded, numbers = self._layout, self._mirror.offloaded, self._numbers
        start_blocks = start_tokens // layout.block_tokens
        handles: list[Handle | None] = [None] * start_blocks
        handles += offloaded.handles_of(self._block_keys[start_blocks : end_blocks + 1])
        handle_at = self._mirror.inner_blocks.finder(self._prefix, layout, handles, self._may_guess)

        def holds(group: int, end: int) -> bool:
            size = layout.groups[group].block_tokens
            if offloaded.chunk_blocks > 1:  # a chunk is named by its last block
                end += -end % (size * offloaded.chunk_blocks)
            return end <= start_blocks * layout.block_tokens or offloaded.has_checkpoint(
                numbers[group], handle_at(end, size), with_storage=with_storage
            )

        return handle_at, holds

    def _may_guess(self, position: int) -> bool:
        """Whether a partial block at `position` may be taken for this prompt's by its last tokens alone.

        Another prompt may end in the same tokens. So they count only where a replica's request has left a
        checkpoint, or in a block that no request we know of has reached, as after a restart of the router.
        """
        size, step = self._layout.block_tokens, self._layout.step_tokens
        start = position - position % size
        known = list(_ends_in(self._expected.past, self._step_keys, step, max(start - step, 0), start + size))
        return position in known or (start > 0 and not known)

    def _full_attention(self, blocks: int, holds: Holds) -> tuple[int, int]:
        """How far full attention reaches with `blocks` whole blocks and a cached partial one after them.

        The second result is how far it would reach if the longest possible partial block were cached.
        """
        layout = self._layout
        size, step = layout.block_tokens, layout.step_tokens
        whole_end = min(blocks * size // step * step, self._limit_tokens)
        longest = min(whole_end + max(size - step, 0), self._limit_tokens)
        ends = range(longest, whole_end, -step)
        return next((end for end in ends if holds(layout.full_group or 0, end)), whole_end), longest

    def _positions_with_checkpoint(
        self, full_tokens: int, handles: Sequence[Handle | None], copies: Sequence[Container[Handle | None]]
    ) -> Iterable[int] | None:
        """The positions worth testing for a hit, the last one first, or None if all must be tested.

        A state or window group needs the block that ends at the hit, which rules most positions out at once.
        """
        layout, partial_keys = self._layout, self._mirror.inner_blocks.partial_keys
        numbers = [
            number for number, group in layout.other_groups.items() if group.kind in ("state", "window")
        ]
        if not numbers or partial_keys is None:
            return None
        whole = _ends_in(copies[numbers[0]], handles, layout.block_tokens, 0, full_tokens)
        if not layout.match_unit_tokens:
            return whole
        return merge(
            whole, _ends_in(partial_keys, self._step_keys, layout.step_tokens, 0, full_tokens), reverse=True
        )

    def _with_expected(self, hit_tokens: int, longest: int, handle_at: HandleAt, *, in_tier: bool) -> int:
        """Extends a hit to a checkpoint that our own requests leave, and that events cannot have shown."""
        layout, expected = self._layout, self._expected
        step = layout.step_tokens
        longest -= step * layout.drops_last_block
        if not in_tier:
            hit_tokens = next(_ends_in(expected.open, self._step_keys, step, hit_tokens, longest), hit_tokens)
        for position in _ends_in(expected.past, self._step_keys, step, hit_tokens, longest):
            if self._is_on_history or self._is_unannounced(position, handle_at, in_tier):
                return position
        return hit_tokens

    def _is_unannounced(self, position: int, handle_at: HandleAt, in_tier: bool) -> bool:
        """Whether the events of a past checkpoint are still coming, or came before this router listened."""
        size, ends = self._layout.block_tokens, {position}
        if not in_tier:
            is_latest = self._step_keys[position // self._layout.step_tokens - 1] in self._expected.latest
            if is_latest and (self._are_events_due or handle_at(position, size) is None):
                return True
            groups = self._layout.other_groups.values()
            ends.update(end for group in groups for end in group.needed_ends(position)[-1:])
        return any(handle_at(end - end % size, size) is None for end in ends if end >= size)


def _ends_in(
    table: Container[object], names: Sequence[object], block_tokens: int, after: int, up_to: int
) -> Iterator[int]:
    """Where the blocks end whose names are in the table, the last one first."""
    first, stop = after // block_tokens, max(min(up_to // block_tokens, len(names)), 0)
    ends = range(stop * block_tokens, first * block_tokens, -block_tokens)
    return compress(ends, map(table.__contains__, reversed(names[first:stop])))
