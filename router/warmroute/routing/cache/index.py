"""The mirror of one worker's prefix cache.

It answers one question: how many tokens of this prompt would the worker report as cached, if the prompt
were sent now? Three sources feed it.

1. KV events say which blocks are there. They name a block by the worker's own hash, its *handle*. We name
   it by a *key*, our own hash of the prompt up to there, so that a lookup needs only the prompt.
2. Our own dispatches say which blocks will be there, and in what order they will be evicted, which events
   do not tell. A `Claim` stands for one dispatch, from `dispatched` until `settled`.
3. Each reply's `cached_tokens` checks the prediction, and corrects what has drifted.

A block that we sent and that no event has named is *assumed*, and is evicted in the order that the worker
would use. This *history* covers events that are late, stopped or absent, and blocks older than the router.

    tree          the blocks of full attention on the GPU          block_tree.py
    checkpoints   the blocks of a hybrid model's other groups      checkpoints.py
    tiers         both kinds, in host memory and on disk           tiers.py

A lookup first matches the prompt against the tree. For a plain model that match is the hit. Otherwise the
rule in groups.py finds the longest part of the match that the other groups can serve too. Then the tiers
extend the hit, by the same rule.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from warmroute.routing.cache.block_tree import ALIAS, ASSUMED, BlockTree, Handle, Run
from warmroute.routing.cache.checkpoints import ExpectedCheckpoints
from warmroute.routing.cache.claim import Claim, Hit
from warmroute.routing.cache.due_events import Footprint, Silence, footprint_of
from warmroute.routing.cache.event_reader import EventReader
from warmroute.routing.cache.events import Event
from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.hybrid_hits import HybridLookup
from warmroute.routing.cache.keys import Prefix, TokenPrefix
from warmroute.routing.cache.layout_reader import LayoutReader
from warmroute.routing.cache.offload import CPU, STORAGE
from warmroute.routing.cache.tiers import Tiers

# Without events, a reply's blocks have no keys. They get made-up ones: the prompt's last key XOR this mask.
_REPLY_KEY_MASK = 0x5DEECE66D1CE4E5B
_USUAL_CHUNK_TOKENS = 8192  # of chunked attention, in Llama 4


class CacheIndex:
    """What one data-parallel rank of one worker has cached.

    `capacity_blocks` is the pool that all groups share. It includes the `reserved_blocks`, which the engine
    never fills. `capacity_tokens`, for a worker that tells its size so, holds even if events show another
    block size. `layout` is what is known before the first event, if that is more than the block size.
    """

    def __init__(
        self,
        model: str,
        block_tokens: int,
        capacity_blocks: int,
        has_events: bool,
        cpu_tier_blocks: int = 0,
        *,
        capacity_tokens: int | None = None,
        reserved_blocks: int = 1,
        layout: CacheLayout | None = None,
        chunk_tokens: int | None = None,
    ) -> None:
        self.capacity_blocks = capacity_blocks
        self.has_events = has_events
        told = layout or CacheLayout.plain(block_tokens)
        self._layouts = LayoutReader(told, chunk_tokens or _USUAL_CHUNK_TOKENS)
        self._reader = EventReader(model, self._layouts, capacity_blocks, cpu_tier_blocks)
        self.block_tokens = told.block_tokens
        self.reset_count = 0  # how often all was forgotten, by the worker or by us
        self._capacity_tokens = capacity_tokens
        self._reserved_blocks = reserved_blocks
        self._told_tier_blocks = cpu_tier_blocks
        self._expected = ExpectedCheckpoints(capacity_blocks + cpu_tier_blocks)
        self.clear()

    def clear(self) -> None:
        """Forget all blocks: the worker has restarted, or events are lost for good."""
        self._layouts.forget()
        self._reader.reset()
        self.reset_count += 1
        self._forget_tier_history()
        # The runs that the worker must be evicting for what we have sent. None until a lookup needs them.
        self._doomed: dict[Run, int] | None = None
        self._last = Footprint()
        self._silence = Silence()

    @property
    def layout(self) -> CacheLayout:
        return self._layouts.layout

    @property
    def block_count(self) -> int:
        """The blocks of all groups."""
        return min(len(self._tree) + self._other_blocks - self._overflow(), self.capacity_blocks)

    @property
    def usable_blocks(self) -> int:
        return max(self.capacity_blocks - self._reserved_blocks, 1)

    @property
    def gpu_tokens(self) -> int:
        return self._as_tokens(self.block_count)

    @property
    def gpu_capacity_tokens(self) -> int:
        """Like all sizes in tokens here, it counts a checkpoint as the tokens that would fill its blocks."""
        return self._as_tokens(self.usable_blocks)

    @property
    def has_spare_room(self) -> bool:
        """Whether the cache is too empty to have evicted."""
        return 2 * self.block_count < self.usable_blocks

    @property
    def has_tiers(self) -> bool:
        return self._tiers.exist or self._tiers.told_blocks > 0

    @property
    def has_cpu_tier(self) -> bool:
        return self._tiers.cpu_capacity_blocks > 0

    @property
    def cpu_tier_tokens(self) -> int:
        return self._as_tokens(self._tiers.cpu_blocks)

    @property
    def cpu_tier_capacity_tokens(self) -> int:
        return self._as_tokens(self._tiers.cpu_capacity_blocks)

    @property
    def disk_tier_tokens(self) -> int:
        return self._as_tokens(self._reader.offloaded.block_count(STORAGE))

    @property
    def offloaded_block_count(self) -> int:
        return len(self._reader.offloaded)

    @property
    def events_silent(self) -> bool:
        """Whether the worker should be sending events and is not. History stands in meanwhile."""
        return self.has_events and self._silence.has_lasted

    @property
    def awaits_events(self) -> bool:
        """Whether the request that ended last stored blocks which no event has announced yet."""
        return self._last.due_blocks(self._reader.announced_total) > 0

    def note_cpu_tier_size(self, blocks: int) -> None:
        """vLLM tells it only once it has run a step."""
        self._told_tier_blocks = self._tiers.told_blocks = blocks

    def keys(self, prefix: Prefix) -> Sequence[int]:
        """The prompt's keys, one for each full-attention block."""
        return prefix.keys(self.block_tokens, self._layouts.layout.lookahead_tokens)

    def cached_tokens(self, prefix: Prefix) -> int:
        """What the worker will find on its GPU if the prompt is sent now."""
        return self._hit(prefix, self._match(prefix), with_tiers=False).gpu_tokens

    def hit(self, prefix: Prefix) -> Hit:
        """What the worker will report as cached if the prompt is sent now."""
        return self._hit(prefix, self._match(prefix), with_tiers=self._tiers.exist)

    def pullable_tokens(self, prefix: Prefix, start_tokens: int = 0) -> int:
        """How far a peer that has the prompt up to `start_tokens` gets by pulling from this CPU tier."""
        lookup = self._lookup(prefix)
        end = self._load(prefix, lookup, start_tokens, with_storage=False)[0]
        # vLLM does not wait for a peer's answer about a partial block once it has found whole ones.
        if lookup and end % self.block_tokens:
            whole_end = lookup.in_whole_blocks(start_tokens, end // self.block_tokens)
            return whole_end if whole_end > start_tokens else end
        return end

    def dispatched(self, prefix: Prefix, now: float, *, moved: bool = False) -> Claim:
        """Count a prompt as cached from now on. The claim must be settled once."""
        announced_before = self._last.announced_once_in(self._reader.announced_total, now)
        matched = self._match(prefix)
        hit = self._hit(prefix, matched, with_tiers=self._tiers.exist)
        claim = Claim(prefix, matched, announced_before, hit, moved)
        self._assume(claim, now)
        if self.layout.is_hybrid and (lookup := self._lookup(prefix)):
            positions = self.layout.checkpoint_positions(prefix.token_count)
            if hit.unserved_tokens:  # vLLM keeps a checkpoint at such a junction, for the next prompt
                junction = hit.tokens + hit.unserved_tokens - self.layout.drops_last_block
                positions.add(junction - junction % self.layout.boundary_tokens)
            claim.checkpoint_keys = lookup.checkpoint_keys([at for at in positions if at > hit.tokens])
            self._expected.add(claim.checkpoint_keys)
        if self.has_events and isinstance(prefix, TokenPrefix) and prefix.exact:
            self._reader.expect(claim, prefix, hit.gpu_tokens // self.block_tokens)
        self._changed()
        return claim

    def settled(
        self, claim: Claim, now: float, *, ran: bool, cached_tokens: int | None, output_tokens: int = 0
    ) -> None:
        """End a claim. `ran` says that its prefill finished; `cached_tokens` is the worker's own figure."""
        keys, size = self.keys(claim.prefix), self.block_tokens
        self._expected.end(claim.checkpoint_keys, ran=ran and not claim.moved)  # a hand-over leaves none
        if not ran:
            self._tree.withdraw(keys, claim.matched_blocks)
            self._reader.stop_expecting(claim, events_due=False)
            self._changed()
            return
        if claim.moved or not claim.prefix.exact:
            cached_tokens = None
        predicted = claim.hit.gpu_tokens // size
        reported = None if cached_tokens is None else cached_tokens // size
        # With a tier, a hit beyond the prediction was loaded, and the GPU announces those blocks.
        found = predicted if reported is None else min(reported, predicted) if self.has_cpu_tier else reported
        self._last = footprint_of(claim, self.layout, found, output_tokens, now)
        events_due = self.awaits_events
        if events_due and self._reader.announced_total <= claim.announced_before:
            self._silence.note_request(now)
            self._tiers.is_silent = self._silence.has_lasted
        if cached_tokens is not None:
            self._correct(claim, cached_tokens, predicted, found)
        self._tiers.note_use(keys, predicted, claim.hit.tokens // size, reported, now)
        if self._relies_on_history:
            self._simulate_caching(claim, (reported or 0) > predicted, now)
        elif events_due or not claim.prefix.exact:
            # Assumed once more, because late removals for earlier requests may have taken its blocks out.
            self._assume(claim, now)
        else:
            self._tree.touch(keys, now)
        # With partial blocks an event may always be due, because `awaits_events` counts only whole ones.
        self._reader.stop_expecting(claim, events_due=events_due or self.layout.step_tokens < size)
        self._changed()

    def apply(self, events: Iterable[Event], now: float) -> None:
        """Take in the worker's events."""
        tree, had_heard = self._tree, self._reader.offloaded.has_heard
        self._reader.read(events, now)
        self.reset_count += self._tree is not tree
        if self._reader.block_tokens != self.block_tokens:
            cache_tokens = self.capacity_blocks * self.block_tokens
            self.block_tokens = self._reader.block_tokens
            if self._capacity_tokens:
                self.capacity_blocks = max(self._capacity_tokens // self.block_tokens, 1)
            else:  # a hybrid model enlarges its blocks after it has named a size, and counts the large ones
                self.capacity_blocks = max(self.capacity_blocks, cache_tokens // self.block_tokens)
            self._forget_tier_history()
        if self._reader.offloaded.has_heard and not had_heard:
            self._tiers.history.clear()
        self._note_events()

    # Replay knows each block's key, and gives these in place of events.

    def store(
        self, parent: Handle | None, handles: Sequence[Handle], keys: Sequence[int], now: float
    ) -> None:
        self._reader.announced_total += len(keys)
        self._tree.store(parent, handles, keys, now)
        self._note_events()

    def remove(self, handles: Sequence[Handle]) -> None:
        self._tree.evict(handles)
        self._note_events()

    def store_in_tier(self, handles: Sequence[Handle], keys: Sequence[int]) -> None:
        if not self._reader.offloaded.has_heard:
            self._tiers.history.clear()
        self._reader.offloaded.store(CPU, zip(handles, keys, strict=True))

    def remove_from_tier(self, handles: Sequence[Handle]) -> None:
        self._reader.offloaded.remove(CPU, handles)

    def store_checkpoints(self, group: int, handles: Sequence[Handle], *, in_tier: bool = False) -> None:
        """Blocks of another group than the first full one, or a partial block of any group."""
        if in_tier:
            self._reader.offloaded.store_checkpoints(CPU, group, handles)
        else:
            self._reader.store_checkpoints(group, handles, self.layout.groups[group].block_tokens)

    def remove_checkpoints(self, group: int, handles: Sequence[Handle], *, in_tier: bool = False) -> None:
        if in_tier:
            self._reader.offloaded.remove_checkpoints(CPU, group, handles)
        else:
            self._reader.checkpoints.remove(group, handles)

    def name_partial_block(self, handle: Handle, key: int) -> None:
        """`key` is the prompt's key at the block's end, in blocks of the layout's match unit."""
        self._reader.inner_blocks.name_partial(handle, key)

    @property
    def _tree(self) -> BlockTree:
        return self._reader.tree

    @property
    def _relies_on_history(self) -> bool:
        return not self.has_events or self._silence.has_lasted or self.layout.full_group is None

    @property
    def _other_blocks(self) -> int:
        layouts = self._layouts
        if not layouts.layout.is_hybrid or self._relies_on_history:
            return 0
        return self._reader.checkpoints.block_count(layouts.numbers[at] for at in layouts.layout.other_groups)

    def _as_tokens(self, blocks: int) -> int:
        return int(blocks * self.layout.tokens_per_pool_block)

    def _match(self, prefix: Prefix) -> int:
        tree = self._reader.tree
        if self._doomed is None:
            self._doomed = tree.doomed(self._overflow())
        return tree.match(self.keys(prefix), self._doomed)

    def _lookup(self, prefix: Prefix) -> HybridLookup | None:
        """None for a plain model, where the rule comes down to the match of full attention."""
        layouts = self._layouts
        if not (layouts.layout.other_groups or layouts.layout.drops_last_block):
            return None
        due, on_history = self.awaits_events, self._relies_on_history
        return HybridLookup(
            prefix, layouts, self._reader, self._expected, are_events_due=due, is_on_history=on_history
        )

    def _hit(self, prefix: Prefix, matched_blocks: int, *, with_tiers: bool) -> Hit:
        if lookup := self._lookup(prefix):
            gpu_end, full_end = lookup.on_device(matched_blocks)
        else:
            reusable_tokens = self._layouts.layout.reusable_tokens(prefix.token_count)
            gpu_end = full_end = min(matched_blocks * self.block_tokens, reusable_tokens)
        if not with_tiers:
            return Hit(gpu_end, 0, 0, full_end - gpu_end)
        cpu_end, loadable_end = end, _ = self._load(prefix, lookup, gpu_end, with_storage=False)
        if self._reader.offloaded.block_count(STORAGE):
            end, loadable_end = self._load(prefix, lookup, gpu_end, with_storage=True)
        return Hit(gpu_end, cpu_end - gpu_end, end - cpu_end, max(full_end, loadable_end) - end)

    def _load(
        self, prefix: Prefix, lookup: HybridLookup | None, start_tokens: int, *, with_storage: bool
    ) -> tuple[int, int]:
        """Where a load from the tiers ends, and where it would if only full attention counted."""
        size = self.block_tokens
        end_blocks = self._tiers.reach(self.keys(prefix), start_tokens // size, with_storage=with_storage)
        if lookup:
            return lookup.in_tier(start_tokens, end_blocks, with_storage=with_storage)
        end = max(end_blocks * size, start_tokens)  # unlike a hit on the GPU, it can cover the last token
        return end, end

    def _forget_tier_history(self) -> None:
        self._tiers = Tiers(self._reader.offloaded, self.capacity_blocks, self._told_tier_blocks)

    def _overflow(self) -> int:
        """The blocks that the worker must evict for what we have sent, and has not yet said so."""
        tree = self._tree
        unannounced = tree.assumed
        if not self._relies_on_history:
            unannounced += self._last.unreported_blocks(self._reader.announced_total)
        return max(
            min(tree.announced + self._other_blocks + unannounced - self.usable_blocks, unannounced), 0
        )

    def _assume(self, claim: Claim, now: float) -> None:
        self._tree.assume(self.keys(claim.prefix), ASSUMED if claim.prefix.exact else ALIAS, now)

    def _correct(self, claim: Claim, cached_tokens: int, predicted_blocks: int, found_blocks: int) -> None:
        """Learns from a reply whose hit differs from the prediction."""
        layout, hit = self.layout, claim.hit
        surplus_tokens = cached_tokens - hit.tokens
        self._layouts.note_reply(hit, cached_tokens)
        if layout.is_hybrid and surplus_tokens and (lookup := self._lookup(claim.prefix)):
            for key in lookup.checkpoint_keys([hit.tokens]):
                self._expected.past.pop(key, None)
            for key in lookup.checkpoint_keys([cached_tokens]):
                self._expected.remember(key)
        elif 1 < predicted_blocks - found_blocks <= self._reader.announced_total - claim.announced_before:
            # The removal of these blocks never reached us, so the copies just announced are the only ones.
            self._tree.drop_spare_copies(self.keys(claim.prefix), found_blocks, predicted_blocks)

    def _simulate_caching(self, claim: Claim, hit_last_reply: bool, now: float) -> None:
        """Do to the mirror what the request did to the cache, since no event will."""
        keys = self.keys(claim.prefix)
        if hit_last_reply and 0 < claim.matched_blocks <= len(keys):
            # This prompt contains the previous reply, so that reply's made-up keys give way to real ones.
            self._tree.forget(keys[claim.matched_blocks - 1] ^ _REPLY_KEY_MASK)
        if keys and self._last.reply_blocks:
            first = keys[-1] ^ _REPLY_KEY_MASK
            self._tree.assume([first ^ block for block in range(self._last.reply_blocks)], ASSUMED, now)
        self._assume(claim, now)
        self._tree.shrink_to(self.usable_blocks - self._last.ends_in_partial_block)

    def _note_events(self) -> None:
        self._silence.end()
        self._tiers.is_silent = False
        self._changed()

    def _changed(self) -> None:
        self._doomed = None
        # This bounds memory if a worker announces more than it removes. The limit is loose, because a prompt
        # that the worker rendered itself is in the tree twice: as an alias, and as its events name it.
        if len(self._reader.tree) > 3 * self.capacity_blocks:
            self._tree.shrink_to(2 * self.capacity_blocks)
