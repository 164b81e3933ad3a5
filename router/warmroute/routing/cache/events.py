"""vLLM's KV events, decoded from either encoding: maps (0.24 on) or arrays (before)."""

from typing import Annotated, Any

import msgspec

from warmroute.routing.cache.block_tree import Handle

_TokenId = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]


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


class _LooseBatch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[list[Any] | dict[str, Any]]


_FIELDS = {kind.__name__: kind.__struct_fields__ for kind in (BlockStored, BlockRemoved, AllBlocksCleared)}
_decode_maps = msgspec.msgpack.Decoder(Batch).decode
_decode_loosely = msgspec.msgpack.Decoder(_LooseBatch).decode


def decode_batch(payload: bytes) -> Batch | None:
    """None if the payload is garbled. Events of unknown types and unknown fields are left out."""
    try:
        try:
            return _decode_maps(payload)
        except msgspec.ValidationError:
            loose = _decode_loosely(payload)
            known = [fields for event in loose.events if (fields := _known_fields(event))]
            return Batch(loose.timestamp, msgspec.convert(known, list[Event], builtin_types=(bytes,)))
    # msgspec lets out more than its own errors, for a list as a map's key or a date beyond the calendar.
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError):
        return None


def _known_fields(event: list[Any] | dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(event, dict):
        return event if event.get("type") in _FIELDS else None
    if event and event[0] in _FIELDS:
        return dict(zip(("type", *_FIELDS[event[0]]), event, strict=False))
    return None
