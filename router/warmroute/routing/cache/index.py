"""The mirror of one worker's prefix cache.

Events say what is there. Our own dispatches say what will be, and in what order it will go. Each
reply's `cached_tokens` is the check. A block that we sent and that no event names is kept as history,
so one mechanism covers events that are late, stopped or absent, and blocks older than the router.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct

from warmroute.routing.cache.block_tree import ALIAS, ASSUMED, BlockTree, Handle, Run
from warmroute.routing.cache.due_events import Footprint, Silence
from warmroute.routing.cache.event_reader import EventReader
from warmroute.routing.cache.events import Event
from warmroute.routing.cache.keys import Prefix, TokenPrefix
from warmroute.routing.cache.offload import CPU, STORAGE
from warmroute.routing.cache.tier_history import TierHistory

_HIT_SHARE_DECAY = 0.9
_REPLY_KEY_MASK = 0x5DEECE66D1CE4E5B  # turns the key of a prompt's end into one for its reply


class Hit(Struct, frozen=True, gc=False):
    """The start of a prompt that a worker need not compute, by where each part is."""

    gpu_tokens: int = 0
    cpu_tokens: int = 0
    disk_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.gpu_tokens + self.cpu_tokens + self.disk_tokens


class Claim(Struct, eq=False):
    """One dispatch, until it is settled."""

    prefix: Prefix
    matched_blocks: int
    announced_before: int  # where the count of announced blocks will stand when its own begin
    hit: Hit = Hit()
    moved: bool = False  # KV comes from another worker, so the reply's count says nothing of this cache


class CacheIndex:
    """What one data-parallel rank of one worker has cached.

    `capacity_blocks` includes the `reserved_blocks`, which the engine never fills. `capacity_tokens`, if the
    worker tells it, holds even if events show another block size. An engine computes the last
    `recomputed_tokens` of each prompt. The CPU tier's size is learnt, unless `cpu_tier_blocks` gives it.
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
        recomputed_tokens: int = 1,
    ) -> None:
        self.capacity_blocks = capacity_blocks
        self.has_events = has_events
        self._reader = EventReader(model, block_tokens, capacity_blocks, cpu_tier_blocks)
        self.block_tokens = block_tokens
        self.reset_count = 0  # how often all was forgotten, by the worker or by us
        self._capacity_tokens = capacity_tokens
        self._reserved_blocks = reserved_blocks
        self._recomputed_tokens = recomputed_tokens
        self._told_tier_tokens = cpu_tier_blocks * block_tokens
        self.clear()

    def clear(self) -> None:
        """Forget everything: the worker has restarted, or events are lost for good."""
        self._reader.reset()
        self.reset_count += 1
        self._forget_tier_history()
        self._doomed: dict[Run, int] | None = None
        self._last = Footprint()
        self._silence = Silence()
        self._promised_blocks = self._hit_blocks = 0.0

    @property
    def block_count(self) -> int:
        return min(len(self._tree) - self._overflow(), self.capacity_blocks)

    @property
    def usable_blocks(self) -> int:
        return max(self.capacity_blocks - self._reserved_blocks, 1)

    @property
    def has_spare_room(self) -> bool:
        """Whether the cache is too empty to have evicted. A hybrid model's count proves nothing."""
        return not self._reader.is_hybrid and 2 * self.block_count < self.usable_blocks

    @property
    def has_cpu_tier(self) -> bool:
        return self.cpu_tier_capacity_tokens > 0

    @property
    def cpu_tier_tokens(self) -> int:
        named = self._reader.offloaded.block_count(CPU) if self._hears_tiers else 0
        return (named + self._tier_history.block_count) * self.block_tokens

    @property
    def cpu_tier_capacity_tokens(self) -> int:
        """0 without a tier. One that has not yet evicted is taken to be half full."""
        offloaded = self._reader.offloaded
        if self._told_tier_tokens:
            return self._told_tier_tokens
        if not offloaded.has_heard:
            return self._tier_history.capacity_blocks * self.block_tokens
        blocks = offloaded.cpu_capacity_blocks or max(2 * offloaded.block_count(CPU), 1)
        return blocks * self.block_tokens

    @property
    def disk_tier_tokens(self) -> int:
        return self._reader.offloaded.block_count(STORAGE) * self.block_tokens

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

    def cached_tokens(self, prefix: Prefix) -> int:
        """What the worker will find on its device if the prompt is sent now."""
        return self._gpu_tokens(prefix, self._match(prefix))

    def hit(self, prefix: Prefix) -> Hit:
        """What the worker will report as cached if the prompt is sent now."""
        return self._with_tiers(prefix, self._gpu_tokens(prefix, self._match(prefix)))

    def pullable_tokens(self, prefix: Prefix, start_tokens: int = 0) -> int:
        """How far a peer that has the prompt up to `start_tokens` gets by pulling from this CPU tier."""
        start = start_tokens // self.block_tokens
        end = self._cpu_reach(prefix.keys(self.block_tokens), start)
        return end * self.block_tokens if end - start >= self._reader.offloaded.chunk_blocks else start_tokens

    def offloaded_tokens(self, prefix: Prefix) -> int:
        """The tokens after the cached ones that a slower tier can supply."""
        offloaded = self._reader.offloaded
        if not offloaded.has_heard:
            return 0
        matched = self._match(prefix)
        further = offloaded.count_from(prefix.keys(self.block_tokens), matched)
        return (self._hit(prefix, matched + further) - self._hit(prefix, matched)) * self.block_tokens

    def dispatched(self, prefix: Prefix, now: float, *, moved: bool = False) -> Claim:
        """Count a prompt as cached from now on. The claim must be settled once."""
        announced_before = self._last.announced_once_in(self._reader.announced_total, now)
        matched = self._match(prefix)
        hit = self._with_tiers(prefix, self._gpu_tokens(prefix, matched))
        claim = Claim(prefix, matched, announced_before, hit, moved)
        self._assume(claim, now)
        if self.has_events and isinstance(prefix, TokenPrefix) and prefix.exact:
            self._reader.expect(claim, prefix, self._hit(prefix, matched))
        self._changed()
        return claim

    def settled(
        self, claim: Claim, now: float, *, ran: bool, cached_tokens: int | None, output_tokens: int = 0
    ) -> None:
        """End a claim. `ran` says that its prefill finished; `cached_tokens` is the worker's own figure."""
        keys = claim.prefix.keys(self.block_tokens)
        if not ran:
            self._tree.withdraw(keys, claim.matched_blocks)
            self._reader.stop_expecting(claim, events_due=False)
            self._changed()
            return
        promised = self._hit(claim.prefix, claim.matched_blocks)
        if claim.moved or not claim.prefix.exact:
            cached_tokens = None
        reported = promised if cached_tokens is None else cached_tokens // self.block_tokens
        # With a tier, a hit beyond the promise was loaded, and the device announces those blocks.
        hit = min(reported, promised) if self.has_cpu_tier else reported
        self._last = self._footprint(claim, hit, output_tokens, now)
        events_due = self.awaits_events
        if events_due and self._reader.announced_total <= claim.announced_before:
            self._silence.note_request(now)
        if cached_tokens is not None:
            self._check(claim, promised, hit)
        self._note_tier_use(claim, promised, None if cached_tokens is None else reported, now)
        if self._on_history:
            self._remember(claim, reported > promised, now)
        elif events_due or not claim.prefix.exact:
            self._assume(claim, now)  # again, since late removals for earlier requests may have hit it
        else:
            self._tree.touch(keys, now)
        self._reader.stop_expecting(claim, events_due=events_due)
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
            self._tier_history.clear()
        self._heard()

    def store(
        self, parent: Handle | None, handles: Sequence[Handle], keys: Sequence[int], now: float
    ) -> None:
        """A store event whose keys the caller knows, as replay does."""
        self._reader.announced_total += len(keys)
        self._tree.store(parent, handles, keys, now)
        self._heard()

    def remove(self, handles: Sequence[Handle]) -> None:
        self._tree.evict(handles)
        self._heard()

    def store_in_tier(self, handles: Sequence[Handle], keys: Sequence[int]) -> None:
        """The same for the CPU tier."""
        if not self._reader.offloaded.has_heard:
            self._tier_history.clear()
        self._reader.offloaded.store(CPU, zip(handles, keys, strict=True))

    def remove_from_tier(self, handles: Sequence[Handle]) -> None:
        self._reader.offloaded.remove(CPU, handles)

    @property
    def _hears_tiers(self) -> bool:
        return self._reader.offloaded.has_heard and not self._silence.has_lasted

    def _gpu_tokens(self, prefix: Prefix, matched_blocks: int) -> int:
        blocks = self._hit(prefix, matched_blocks)
        if self._hit_blocks < self._promised_blocks:
            blocks = round(blocks * self._hit_blocks / self._promised_blocks)
        return blocks * self.block_tokens

    def _with_tiers(self, prefix: Prefix, gpu_tokens: int) -> Hit:
        offloaded, size = self._reader.offloaded, self.block_tokens
        if not offloaded.has_heard and not self._tier_history.capacity_blocks:
            return Hit(gpu_tokens)
        # Unlike a hit on the device, a load can cover the last token.
        keys, start = prefix.keys(size), gpu_tokens // size
        end = cpu_end = self._cpu_reach(keys, start)
        if self._hears_tiers:
            end = offloaded.reach(keys, cpu_end, with_storage=True)
        if end - start < offloaded.chunk_blocks:
            return Hit(gpu_tokens)
        if self._hit_blocks < self._promised_blocks:  # a hybrid model, whose matches are upper bounds
            end = max(round(end * self._hit_blocks / self._promised_blocks), start)
            cpu_end = min(cpu_end, end)
        return Hit(gpu_tokens, (cpu_end - start) * size, (end - cpu_end) * size)

    def _cpu_reach(self, keys: Sequence[int], depth: int) -> int:
        depth = max(depth, self._tier_history.match(keys))
        return self._reader.offloaded.reach(keys, depth, with_storage=False) if self._hears_tiers else depth

    def _forget_tier_history(self) -> None:
        self._tier_history = TierHistory(self.capacity_blocks, self._told_tier_tokens // self.block_tokens)

    def _note_tier_use(self, claim: Claim, promised: int, reported: int | None, now: float) -> None:
        """History stands in for a tier that sends no events, and for blocks older than our listening."""
        history, offloaded, size = self._tier_history, self._reader.offloaded, self.block_tokens
        keys = claim.prefix.keys(size)
        surprise = reported if reported is not None and reported > claim.hit.tokens // size else 0
        history.is_kept = history.is_kept or surprise > 0 or offloaded.has_heard
        if not history.is_kept:
            return
        capacity = self.cpu_tier_capacity_tokens // size
        if self._hears_tiers:
            history.touch(keys, now)
            if surprise and not offloaded.count_from(keys[:surprise], surprise - 1):
                history.remember(keys[:surprise], now)
            is_sized = self._told_tier_tokens > 0
            history.leave_room(
                capacity - offloaded.block_count(CPU) if is_sized else capacity + self.usable_blocks
            )
            return
        if offloaded.has_heard:
            history.leave_room(capacity)
        elif reported is not None:
            history.learn(keys, promised, reported)
        history.remember(keys, now)

    @property
    def _tree(self) -> BlockTree:
        return self._reader.tree

    @property
    def _on_history(self) -> bool:
        return not self.has_events or self._silence.has_lasted or self._reader.lacks_full_attention

    def _match(self, prefix: Prefix) -> int:
        tree = self._reader.tree
        if self._doomed is None:
            self._doomed = tree.doomed(self._overflow())
        return tree.match(prefix.keys(self.block_tokens), self._doomed)

    def _hit(self, prefix: Prefix, matched_blocks: int) -> int:
        """The end of a prompt is always computed, and so is the block that holds it."""
        return min(matched_blocks, max(prefix.token_count - self._recomputed_tokens, 0) // self.block_tokens)

    def _overflow(self) -> int:
        """The blocks that the worker must evict for what we have sent, and has not yet said so."""
        tree = self._tree
        unannounced = tree.assumed
        if not self._on_history:
            unannounced += self._last.due_room(self._reader.announced_total)
        return max(min(tree.announced + unannounced - self.usable_blocks, unannounced), 0)

    def _assume(self, claim: Claim, now: float) -> None:
        self._tree.assume(claim.prefix.keys(self.block_tokens), ASSUMED if claim.prefix.exact else ALIAS, now)

    def _footprint(self, claim: Claim, hit_blocks: int, output_tokens: int, now: float) -> Footprint:
        prompt_tokens = claim.prefix.token_count
        prompt_blocks = prompt_tokens // self.block_tokens
        # The last token sampled is never computed.
        full_blocks, rest = divmod(prompt_tokens + max(output_tokens - 1, 0), self.block_tokens)
        footprint = Footprint(now, reply_blocks=full_blocks - prompt_blocks, ends_in_partial_block=rest > 0)
        if claim.prefix.exact:
            footprint.announced_after = claim.announced_before + full_blocks - hit_blocks
            footprint.copied_last_block = claim.matched_blocks == prompt_blocks == hit_blocks + 1
            footprint.last_step_allocated = rest == 1 and output_tokens > 1
        return footprint

    def _check(self, claim: Claim, promised: int, hit: int) -> None:
        if self._reader.is_hybrid:
            # The other groups keep only some checkpoints, so a match is an upper bound.
            self._promised_blocks = self._promised_blocks * _HIT_SHARE_DECAY + promised
            self._hit_blocks = self._hit_blocks * _HIT_SHARE_DECAY + min(hit, promised)
        elif 1 < promised - hit <= self._reader.announced_total - claim.announced_before:
            # Their removal never reached us, so the new copies are the only ones. One block short is
            # no drift: speculative decoding recomputes the last block that it finds.
            self._tree.drop_spare_copies(claim.prefix.keys(self.block_tokens), hit, promised)

    def _remember(self, claim: Claim, hit_last_reply: bool, now: float) -> None:
        """Do to the mirror what the request did to the cache, since no event will."""
        keys = claim.prefix.keys(self.block_tokens)
        if hit_last_reply and 0 < claim.matched_blocks <= len(keys):
            self._tree.forget(keys[claim.matched_blocks - 1] ^ _REPLY_KEY_MASK)  # now it has real keys
        if keys and self._last.reply_blocks:
            first = keys[-1] ^ _REPLY_KEY_MASK
            self._tree.assume([first ^ block for block in range(self._last.reply_blocks)], ASSUMED, now)
        self._assume(claim, now)
        self._tree.shrink_to(self.usable_blocks - self._last.ends_in_partial_block)

    def _heard(self) -> None:
        self._silence.end()
        self._changed()

    def _changed(self) -> None:
        self._doomed = None
        # A bound on memory, for a worker that announces more than it removes. Aliases double a count.
        if len(self._reader.tree) > 3 * self.capacity_blocks:
            self._tree.shrink_to(2 * self.capacity_blocks)
