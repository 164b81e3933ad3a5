"""vLLM's KV events, decoded from either encoding: maps (0.24 on) or arrays (before)."""

import contextlib
from typing import Any

import msgspec

from warmroute.routing.cache.events import (
    GARBLED,
    AllBlocksCleared,
    Batch,
    BlockRemoved,
    BlockStored,
    Event,
    LazyBlockStored,
)

_LAZY_FROM_BYTES = 2048  # a smaller batch holds too few ids to gain by it


class _LazyBatch(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: list[LazyBlockStored | BlockRemoved | AllBlocksCleared]


class _LooseBatch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[list[Any] | dict[str, Any]]


_FIELDS = {kind.__name__: kind.__struct_fields__ for kind in (BlockStored, BlockRemoved, AllBlocksCleared)}
_FIELDS["BlockStored"] = _FIELDS["BlockStored"][:-1]  # its last field came after the time of arrays
_decode_maps = msgspec.msgpack.Decoder(Batch).decode
_decode_loosely = msgspec.msgpack.Decoder(_LooseBatch).decode
_decode_lazily = msgspec.msgpack.Decoder(_LazyBatch).decode


def decode_batch(payload: bytes) -> Batch | None:
    """None if the payload is garbled. Events of unknown types and unknown fields are left out."""
    try:
        try:
            return _decode_maps(payload)
        except msgspec.ValidationError:
            loose = _decode_loosely(payload)
            known = [fields for event in loose.events if (fields := _known_fields(event))]
            return Batch(loose.timestamp, msgspec.convert(known, list[Event], builtin_types=(bytes,)))
    except GARBLED:
        return None


def decode_batch_lazily(payload: bytes) -> Batch | None:
    """As `decode_batch`, for events that go to an index: read their ids only through `token_ids_of`."""
    if len(payload) >= _LAZY_FROM_BYTES:
        with contextlib.suppress(*GARBLED):
            batch = _decode_lazily(payload)
            return Batch(batch.timestamp, [*batch.events])
    return decode_batch(payload)


def _known_fields(event: list[Any] | dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(event, dict):
        return event if event.get("type") in _FIELDS else None
    if event and event[0] in _FIELDS:
        return dict(zip(("type", *_FIELDS[event[0]]), event, strict=False))
    return None
