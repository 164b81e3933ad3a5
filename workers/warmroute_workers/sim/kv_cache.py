"""The simulated engine's KV cache: the groups' one pool on the GPU, and the CPU tier behind it.

It keeps what vLLM 0.36 keeps by default. Window and state groups cache a checkpoint at a prompt's last
boundary, and at a junction, which is where full attention matched further than the hit.
"""

from collections.abc import Callable, Iterator, Sequence
from math import gcd

from msgspec import Struct

from warmroute.routing.cache.groups import CacheLayout
from warmroute_workers.sim.block_needs import BlockNeeds
from warmroute_workers.sim.block_pool import Block, BlockPool, CacheEvent, TierStored
from warmroute_workers.sim.block_tables import (
    TABLES,
    Prompt,
    StateTable,
    Table,
    first_read_block,
    whole_block_hashes,
)
from warmroute_workers.sim.cpu_tier import CpuTier
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.stale_states import StaleStates


class Hit(Struct, gc=False):
    tokens: int
    junction: int  # 0 without one
    blocks: list[list[Block]]  # what each group has for it


def tokens_per_hash(layout: CacheLayout) -> int:
    return layout.match_unit_tokens or gcd(*(group.block_tokens for group in layout.groups))


class KvCache:
    def __init__(self, layout: CacheLayout, block_count: int, tier_blocks: int, max_step_tokens: int) -> None:
        if layout.full_group is None:
            raise ValueError("The simulated engine needs a group of full attention.")
        self.layout, self._full_group, self._is_hybrid = layout, layout.full_group, layout.is_hybrid
        self.hash_tokens = tokens_per_hash(layout)
        self.pool = BlockPool(block_count - 1, len(layout.groups))  # vLLM reserves a null block
        self.tier = CpuTier(tier_blocks) if tier_blocks else None
        self.needs = BlockNeeds(layout, max_step_tokens)
        self._smallest_block_tokens = min(group.block_tokens for group in layout.groups)
        self._state_groups = [number for number, group in enumerate(layout.groups) if group.kind == "state"]
        self._stale_states = StaleStates(self.pool, self._state_groups)
        self._held: dict[EngineRequest, tuple[Prompt, list[Table]]] = {}
        self.max_request_tokens = self.needs.longest_request_tokens(self.pool.usable_blocks)

    def __contains__(self, request: EngineRequest) -> bool:
        """Whether the request holds blocks."""
        return request in self._held

    def find_hit(self, request: EngineRequest) -> Hit:
        """What the GPU has of the request's tokens. Changes nothing."""
        layout, hashes = self.layout, request.block_hashes
        longest = layout.reusable_tokens(request.known_tokens) if request.reads_cache else 0
        full_blocks, full_tokens = self._match_full(self._full_group, hashes, longest)

        def find(number: int, end: int) -> Block | None:
            return self.pool.find(number, hashes[end // self.hash_tokens - 1])

        tokens = layout.hit_tokens(full_tokens, lambda number, end: find(number, end) is not None)
        blocks = []
        for number, group in enumerate(layout.groups):
            if group.kind == "full":
                found = (
                    full_blocks
                    if number == self._full_group
                    else self._match_full(number, hashes, longest)[0]
                )
                del found[-(-tokens // group.block_tokens) :]
            else:
                found = [block for end in group.needed_ends(tokens)[::-1] if (block := find(number, end))]
            blocks.append(found)
        return Hit(tokens, full_tokens if full_tokens > tokens else 0, blocks)

    def has_room(self, request: EngineRequest, hit: Hit) -> bool:
        """Whether the whole prompt fits, beside what other requests hold."""
        needed = self.needs.peak_blocks(request.known_tokens + self.layout.lookahead_tokens)
        free = self.pool.free_blocks
        return needed <= free or needed - sum(b.holders > 0 for each in hit.blocks for b in each) <= free

    def start(self, request: EngineRequest, hit: Hit, loaded_tokens: int) -> None:
        """Holds the hit's blocks, and those into which `loaded_tokens` more will be copied."""
        layout, unit = self.layout, self.hash_tokens
        computed = min(hit.tokens + loaded_tokens, request.known_tokens - 1) if loaded_tokens else hit.tokens
        last_unit = (request.prompt_tokens - 1) // unit * unit
        prompt = Prompt(request, layout, unit, hit.tokens, hit.junction, computed, last_unit)
        tables = []
        for number, group in enumerate(layout.groups):
            tables.append(TABLES[group.kind](self.pool, number, prompt, hit.blocks[number]))
        self._held[request] = prompt, tables
        request.computed_tokens = hit.tokens
        if loaded_tokens:
            for table, group in zip(tables, layout.groups, strict=True):
                end = request.known_tokens if group.kind == "full" else computed
                self.pool.allocate(table.missing_blocks(computed, end))
                table.extend(computed, end)

    def chunk_end(self, request: EngineRequest, budget_tokens: int, max_chunk_tokens: int) -> int:
        """How far a prompt gets in this step. A state is written only where a step ends."""
        start, goal = request.computed_tokens, request.known_tokens
        end = min(goal, start + budget_tokens, start + max_chunk_tokens)
        if not self._state_groups:
            return end
        prompt, size = self._held[request][0], self.layout.boundary_tokens
        if end < goal and (end - end % size > start or size <= max_chunk_tokens):
            end = max(end - end % size, start)
        stops = [each - each % size for each in (goal - 1, prompt.junction)]
        stops.append(start + -start % size)
        if self.layout.match_unit_tokens:
            stops.append(prompt.last_unit)
        return min((stop for stop in stops if start < stop < end), default=end)

    def grow(self, request: EngineRequest, start: int, end: int) -> bool:
        """Readies the request's blocks for a step that computes these tokens. False if too few are free."""
        tables, missing = self._held[request][1], 0
        for table in tables:
            table.drop_unread(start)
            missing += table.missing_blocks(start, end)
        if missing:
            if missing > self.pool.free_blocks:
                return False
            self.pool.allocate(missing)
            for table in tables:
                table.extend(start, end)
        layout = self.layout
        hashed = end if end <= (limit := len(request.block_hashes) * self.hash_tokens) else limit
        if layout.lookahead_tokens and hashed >= request.known_tokens:
            # The last hash covers the token that this step samples, so it comes in an event of its own.
            for table in tables:
                table.cache(end, (end - 1) // layout.step_tokens * layout.step_tokens)
        for table in tables:
            table.cache(end, hashed - hashed % layout.step_tokens)
        if layout.match_unit_tokens:
            for table in tables:
                table.release_copied()
        # The step after a prompt frees what only the prompt read. After that, work is due at block edges.
        is_prompt = self._is_hybrid and (start < request.prompt_tokens or end - start > 1)
        request.next_stop = end + (1 if is_prompt else -end % self._smallest_block_tokens or 1)
        return True

    def release(self, request: EngineRequest) -> None:
        """Frees the request's blocks. A second call does nothing."""
        if request not in self._held:
            return
        prompt, tables = self._held.pop(request)
        for table in tables:
            table.release_copied()
            table.release()
        request.computed_tokens = 0
        if self._state_groups and request.generated_tokens == request.output_tokens:
            latest = max(table.latest_checkpoint for table in tables if isinstance(table, StateTable))
            positions = prompt.hit_tokens, latest, prompt.junction
            self._stale_states.note_turn(*(prompt.hash_at(at) if at else None for at in positions))

    def clear(self, *, with_tier: bool) -> bool:
        if not self.pool.clear():
            return False
        self._stale_states = StaleStates(self.pool, self._state_groups)
        if with_tier and self.tier:
            self.tier.clear()
        return True

    def take_events(self) -> list[CacheEvent]:
        events = self.pool.take_events()
        return events + self.tier.take_events() if self.tier else events

    def tier_reach(self, hashes: Sequence[int], prompt_tokens: int, start: int) -> int:
        """How far the CPU tier takes a request that has its first `start` tokens. Changes nothing."""
        layout, tier = self.layout, self.tier
        if tier is None:
            return start

        def holds(number: int, end: int) -> bool:
            return end <= start or tier.count([hashes[end // self.hash_tokens - 1]], number) > 0

        # Unlike a hit on the GPU, a load of full attention alone can cover the prompt's last token.
        longest = layout.reusable_tokens(prompt_tokens + (not self._is_hybrid))
        longest = min(longest, len(hashes) * self.hash_tokens)
        full, size = self._full_group, layout.block_tokens
        whole = whole_block_hashes(hashes, self.hash_tokens, layout.groups[full])
        reach = (start // size + tier.count(whole[start // size : longest // size], full)) * size
        full_tokens = self._with_partial(reach, longest, lambda end: holds(full, end))
        return layout.hit_tokens(full_tokens, holds, start)

    def receive(self, request: EngineRequest, start: int, end: int) -> None:
        """Takes into the CPU tier what a peer has sent of a prompt."""
        if self.tier is None:
            raise ValueError("A pull arrives through the CPU tier, and this engine has none.")
        for run in self._runs(request, start, end):
            self.tier.store(run)

    def offloaded_runs(self, request: EngineRequest) -> Iterator[TierStored]:
        """What goes to the CPU tier: the prompt's blocks and checkpoints, and none of the reply."""
        prompt, layout = self._held[request][0], self.layout
        ends = [request.prompt_tokens - request.prompt_tokens % layout.boundary_tokens]
        if self._is_hybrid:
            kept = prompt.checkpoints | layout.checkpoint_positions(request.prompt_tokens)
            ends = sorted(end for end in kept if prompt.resumed_at <= end <= request.prompt_tokens)
        # After a load from the tier, vLLM does not mark the blocks that the GPU had as used in the tier.
        start = prompt.hit_tokens if prompt.resumed_at > prompt.hit_tokens and not request.handed_over else 0
        for end in ends:
            yield from self._runs(request, start, min(end, len(request.block_hashes) * self.hash_tokens))

    def _runs(self, request: EngineRequest, start: int, end: int) -> Iterator[TierStored]:
        """The blocks that take a request from `start` to `end`."""
        if end <= start:
            return
        for number, group in enumerate(self.layout.groups):
            size, unit = group.block_tokens, end // self.hash_tokens - 1
            first = max(first_read_block(group, end), start // size)
            if hashes := whole_block_hashes(request.block_hashes, self.hash_tokens, group)[
                first : end // size
            ]:
                yield TierStored(request, first, hashes, number)
            if end % size:
                yield TierStored(request, unit, [request.block_hashes[unit]], number, True)

    def _match_full(self, number: int, hashes: Sequence[int], longest: int) -> tuple[list[Block], int]:
        """A full group's blocks for the start of a prompt, and how many tokens they hold."""
        group, unit = self.layout.groups[number], self.hash_tokens
        blocks = self.pool.match(
            whole_block_hashes(hashes, unit, group)[: longest // group.block_tokens], number
        )
        tokens = len(blocks) * group.block_tokens
        if not self.layout.match_unit_tokens:
            return blocks, tokens
        longest = min(longest, len(hashes) * unit)
        reach = self._with_partial(
            tokens, longest, lambda end: self.pool.find(number, hashes[end // unit - 1])
        )
        return blocks + self.pool.match([hashes[reach // unit - 1]] if reach > tokens else [], number), reach

    def _with_partial(self, whole_tokens: int, longest: int, ends_at: Callable[[int], object]) -> int:
        """Extends a match of whole blocks by the longest partial one that follows them."""
        if not (unit := self.layout.match_unit_tokens):
            return whole_tokens
        furthest = min(whole_tokens + self.layout.block_tokens - unit, longest)
        return next(filter(ends_at, range(furthest, whole_tokens, -unit)), whole_tokens)
