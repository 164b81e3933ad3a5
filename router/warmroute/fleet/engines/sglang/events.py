"""SGLang's KV events, turned into the router's. They differ in the salt's place and the tiers' names."""

import msgspec

from warmroute.routing.cache.events import (
    GARBLED,
    AllBlocksCleared,
    Batch,
    BlockRemoved,
    BlockStored,
    Event,
    TokenId,
)

_MEDIA = {None: "GPU", "GPU": "GPU", "CPU_PINNED": "CPU"}  # all others are storage


class _Event(msgspec.Struct, gc=False):
    type: str
    block_hashes: list[int] = []
    parent_block_hash: int | None = None
    token_ids: list[TokenId] | None = None
    block_size: int | None = None
    medium: str | None = None
    cache_salt: str | None = None
    lora_name: str | None = None


class _Batch(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: list[_Event]


_decode = msgspec.msgpack.Decoder(_Batch).decode


def decode_events(payload: bytes) -> Batch | None:
    try:
        batch = _decode(payload)
    except GARBLED:
        return None
    return Batch(batch.timestamp, [ours for event in batch.events if (ours := _convert(event)) is not None])


def _convert(event: _Event) -> Event | None:
    medium = _MEDIA.get(event.medium, "STORAGE")
    if event.type == "BlockStored":
        # SGLang names the salt in every event. The router's keys, like vLLM's, hash it into the first block.
        is_salted_root = event.cache_salt and event.parent_block_hash is None
        return BlockStored(
            block_hashes=list(event.block_hashes),
            parent_block_hash=event.parent_block_hash,
            token_ids=event.token_ids,
            block_size=event.block_size,
            medium=medium,
            lora_name=event.lora_name,
            extra_keys=[[event.cache_salt]] if is_salted_root else None,
        )
    if event.type == "BlockRemoved":
        return BlockRemoved(list(event.block_hashes), medium)
    return AllBlocksCleared() if event.type == "AllBlocksCleared" else None
