"""Turns KV events into blocks under our own keys."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from warmroute.routing.cache.block_tree import BlockTree, Handle
from warmroute.routing.cache.checkpoints import DeviceCheckpoints, InnerBlocks
from warmroute.routing.cache.events import (
    BlockRemoved,
    BlockStored,
    Event,
    LazyBlockStored,
    token_count_of,
    token_ids_of,
)
from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.keys import TOKEN_BYTES, TokenPrefix, block_key, chain_keys, root_key
from warmroute.routing.cache.layout_reader import LayoutReader
from warmroute.routing.cache.offload import OffloadedBlocks
from warmroute.routing.cache.own_prompts import OwnPrompts
from warmroute.routing.cache.tier_reader import TierReader, medium_of

_ON_DEVICE = frozenset({None, "GPU"})  # vLLM calls the device "GPU" on every backend
# Tiers do not report their size. To bound memory, we track at most this many times the GPU's blocks in each.
_OFFLOAD_CAPACITIES = 32
# An event with fewer tokens is decoded and hashed, which is cheaper than finding it among our prompts.
_RECOGNISED_FROM_TOKENS = 256


class EventReader:
    """Keeps the first full-attention group's blocks in `tree`, and all others as checkpoints."""

    def __init__(self, model: str, layouts: LayoutReader, capacity_blocks: int, tier_blocks: int) -> None:
        self._model = model
        self._capacity_blocks = capacity_blocks
        self._max_tier_blocks = max(_OFFLOAD_CAPACITIES * capacity_blocks, tier_blocks)
        self._layouts = layouts
        self.announced_total = 0  # every stored block so far, whether we could place it or not
        self.recognised_total = 0  # of those, the ones whose keys a prompt of ours had ready
        self._prompts = OwnPrompts()
        self._adopt(layouts.layout)
        self.reset()

    def reset(self) -> None:
        self._clear_device()
        self.offloaded = OffloadedBlocks(self._max_tier_blocks)
        self.inner_blocks = InnerBlocks(self._is_cached)
        self._tiers = TierReader(self.offloaded, self._guess_keys)

    def expect(self, claim: Hashable, prefix: TokenPrefix, cached_blocks: int = 0) -> None:
        """Note a prompt that the worker is running, so that its events can be recognised without hashing."""
        self._prompts.add(claim, prefix, cached_blocks)

    def stop_expecting(self, claim: Hashable, *, events_due: bool) -> None:
        self._prompts.end(claim, events_due=events_due)

    def read(self, events: Iterable[Event], now: float) -> None:
        # Removals and a tier's stores come one block or chunk to an event, and are cheaper in bulk.
        removed: list[Handle] = []
        offloaded: list[BlockStored] = []
        for event in events:
            # Removals are most events, and an `isinstance` that fails is slow.
            if (
                type(event) is not BlockRemoved
                and isinstance(event, BlockStored)
                and event.medium not in _ON_DEVICE
            ):
                self._sort_tier_store(event, offloaded)
                continue
            if offloaded:
                self._tiers.store(offloaded, self.tree)
                offloaded = []
            if type(event) is BlockRemoved:
                group = event.group_idx or 0
                if event.medium not in _ON_DEVICE:
                    self._remove_from_tier(medium_of(event.medium), group, event.block_hashes)
                    continue
                if group == self._tree_group:
                    removed += event.block_hashes
                if self._is_hybrid:
                    self.checkpoints.remove(group, event.block_hashes)
                continue
            if removed:
                self.tree.evict(removed)
                removed = []
            if isinstance(event, BlockStored):
                self._store_on_device(event, now)
            else:
                self._clear_device()
                self.offloaded.note_reset()
        if offloaded:
            self._tiers.store(offloaded, self.tree)
        if removed:
            self.tree.evict(removed)

    def store_checkpoints(self, group: int, handles: Sequence[Handle], block_tokens: int) -> None:
        self.checkpoints.store(group, handles)
        # Until the full-attention group's first event, any group's blocks may turn out to be the smaller
        # ones.
        if block_tokens < self.block_tokens or self._tree_group is None:
            self.inner_blocks.link(handles)

    def _clear_device(self) -> None:
        self.tree = BlockTree()
        self.checkpoints = DeviceCheckpoints(2 * self._capacity_blocks)

    def _adopt(self, layout: CacheLayout) -> None:
        self._layout = layout
        self._is_hybrid = layout.is_hybrid
        self._tree_group = None if layout.full_group is None else self._layouts.numbers[layout.full_group]
        self.block_tokens, self._lookahead_tokens = layout.block_tokens, layout.lookahead_tokens

    def _is_cached(self, handle: Handle) -> bool:
        return self.checkpoints.holds_anywhere(handle) or any(
            self.offloaded.has_checkpoint(group, handle, with_storage=True) for group in self._layouts.numbers
        )

    def _store_on_device(self, event: BlockStored, now: float) -> None:
        group = self._layouts.read(event)
        if self._layouts.layout is not self._layout:
            keyed_by = self.block_tokens, self._lookahead_tokens
            self._adopt(self._layouts.layout)
            if keyed_by != (self.block_tokens, self._lookahead_tokens):
                self.tree = BlockTree()
        if group is None or not event.block_hashes:
            return
        number, is_partial = event.group_idx or 0, event.block_size != group.block_tokens
        if number == self._tree_group and not is_partial:
            self._store(event, now)
            if self.offloaded.unconfirmed:
                self._tiers.note_device_store(event.block_hashes, self.tree)
        elif self._is_hybrid:
            self.store_checkpoints(number, event.block_hashes, group.block_tokens)
            if is_partial:
                tokens = self._hashed_tokens(event)
                self.inner_blocks.place_partial(event.block_hashes[-1], tokens, self._units_ending_in(tokens))

    def _units_ending_in(self, tokens: bytes) -> list[int]:
        """Our keys for the open prompts that would leave a partial block with these last tokens."""
        layout = self._layout
        unit, ahead = layout.step_tokens, layout.lookahead_tokens
        places = [
            (prefix, end)
            for prefix in self._prompts
            if (end := max(layout.checkpoint_positions(prefix.token_count), default=0))
            and prefix.ids_between(end - unit + ahead, end + ahead).tobytes() == tokens
        ]
        # Only some kernels announce a state at the end of a whole block in this way, so those come last.
        places.sort(key=lambda place: place[1] % self.block_tokens == 0)
        return [prefix.keys(unit, ahead)[end // unit - 1] for prefix, end in places]

    def _sort_tier_store(self, event: BlockStored, whole_blocks: list[BlockStored]) -> None:
        """Takes in a tier's checkpoint or partial block at once, and adds other events to `whole_blocks`."""
        if not event.block_hashes:
            return
        group, last = event.group_idx or 0, event.block_hashes[-1]
        is_partial = self._is_hybrid and (
            0 < (event.block_size or 0) < self.block_tokens
            or (self.inner_blocks.is_partial(last) and self.tree.place_of(last) is None)
        )
        if is_partial or group != (self._tree_group or 0):
            self.offloaded.store_checkpoints(medium_of(event.medium), group, [last])
        else:
            whole_blocks.append(event)

    def _remove_from_tier(self, medium: str, group: int, handles: Sequence[Handle]) -> None:
        if group == (self._tree_group or 0):
            self.offloaded.remove(medium, handles)
        if self._is_hybrid:
            self.offloaded.remove_checkpoints(medium, group, handles)

    def _store(self, event: BlockStored, now: float) -> None:
        handles, parent = event.block_hashes, event.parent_block_hash
        self.announced_total += len(handles)
        if isinstance(event, LazyBlockStored) and (keys := self._own_keys(event)):
            self.recognised_total += len(handles)
            self.tree.store(parent, handles, keys, now)
            return
        tokens = self._hashed_tokens(event)
        if len(tokens) != self.block_tokens * len(handles) * TOKEN_BYTES:
            return
        is_one_plain_block = len(handles) == 1 and not any(event.extra_keys or ())
        if is_one_plain_block and self.tree.append(parent, handles[0], tokens, now):
            return
        parent_key = self._root(event) if parent is None else self.tree.key_of(parent)
        if parent_key is None and parent is not None:
            parent_key = self._recognise_parent(parent, tokens)
        if parent_key is not None:
            self.tree.store(parent, handles, self._keys(event, parent_key, tokens), now)

    def _hashed_tokens(self, event: BlockStored) -> bytes:
        """The event's ids, packed. With a drafter they are shifted, as in `TokenPrefix.keys`."""
        ids = token_ids_of(event)
        if self._lookahead_tokens and event.lookahead_token_ids:
            ids = (ids + event.lookahead_token_ids[-1])[self._lookahead_tokens :]
        return _pack(ids)

    def _own_keys(self, event: LazyBlockStored) -> array[int] | None:
        """The event's keys, if it stores a part of a prompt that we sent, whose keys we have already."""
        parent, block_count = event.parent_block_hash, len(event.block_hashes)
        token_count = block_count * self.block_tokens
        if token_count < _RECOGNISED_FROM_TOKENS or self._lookahead_tokens or _has_media(event):
            return None
        if token_count_of(event) != token_count:
            return None
        if (parent_key := self._root(event) if parent is None else self.tree.key_of(parent)) is None:
            return None
        return self._prompts.keys_of(bytes(event.token_ids), parent_key, block_count, self.block_tokens)

    def _recognise_parent(self, parent: Handle, tokens: bytes) -> int | None:
        """The key of a parent that was stored before we listened, if these tokens end a prompt of ours."""
        found, ahead = {}, self._lookahead_tokens
        for prefix in self._prompts:
            if depth := _depth_of_ending(prefix, tokens, self.block_tokens, ahead):
                keys = prefix.keys(self.block_tokens, ahead)
                if self.tree.is_assumed(keys, depth - 1):
                    found[keys[depth - 1]] = keys, depth - 1
        if len(found) != 1:  # a wrong guess would last, while the next turn brings another chance
            return None
        key, (keys, depth) = found.popitem()
        self.tree.name(keys, depth, parent)
        return key

    def _guess_keys(self, event: BlockStored, parent_key: int | None) -> Sequence[int] | None:
        tokens = self._hashed_tokens(event)
        if len(tokens) != self.block_tokens * len(event.block_hashes) * TOKEN_BYTES:
            return None
        return self._keys(event, self._root(event) if parent_key is None else parent_key, tokens)

    def _root(self, event: BlockStored) -> int:
        adapter = event.lora_name or (f"#{event.lora_id}" if event.lora_id else None)
        extras = _extras(event, 0) if event.extra_keys else []
        root = root_key(self._model, adapter, next((key for key in extras if isinstance(key, str)), None))
        ahead = self._lookahead_tokens
        return block_key(root, _pack(token_ids_of(event)[:ahead])) if ahead else root

    def _keys(self, event: BlockStored, parent_key: int, tokens: bytes) -> array[int]:
        if not _has_media(event):
            return chain_keys(parent_key, tokens, self.block_tokens)
        # Two images have the same placeholder tokens, and only their extra keys tell them apart.
        keys, size = array("Q"), self.block_tokens * TOKEN_BYTES
        for block in range(len(event.block_hashes)):
            if media := [key for key in _extras(event, block) if not isinstance(key, str)]:
                parent_key ^= root_key(ascii(media), None, None)
            keys += chain_keys(parent_key, tokens[block * size : (block + 1) * size], self.block_tokens)
            parent_key = keys[-1]
        return keys


def _pack(token_ids: list[int]) -> bytes:
    return _packer(len(token_ids))(*token_ids)  # twice as fast as an array


@lru_cache(maxsize=256)
def _packer(token_count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{token_count}I").pack


def _has_media(event: BlockStored) -> bool:
    return any(not isinstance(key, str) for keys in filter(None, event.extra_keys or ()) for key in keys)


def _extras(event: BlockStored, block: int) -> list[Any]:
    """A block's extra keys without the adapter's name, which vLLM puts first and does not tag."""
    all_extras = event.extra_keys or []
    extras = (all_extras[block] if block < len(all_extras) else None) or []
    return extras[1:] if event.lora_name and extras[:1] == [event.lora_name] else extras


def _depth_of_ending(prefix: TokenPrefix, tokens: bytes, block_tokens: int, ahead: int) -> int | None:
    """The block at which `tokens` start, if they run to the prompt's last full block or on into the reply.

    Earlier chunks of a prefill are not looked for: repetitive text would match in many places.
    """
    size, full_blocks = block_tokens * TOKEN_BYTES, (prefix.token_count - ahead) // block_tokens
    first = max(full_blocks - len(tokens) // size, 0)
    ending = prefix.tokens_from(first * block_tokens + ahead)
    if ending.startswith(tokens):
        return first
    start = -1
    while (start := ending.find(tokens[:size], start + 1)) >= 0:
        if start % size == 0 and tokens.startswith(ending[start:]):
            return first + start // size
        start += size - 1 - start % size
    partial_block = ending[(full_blocks - first) * size :]
    return full_blocks if partial_block and tokens.startswith(partial_block) else None
