"""Turns the events of slower tiers into blocks under our own keys, mostly found by the GPU's handles."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from math import gcd
from operator import attrgetter

from warmroute.routing.cache.block_tree import BlockTree, Handle, Run
from warmroute.routing.cache.events import BlockStored
from warmroute.routing.cache.offload import CPU, STORAGE, OffloadedBlocks

_SAMPLED_EVENTS = 8  # of each batch, to learn the length of a chunk


class TierReader:
    """`guess_keys` gives an event's keys from its tokens and its parent's key, or None without tokens."""

    def __init__(
        self, blocks: OffloadedBlocks, guess_keys: Callable[[BlockStored, int | None], Sequence[int] | None]
    ) -> None:
        self._blocks = blocks
        self._guess_keys = guess_keys
        self._chunk_blocks = 0  # divides every chunk length, and every distance between chunks, so far

    def store(self, events: Sequence[BlockStored], tree: BlockTree) -> None:
        if self._chunk_blocks != 1:
            self._learn_chunk(events, tree)
        for name, group in groupby(events, attrgetter("medium")):
            self._store(medium_of(name), list(group), tree)

    def note_device_store(self, handles: Sequence[Handle], tree: BlockTree) -> None:
        """Corrects guessed keys. Blocks from disk or a peer reach the CPU tier first, but only the GPU's
        event has their salt.
        """
        if guessed := self._blocks.unconfirmed.intersection(handles):
            keys = tree.keys_of(guessed)
            self._blocks.confirm((handle, keys[handle]) for handle in guessed if handle in keys)

    def _store(self, medium: str, events: list[BlockStored], tree: BlockTree) -> None:
        blocks, handles = self._blocks, [handle for event in events for handle in event.block_hashes]
        if medium == CPU:
            blocks.settle_reset(event.block_hashes[-1] for event in events)
        on_device = tree.keys_of(handles)
        if None not in (keys := list(map(on_device.get, handles))):  # the usual case
            blocks.store(medium, zip(handles, keys, strict=True))
            return
        for event in events:
            handles = event.block_hashes
            keys = [on_device.get(handle) or blocks.key_of(handle) for handle in handles]
            if None in keys:
                blocks.guess(medium, zip(handles, self._guess(event, tree) or keys, strict=True))
            else:
                blocks.store(medium, zip(handles, keys, strict=True))

    def _guess(self, event: BlockStored, tree: BlockTree) -> Sequence[int] | None:
        if (parent := event.parent_block_hash) is None:
            return self._guess_keys(event, None)
        if (parent_key := self._blocks.key_of(parent)) is None:
            parent_key = tree.key_of(parent)
        return None if parent_key is None else self._guess_keys(event, parent_key)

    def _learn_chunk(self, events: Sequence[BlockStored], tree: BlockTree) -> None:
        ends: defaultdict[Run, list[int]] = defaultdict(list)
        for event in events[:_SAMPLED_EVENTS]:
            if event.block_size or len(event.block_hashes) > 1:  # it names every block
                self._chunk_blocks = gcd(self._chunk_blocks, len(event.block_hashes))
            elif place := tree.place_of(event.block_hashes[0]):
                ends[place[0]].append(place[1])
        for offsets in ends.values():
            self._chunk_blocks = gcd(self._chunk_blocks, *(offset - offsets[0] for offset in offsets))
        self._blocks.chunk_blocks = self._chunk_blocks or 1
        if ends:
            self._blocks.named_every = self._blocks.chunk_blocks


def medium_of(name: str | None) -> str:
    return CPU if name == CPU else STORAGE
