"""How many of the pool's blocks one running request needs."""

from bisect import bisect_right
from itertools import repeat

from msgspec import Struct

from warmroute.routing.cache.groups import CacheGroup, CacheLayout


class BlockNeeds(Struct, frozen=True):
    layout: CacheLayout
    max_step_tokens: int

    def peak_blocks(self, tokens: int) -> int:
        """The most that a request of this length, with its reply, holds at once."""
        blocks = self._own_blocks(tokens)
        if self.layout.match_unit_tokens:  # a partial block that it hits is held while it is copied
            blocks += sum(group.kind == "full" for group in self.layout.groups)
        return blocks

    def longest_request_tokens(self, usable_blocks: int) -> int:
        lengths = range(1, usable_blocks * self.layout.block_tokens + 1)
        return bisect_right(lengths, usable_blocks, key=self.peak_blocks)

    def stated_tokens(self, block_count: int, context_tokens: int) -> int:
        """vLLM's `kv_cache_size_tokens`: what the pool would hold if every request had the full context."""
        return block_count * context_tokens // self._own_blocks(context_tokens)

    def _own_blocks(self, tokens: int) -> int:
        return sum(map(self._peak_in, self.layout.groups, repeat(tokens)))

    def _peak_in(self, group: CacheGroup, tokens: int) -> int:
        size, step_tokens = group.block_tokens, self.max_step_tokens
        # It holds the state that a step reads, the one that it writes, and one for a drafter.
        if group.kind == "state":
            return 2 + self.layout.lookahead_tokens
        if group.kind == "window":  # one more, because a window need not begin at a block's edge
            return -(-min(tokens, group.span_tokens - 1 + step_tokens) // size) + 1
        return -(-(min(tokens, group.span_tokens + step_tokens) if group.span_tokens else tokens) // size)
