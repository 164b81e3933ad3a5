"""The groups of a KV cache, and the one rule for how much of a prompt they can serve.

A model's layers are divided into cache groups, which take their blocks from one pool. A full-attention
group keeps every block of a prompt. The other kinds keep only a checkpoint here and there, which is what
they need to resume at one position:

    full     [][][][][][][][][][][][]      every block
    window               [][]    [][]      the blocks of the window before the position
    chunked              [][][][][][]      the blocks from the start of the position's chunk
    state                  []      []      the recurrent state at the position

A hit is the longest prefix that every group can serve. That is not the least of each group's own best,
because a later checkpoint cannot stand in for an earlier one. A plain model is the case of one full group.

Positions are counted in tokens, and a block is named by the position at which it ends.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from math import lcm
from typing import Literal

from msgspec import Struct

GroupKind = Literal["full", "window", "chunked", "state"]
# Whether the group with this number has the prompt's block that ends at this position.
Holds = Callable[[int, int], bool]


class CacheGroup(Struct, frozen=True, omit_defaults=True):
    kind: GroupKind
    block_tokens: int
    span_tokens: int = 0  # the length of its window, or of its chunks

    def needed_ends(self, position: int) -> range:
        """The blocks that it needs in order to resume at `position`, the last one first."""
        size = self.block_tokens
        if self.kind == "state":
            return range(position, max(position - 1, 0), -1)
        # Full attention's blocks are evicted from the end, so if the last one is cached, all are.
        if self.kind == "full":
            position -= position % size
            start = position - size
        elif self.kind == "window":
            start = position - -(-(self.span_tokens - 1) // size) * size
        else:
            start = position - position % self.span_tokens
        return range(position, max(start, 0), -size)


class CacheLayout(Struct, frozen=True, omit_defaults=True, dict=True):
    """A worker's cache groups, in the order of the numbers that its events give them."""

    groups: tuple[CacheGroup, ...]
    # vLLM's --prefix-match-unit: state and full groups also keep a partial block, up to a multiple of this.
    match_unit_tokens: int = 0
    # A drafter (EAGLE, MTP) reads ahead. From vLLM 0.33, a block's hash covers this many tokens after it.
    lookahead_tokens: int = 0
    # Before 0.33, a worker with a drafter computes the last block that it finds again.
    drops_last_block: bool = False

    @classmethod
    def plain(cls, block_tokens: int) -> "CacheLayout":
        return cls((CacheGroup("full", block_tokens),))

    @cached_property
    def is_hybrid(self) -> bool:
        return bool(self.other_groups)

    @cached_property
    def full_group(self) -> int | None:
        """The number of the first full-attention group, whose blocks give the others their positions."""
        return next((number for number, group in enumerate(self.groups) if group.kind == "full"), None)

    @cached_property
    def other_groups(self) -> dict[int, CacheGroup]:
        return {number: group for number, group in enumerate(self.groups) if number != self.full_group}

    @cached_property
    def block_tokens(self) -> int:
        return self.groups[self.full_group or 0].block_tokens

    @cached_property
    def boundary_tokens(self) -> int:
        """The blocks of all groups end together at each multiple of this."""
        return lcm(*(group.block_tokens for group in self.groups))

    @cached_property
    def step_tokens(self) -> int:
        """Each hit is a multiple of this."""
        return self.match_unit_tokens or self.boundary_tokens

    def reusable_tokens(self, prompt_tokens: int) -> int:
        """The longest hit that a prompt can have: its last token is always computed."""
        return max(prompt_tokens - max(self.lookahead_tokens, 1), 0) // self.step_tokens * self.step_tokens

    def hit_tokens(
        self, full_tokens: int, holds: Holds, least_tokens: int = 0, positions: Iterable[int] | None = None
    ) -> int:
        """The hit rule. `full_tokens` is how far the first full group matches, within `reusable_tokens`.

        The result is `least_tokens` if no longer prefix can be served. A caller that can rule most positions
        out gives the other `positions`, the last one first.
        """
        step = self.step_tokens
        longest = full_tokens - full_tokens % step - step * self.drops_last_block
        for position in range(longest, least_tokens, -step) if positions is None else positions:
            if position > longest or position % step:
                continue
            for number, group in self.other_groups.items():
                if not self._serves(number, group, position, holds):
                    break
            else:
                return position
        return least_tokens

    def checkpoint_positions(self, prompt_tokens: int) -> set[int]:
        """Where computing a prompt leaves checkpoints by default: at its last boundary, and its last unit."""
        end = self.reusable_tokens(prompt_tokens)
        sizes = self.boundary_tokens, self.step_tokens
        return {max(end - end % size - size * self.drops_last_block, 0) for size in sizes} - {0}

    @cached_property
    def tokens_per_pool_block(self) -> float:
        """How much of a long prompt one block of the pool holds, if checkpoints are left aside."""
        sizes = [group.block_tokens for group in self.groups if group.kind == "full"]
        return 1 / sum(1 / size for size in sizes) if len(sizes) > 1 else self.block_tokens

    def checkpoint_tokens(self, hit_tokens: int, prompt_tokens: int, output_tokens: int) -> int:
        """The memory that a turn uses beyond its full-attention blocks, as the tokens that would fill it.

        A turn renews the checkpoint that it hits, and adds its own. Until they are evicted in their turn,
        they all take room from other conversations.
        """
        positions = self.checkpoint_positions(prompt_tokens) | {hit_tokens}
        reply_end = prompt_tokens + output_tokens
        blocks = 0
        for group in self.other_groups.values():
            if group.kind == "state":  # a running request has a state, however short it is
                ends = positions | {reply_end - reply_end % self.boundary_tokens}
                blocks += max(sum(end > 0 for end in ends), 1)
            elif group.kind == "window":
                blocks += len({end for position in positions for end in group.needed_ends(position)})
            elif group.kind == "chunked":  # it keeps all that it computes
                blocks += (reply_end - hit_tokens + hit_tokens % group.span_tokens) // group.block_tokens
        return int(blocks * self.tokens_per_pool_block)

    def _serves(self, number: int, group: CacheGroup, position: int, holds: Holds) -> bool:
        needs_next = self.drops_last_block and group.kind == "window"
        if needs_next and not holds(number, position + group.block_tokens):
            return False
        return all(holds(number, end) for end in group.needed_ends(position))
