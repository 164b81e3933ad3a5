"""Turns the events of slower tiers into blocks under our own keys, mostly by what the device announced."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import gcd

from warmroute.routing.cache.block_tree import BlockTree, Handle, Run
from warmroute.routing.cache.events import BlockStored
from warmroute.routing.cache.offload import CPU, STORAGE, OffloadedBlocks


class TierReader:
    """`guess_keys` gives an event's keys from its tokens and its parent's key, or None without tokens."""

    def __init__(
        self, blocks: OffloadedBlocks, guess_keys: Callable[[BlockStored, int | None], Sequence[int] | None]
    ) -> None:
        self._blocks = blocks
        self._guess_keys = guess_keys
        self._chunk_blocks = 0  # divides every chunk length, and every distance between chunks, so far

    def store(self, events: Sequence[BlockStored], tree: BlockTree) -> None:
        blocks = self._blocks
        places = tree.locate([handle for event in events for handle in event.block_hashes])
        self._learn_chunk(events, places)
        for event in events:
            handles, medium = event.block_hashes, medium_of(event.medium)
            keys = [
                place[0].keys[place[1]] if (place := places.get(handle)) else blocks.key_of(handle)
                for handle in handles
            ]
            if medium == CPU:
                blocks.settle_reset(handles[-1])
            if None in keys:
                blocks.guess(medium, zip(handles, self._guess(event, tree) or keys, strict=True))
            else:
                blocks.store(medium, zip(handles, keys, strict=True))

    def note_device_store(self, handles: Sequence[Handle], tree: BlockTree) -> None:
        """Blocks from disk or a peer reach the CPU tier first. Only the device's event has their salt."""
        if guessed := self._blocks.unconfirmed.intersection(handles):
            places = tree.locate(guessed)
            self._blocks.confirm((handle, run.keys[offset]) for handle, (run, offset) in places.items())

    def _guess(self, event: BlockStored, tree: BlockTree) -> Sequence[int] | None:
        if (parent := event.parent_block_hash) is None:
            return self._guess_keys(event, None)
        if (parent_key := self._blocks.key_of(parent)) is None:
            parent_key = tree.key_of(parent)
        return None if parent_key is None else self._guess_keys(event, parent_key)

    def _learn_chunk(self, events: Sequence[BlockStored], places: dict[Handle, tuple[Run, int]]) -> None:
        ends: defaultdict[Run, list[int]] = defaultdict(list)
        for event in events:
            if event.block_size or len(event.block_hashes) > 1:  # it names every block
                self._chunk_blocks = gcd(self._chunk_blocks, len(event.block_hashes))
            elif place := places.get(event.block_hashes[0]):
                ends[place[0]].append(place[1])
        for offsets in ends.values():
            self._chunk_blocks = gcd(self._chunk_blocks, *(offset - offsets[0] for offset in offsets))
        self._blocks.chunk_blocks = self._chunk_blocks or 1
        if ends:
            self._blocks.named_every = self._blocks.chunk_blocks


def medium_of(name: str | None) -> str:
    return CPU if name == CPU else STORAGE
