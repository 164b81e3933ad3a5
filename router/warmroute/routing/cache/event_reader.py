"""Turns KV events into blocks under our own keys."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from warmroute.routing.cache.block_tree import BlockTree, Handle
from warmroute.routing.cache.events import (
    BlockRemoved,
    BlockStored,
    Event,
    LazyBlockStored,
    token_count_of,
    token_ids_of,
)
from warmroute.routing.cache.keys import TOKEN_BYTES, TokenPrefix, chain_keys, root_key
from warmroute.routing.cache.offload import OffloadedBlocks
from warmroute.routing.cache.own_prompts import OwnPrompts
from warmroute.routing.cache.tier_reader import TierReader, medium_of

_ON_DEVICE = frozenset({None, "GPU"})  # "GPU" on every backend
_FULL_ATTENTION = frozenset({None, "full_attention", "mla_attention", "sink_full_attention"})
_OFFLOAD_CAPACITIES = 32  # tiers do not report their size; this bounds each, in multiples of the device's
_RECOGNISED_FROM_TOKENS = 256  # decoding fewer is cheaper than looking among our prompts


class EventReader:
    """Follows the full-attention group of a cache. The other groups skip blocks, and cannot be keyed."""

    def __init__(self, model: str, block_tokens: int, capacity_blocks: int, tier_blocks: int = 0) -> None:
        self._model = model
        self._max_tier_blocks = max(_OFFLOAD_CAPACITIES * capacity_blocks, tier_blocks)
        self.block_tokens = block_tokens
        self.announced_total = 0  # every stored block so far, whether we could place it or not
        self.recognised_total = 0  # of those, the ones whose keys a prompt of ours had ready
        self._prompts = OwnPrompts()
        self.reset()

    def reset(self) -> None:
        self.tree = BlockTree()
        self.offloaded = OffloadedBlocks(self._max_tier_blocks)
        self._tiers = TierReader(self.offloaded, self._guess_keys)
        self.is_hybrid = False
        self._group: int | None = None

    @property
    def lacks_full_attention(self) -> bool:
        return self.is_hybrid and self._group is None

    def expect(self, claim: Hashable, prefix: TokenPrefix, cached_blocks: int = 0) -> None:
        """Note a prompt that the worker is running, to know its blocks again."""
        self._prompts.add(claim, prefix, cached_blocks)

    def stop_expecting(self, claim: Hashable, *, events_due: bool) -> None:
        self._prompts.end(claim, events_due=events_due)

    def read(self, events: Iterable[Event], now: float) -> None:
        # Both come a block or a chunk to an event, and are cheaper together.
        removed: list[Handle] = []
        offloaded: list[BlockStored] = []
        for event in events:
            # Removals are most events, and an `isinstance` that fails is slow.
            if (
                type(event) is not BlockRemoved
                and isinstance(event, BlockStored)
                and event.medium not in _ON_DEVICE
            ):
                if event.block_hashes and (event.group_idx or 0) == (self._group or 0):
                    offloaded.append(event)
                continue
            if offloaded:
                self._tiers.store(offloaded, self.tree)
                offloaded = []
            if type(event) is BlockRemoved:
                if event.medium not in _ON_DEVICE:
                    if (event.group_idx or 0) == (self._group or 0):
                        self.offloaded.remove(medium_of(event.medium), event.block_hashes)
                elif (event.group_idx or 0) == self._group:
                    removed += event.block_hashes
                continue
            if removed:
                self.tree.evict(removed)
                removed = []
            if not isinstance(event, BlockStored):
                self.tree = BlockTree()
                self.offloaded.note_reset()
            elif self._follows(event):
                self._store(event, now)
                if self.offloaded.unconfirmed:
                    self._tiers.note_device_store(event.block_hashes, self.tree)
        if offloaded:
            self._tiers.store(offloaded, self.tree)
        if removed:
            self.tree.evict(removed)

    def _follows(self, event: BlockStored) -> bool:
        """Whether the event holds full blocks of our group. The first such event sets group and size."""
        group, size = event.group_idx or 0, event.block_size
        if event.kv_cache_spec_kind not in _FULL_ATTENTION:
            self.is_hybrid = True
            return False
        if not size or not event.block_hashes or token_count_of(event) != size * len(event.block_hashes):
            return False
        if self._group is None or (group == self._group and size > self.block_tokens):
            self._group = group
            if size != self.block_tokens:
                self.block_tokens, self.tree = size, BlockTree()
        return group == self._group and size == self.block_tokens  # a smaller one is a partial block

    def _store(self, event: BlockStored, now: float) -> None:
        handles, parent = event.block_hashes, event.parent_block_hash
        self.announced_total += len(handles)
        if isinstance(event, LazyBlockStored) and (keys := self._own_keys(event)):
            self.recognised_total += len(handles)
            self.tree.store(parent, handles, keys, now)
            return
        if not (tokens := _packed(event)):
            return
        is_one_plain_block = len(handles) == 1 and not any(event.extra_keys or ())
        if is_one_plain_block and self.tree.append(parent, handles[0], tokens, now):
            return
        parent_key = self._root(event) if parent is None else self.tree.key_of(parent)
        if parent_key is None and parent is not None:
            parent_key = self._recognise_parent(parent, tokens)
        if parent_key is not None:
            self.tree.store(parent, handles, self._keys(event, parent_key, tokens), now)

    def _own_keys(self, event: LazyBlockStored) -> array[int] | None:
        parent, block_count = event.parent_block_hash, len(event.block_hashes)
        if block_count * self.block_tokens < _RECOGNISED_FROM_TOKENS or _has_media(event):
            return None
        if (parent_key := self._root(event) if parent is None else self.tree.key_of(parent)) is None:
            return None
        return self._prompts.keys_of(bytes(event.token_ids), parent_key, block_count, self.block_tokens)

    def _recognise_parent(self, parent: Handle, tokens: bytes) -> int | None:
        """The key of a parent that was stored before we listened, if these tokens end a prompt of ours."""
        found = {}
        for prefix in self._prompts:
            if depth := _depth_of_ending(prefix, tokens, self.block_tokens):
                keys = prefix.keys(self.block_tokens)
                if self.tree.is_assumed(keys, depth - 1):
                    found[keys[depth - 1]] = keys, depth - 1
        if len(found) != 1:  # a wrong guess would last, while the next turn brings another chance
            return None
        key, (keys, depth) = found.popitem()
        self.tree.name(keys, depth, parent)
        return key

    def _guess_keys(self, event: BlockStored, parent_key: int | None) -> Sequence[int] | None:
        tokens = _packed(event)
        if len(tokens) != self.block_tokens * len(event.block_hashes) * TOKEN_BYTES:
            return None
        return self._keys(event, self._root(event) if parent_key is None else parent_key, tokens)

    def _root(self, event: BlockStored) -> int:
        adapter = event.lora_name or (f"#{event.lora_id}" if event.lora_id else None)
        extras = _extras(event, 0) if event.extra_keys else []
        return root_key(self._model, adapter, next((key for key in extras if isinstance(key, str)), None))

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


def _packed(event: BlockStored) -> bytes:
    token_ids = token_ids_of(event)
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


def _depth_of_ending(prefix: TokenPrefix, tokens: bytes, block_tokens: int) -> int | None:
    """The block at which `tokens` start, if they run to the prompt's last full block or on into the reply.

    Earlier chunks of a prefill are not looked for: repetitive text would match in many places.
    """
    size, full_blocks = block_tokens * TOKEN_BYTES, prefix.token_count // block_tokens
    first = max(full_blocks - len(tokens) // size, 0)
    ending = prefix.tokens_from(first * block_tokens)
    if ending.startswith(tokens):
        return first
    start = -1
    while (start := ending.find(tokens[:size], start + 1)) >= 0:
        if start % size == 0 and tokens.startswith(ending[start:]):
            return first + start // size
        start += size - 1 - start % size
    partial_block = ending[(full_blocks - first) * size :]
    return full_blocks if partial_block and tokens.startswith(partial_block) else None
