"""A sequence's block hashes, and the engine's cache events as vLLM writes them."""

from array import array
from collections.abc import Iterator
from typing import Protocol

import xxhash

from warmroute.request import JsonObject
from warmroute.routing.cache.groups import CacheLayout
from warmroute_workers.sim.block_pool import CacheEvent, Removed, Stored, TierRemoved, TierStored
from warmroute_workers.sim.kv_cache import tokens_per_hash
from warmroute_workers.sim.server.adapters import Adapter

_KINDS = {
    "full": "full_attention",
    "window": "sliding_window",
    "chunked": "chunked_local_attention",
    "state": "mamba",
}


class Tokens(Protocol):
    """What the owner of each request tells about its contents."""

    ids: "array[int]"  # prompt and output
    adapter: str | None
    salt: str | None
    weights: Adapter | None


def block_hashes(tokens: Tokens, layout: CacheLayout) -> list[int]:
    """The worker's hashes. They differ from the router's keys on purpose, since the router must treat them as
    opaque.
    """
    data, width = tokens.ids.tobytes(), tokens.ids.itemsize
    size = tokens_per_hash(layout) * width
    covered = size + layout.lookahead_tokens * width
    path = tokens.weights and tokens.weights.path
    previous = xxhash.xxh64_intdigest(ascii((tokens.adapter, path, tokens.salt)).encode())
    return [
        previous := xxhash.xxh64_intdigest(data[start : start + covered], previous)
        for start in range(0, len(data) - covered + 1, size)
    ]


def as_vllm(event: CacheEvent, layout: CacheLayout) -> Iterator[JsonObject]:
    if isinstance(event, Stored):
        yield _stored(event, layout)
    elif isinstance(event, Removed):
        for block_hash in event.hashes:
            yield _removed([block_hash], "GPU", event.group)
    elif isinstance(event, TierStored):
        # One event for each block, in no useful order.
        for at in reversed(range(len(event.hashes))):
            yield _stored_in_tier(event, at, layout)
    elif isinstance(event, TierRemoved):
        yield _removed(event.hashes, "CPU", event.group)
    else:
        yield {"type": "AllBlocksCleared"}


def _removed(hashes: list[int], medium: str, group: int) -> JsonObject:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "group_idx": group}


def _stored(event: Stored, layout: CacheLayout) -> JsonObject:
    """A BlockStored event. As in vLLM, its `token_ids` include those of skipped blocks."""
    tokens: Tokens = event.request.owner
    group, hash_tokens = layout.groups[event.group], tokens_per_hash(layout)
    size = hash_tokens if event.is_partial else group.block_tokens
    start = event.first_block * size
    end = start + (len(event.hashes) + len(event.skipped_blocks)) * size
    ends = [(number + 1) * size for number in event.kept_blocks]
    adapter_keys = [tokens.adapter] if tokens.adapter else []
    salt_keys = [tokens.salt] if tokens.salt else []
    fields: JsonObject = {
        "type": "BlockStored",
        "block_hashes": event.hashes,
        "parent_block_hash": event.request.block_hashes[start // hash_tokens - 1] if start else None,
        "token_ids": tokens.ids[start:end].tolist(),
        "block_size": size,
        "lora_id": tokens.weights.number if tokens.weights else None,
        "medium": "GPU",
        "lora_name": tokens.adapter,
        "extra_keys": [adapter_keys + salt_keys * (each == size) or None for each in ends],
        "group_idx": event.group,
        "kv_cache_spec_kind": _KINDS[group.kind],
    }
    if not ends:
        del fields["extra_keys"]
    if group.kind == "window":
        fields["kv_cache_spec_sliding_window"] = group.span_tokens
    if lookahead := layout.lookahead_tokens:
        fields["lookahead_token_ids"] = [tokens.ids[each : each + lookahead].tolist() for each in ends]
    return fields


def _stored_in_tier(event: TierStored, at: int, layout: CacheLayout) -> JsonObject:
    """A tier's event for one block. As in vLLM, it has no `extra_keys`, and so no salt. Only full attention's
    events have tokens.
    """
    one = Stored(
        event.request, event.first_block + at, event.hashes[at : at + 1], event.group, event.is_partial
    )
    fields = _stored(one, layout) | {"medium": "CPU"}
    del fields["extra_keys"]
    if layout.groups[event.group].kind != "full":
        fields |= {"parent_block_hash": None, "token_ids": [], "block_size": 0}
    return fields
