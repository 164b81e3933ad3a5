"""Tells a router's index of an engine's cache events. In a replay, a block's hash is also its key."""

from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.index import CacheIndex
from warmroute_workers.sim.block_pool import CacheEvent, Removed, Stored, TierRemoved, TierStored
from warmroute_workers.sim.engine import Engine


def feed_index(index: CacheIndex, engine: Engine, events: list[CacheEvent], now: float) -> None:
    layout = engine.layout
    for event in events:
        if isinstance(event, Stored):
            if event.group == layout.full_group and not event.is_partial:
                hashes_before = event.first_block * engine.block_tokens // engine.hash_tokens
                parent = event.request.block_hashes[hashes_before - 1] if hashes_before else None
                index.store(parent, event.hashes, event.hashes, now)
            else:
                _store_checkpoints(index, event)
        elif isinstance(event, TierStored):
            if event.group == layout.full_group and not event.is_partial:
                index.store_in_tier(event.hashes, event.hashes)
            else:
                _store_checkpoints(index, event)
        elif isinstance(event, (Removed, TierRemoved)):
            _remove(index, event, layout)


def _store_checkpoints(index: CacheIndex, event: Stored | TierStored) -> None:
    index.store_checkpoints(event.group, event.hashes, in_tier=isinstance(event, TierStored))
    if event.is_partial:
        index.name_partial_block(event.hashes[0], event.hashes[0])


def _remove(index: CacheIndex, event: Removed | TierRemoved, layout: CacheLayout) -> None:
    in_tier, is_full = isinstance(event, TierRemoved), event.group == layout.full_group
    if is_full:
        (index.remove_from_tier if in_tier else index.remove)(event.hashes)
    if not is_full or layout.match_unit_tokens:  # the index keeps partial blocks with the checkpoints
        index.remove_checkpoints(event.group, event.hashes, in_tier=in_tier)
