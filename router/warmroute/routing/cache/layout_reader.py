"""Learns a worker's cache layout from its store events, each of which describes its own group."""

from msgspec.structs import replace

from warmroute.routing.cache.claim import Hit
from warmroute.routing.cache.events import BlockStored, token_count_of
from warmroute.routing.cache.groups import CacheGroup, CacheLayout, GroupKind

# vLLM's names for the kinds of group. An unknown kind counts as a state, because a state needs only the block
# that ends at a hit, which every kind needs.
_KINDS: dict[str | None, GroupKind] = {
    None: "full",
    "full_attention": "full",
    "mla_attention": "full",
    "sink_full_attention": "full",
    "sliding_window": "window",
    "sliding_window_mla": "window",
    "chunked_local_attention": "chunked",
}
_MAX_GROUPS = 256  # a bound on memory, against garbled events
# So many hits in a row must be exactly one block short to show a drafter. One alone may be an eviction.
_SHORT_HITS_OF_A_DRAFTER = 2


class LayoutReader:
    """`told` is the layout known before any event, and `chunk_tokens` the span of chunked attention, which no
    event gives.
    """

    def __init__(self, told: CacheLayout, chunk_tokens: int) -> None:
        self.layout = told
        # Each group's `group_idx` in events. These can have gaps, because some groups send no events.
        self.numbers = list(range(len(told.groups)))
        self._told = told
        self._short_hits = 0
        self._chunk_tokens = chunk_tokens
        self.forget()
        # The match unit has no effect until an event shows a state group.
        if not told.is_hybrid:
            self.layout = replace(told, match_unit_tokens=0)

    def forget(self) -> None:
        """The next events describe the groups afresh. Until then the present layout is the best guess."""
        self._groups = dict(enumerate(self._told.groups)) if self._told.is_hybrid else {}
        self._unit_tokens, self._lookahead_tokens = self._told.match_unit_tokens, self._told.lookahead_tokens

    def read(self, event: BlockStored) -> CacheGroup | None:
        """The group of an event from the GPU, or None if the event makes no sense."""
        number, size = event.group_idx or 0, event.block_size or 0
        group = self._groups.get(number)
        if group and size == group.block_tokens and not event.lookahead_token_ids:
            return group
        kind = _KINDS.get(event.kv_cache_spec_kind, "state")
        is_whole = token_count_of(event) == size * len(event.block_hashes) > 0
        if size <= 0 or not 0 <= number < _MAX_GROUPS or (kind == "full" and not is_whole):
            return None
        known = group, self._unit_tokens, self._lookahead_tokens
        group = self._groups[number] = self._with_size(group or self._new_group(kind, event, size), size)
        if event.lookahead_token_ids:
            self._lookahead_tokens = len(event.lookahead_token_ids[0])
        if (group, self._unit_tokens, self._lookahead_tokens) != known:
            self._rebuild()
        return group

    def note_reply(self, hit: Hit, cached_tokens: int) -> None:
        """Learns whether a drafter computes each hit's last block again. No event shows that."""
        layout, surplus_tokens = self.layout, cached_tokens - hit.tokens
        if hit.tokens or surplus_tokens:
            is_one_short = surplus_tokens == -layout.step_tokens and not layout.lookahead_tokens
            self._short_hits = self._short_hits + 1 if is_one_short else 0
        if layout.drops_last_block and surplus_tokens == hit.unserved_tokens == layout.step_tokens:
            self.layout = replace(layout, drops_last_block=False)
        elif self._short_hits == _SHORT_HITS_OF_A_DRAFTER and not layout.drops_last_block:
            self.layout = replace(layout, drops_last_block=True)

    def _new_group(self, kind: GroupKind, event: BlockStored, size: int) -> CacheGroup:
        if kind == "chunked":
            return CacheGroup(kind, size, self._chunk_tokens)
        if kind == "window" and (event.kv_cache_spec_sliding_window or 0) > 0:
            return CacheGroup(kind, size, event.kv_cache_spec_sliding_window or 0)
        # A group may announce a partial block before any whole one, so a size that divides the told block
        # size may be only that of a partial block.
        is_partial = size == self._unit_tokens or kind != "full"
        block_tokens = self._told.block_tokens if is_partial and self._told.block_tokens % size == 0 else size
        return CacheGroup("full" if kind == "full" else "state", block_tokens)

    def _with_size(self, group: CacheGroup, size: int) -> CacheGroup:
        """Of two sizes in one group, the smaller is that of its partial blocks."""
        smaller, larger = sorted((size, group.block_tokens))
        if group.kind == "state" and smaller < larger and larger % smaller == 0:
            self._unit_tokens = smaller
        return replace(group, block_tokens=larger)

    def _rebuild(self) -> None:
        self.numbers = sorted(self._groups)
        groups = tuple(self._groups[number] for number in self.numbers)
        has_states = any(group.kind == "state" for group in groups)
        self.layout = CacheLayout(
            groups,
            self._unit_tokens if has_states else 0,
            self._lookahead_tokens,
            self.layout.drops_last_block and not self._lookahead_tokens,
        )
