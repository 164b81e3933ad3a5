"""The KV events that an index reads. Each engine decodes its own into these."""

from typing import Annotated, Any

import msgspec

from warmroute.routing.cache.block_tree import Handle

TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]


# vLLM's events decode straight into these, to save a copy, so the fields keep its names and order.
class BlockStored(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[Handle]
    parent_block_hash: Handle | None = None
    token_ids: list[TokenId] | None = None
    block_size: int | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    # With a drafter: for each block, the tokens after it that its hash covers.
    lookahead_token_ids: list[list[TokenId]] | None = None


class LazyBlockStored(BlockStored, tag="BlockStored"):
    """Its ids are still encoded, since the index seldom needs them for a prompt that it has sent itself."""

    token_ids: msgspec.Raw = msgspec.Raw(b"\xc0")  # type: ignore[assignment]


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[Handle]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(msgspec.Struct, tag=True, gc=False):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class Batch(msgspec.Struct, array_like=True, gc=False):
    """The events of one engine step."""

    timestamp: float
    events: list[Event]


_decode_ids = msgspec.msgpack.Decoder(list[TokenId] | None).decode
# msgspec lets out more than its own errors, for a list as a map's key or a date beyond the calendar.
GARBLED = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)


def token_ids_of(event: BlockStored) -> list[int]:
    """Empty if there are none, or they are garbled."""
    if not isinstance(event, LazyBlockStored):
        return event.token_ids or []
    try:
        return _decode_ids(event.token_ids) or []
    except GARBLED:
        return []


def token_count_of(event: BlockStored) -> int:
    if not isinstance(event, LazyBlockStored):
        return len(event.token_ids or ())
    head = bytes(memoryview(event.token_ids)[:5])  # msgpack has three headers for a list
    if 0x90 <= head[0] <= 0x9F:
        return head[0] - 0x90
    return int.from_bytes(head[1 : {0xDC: 3, 0xDD: 5}.get(head[0], 1)])
