"""vLLM's KV events, decoded from either encoding: maps (0.24 on) or arrays (before)."""

import contextlib
from typing import Annotated, Any

import msgspec

from warmroute.routing.cache.block_tree import Handle

_TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]

_LAZY_FROM_BYTES = 2048  # a smaller batch holds too few ids to gain by it


# The order of the fields is that of the array encoding.
class BlockStored(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[Handle]
    parent_block_hash: Handle | None = None
    token_ids: list[_TokenId] | None = None
    block_size: int | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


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


class _LazyBatch(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: list[LazyBlockStored | BlockRemoved | AllBlocksCleared]


class _LooseBatch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[list[Any] | dict[str, Any]]


_FIELDS = {kind.__name__: kind.__struct_fields__ for kind in (BlockStored, BlockRemoved, AllBlocksCleared)}
_decode_maps = msgspec.msgpack.Decoder(Batch).decode
_decode_loosely = msgspec.msgpack.Decoder(_LooseBatch).decode
_decode_lazily = msgspec.msgpack.Decoder(_LazyBatch).decode
_decode_ids = msgspec.msgpack.Decoder(list[_TokenId] | None).decode
# msgspec lets out more than its own errors, for a list as a map's key or a date beyond the calendar.
_GARBLED = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)


def decode_batch(payload: bytes) -> Batch | None:
    """None if the payload is garbled. Events of unknown types and unknown fields are left out."""
    try:
        try:
            return _decode_maps(payload)
        except msgspec.ValidationError:
            loose = _decode_loosely(payload)
            known = [fields for event in loose.events if (fields := _known_fields(event))]
            return Batch(loose.timestamp, msgspec.convert(known, list[Event], builtin_types=(bytes,)))
    except _GARBLED:
        return None


def decode_batch_lazily(payload: bytes) -> Batch | None:
    """As `decode_batch`, for events that go to an index: read their ids only through `token_ids_of`."""
    if len(payload) >= _LAZY_FROM_BYTES:
        with contextlib.suppress(*_GARBLED):
            batch = _decode_lazily(payload)
            return Batch(batch.timestamp, [*batch.events])
    return decode_batch(payload)


def token_ids_of(event: BlockStored) -> list[int]:
    """Empty if there are none, or they are garbled."""
    if not isinstance(event, LazyBlockStored):
        return event.token_ids or []
    try:
        return _decode_ids(event.token_ids) or []
    except _GARBLED:
        return []


def token_count_of(event: BlockStored) -> int:
    if not isinstance(event, LazyBlockStored):
        return len(event.token_ids or ())
    head = bytes(memoryview(event.token_ids)[:5])  # msgpack has three headers for a list
    if 0x90 <= head[0] <= 0x9F:
        return head[0] - 0x90
    return int.from_bytes(head[1 : {0xDC: 3, 0xDD: 5}.get(head[0], 1)])


def _known_fields(event: list[Any] | dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(event, dict):
        return event if event.get("type") in _FIELDS else None
    if event and event[0] in _FIELDS:
        return dict(zip(("type", *_FIELDS[event[0]]), event, strict=False))
    return None
