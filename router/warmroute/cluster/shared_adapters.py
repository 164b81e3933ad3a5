"""Keeps the registered LoRA adapters of all replicas alike.

Each replica holds the last change to each adapter, deletions included, and the later of two wins. So Redis
is only a meeting place, which any replica can refill.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from warmroute.cluster.redis_link import RedisLink
from warmroute.fleet.adapters import Adapter
from warmroute.fleet.fleet import Fleet


class _Stored(msgspec.Struct, frozen=True):
    format: Literal[1]
    model: str
    name: str
    path: str | None
    version: Annotated[int, msgspec.Meta(ge=0, lt=1 << 59)]

    @property
    def field(self) -> bytes:
        return msgspec.json.encode([self.model, self.name])


async def sync_adapters(link: RedisLink, fleets: Mapping[str, Fleet]) -> None:
    stored = {field: _readable(encoded) for field, encoded in (await link.adapter_changes()).items()}
    for each in stored.values():
        if each and each.model in fleets:
            fleets[each.model].lora.take(Adapter(each.name, each.path, each.version))
    ours = [
        _Stored(1, model, adapter.name, adapter.path, adapter.version)
        for model, fleet in fleets.items()
        for adapter in fleet.lora.entries.values()
    ]
    # What this release cannot read is left to the one that wrote it.
    missing = {
        each.field: msgspec.json.encode(each)
        for each in ours
        if each.field not in stored or stored[each.field] not in (each, None)
    }
    forgotten = [
        field
        for field, each in stored.items()
        if each and each.model in fleets and each.name not in fleets[each.model].lora.entries
    ]
    if missing or forgotten:
        await link.write_adapter_changes(missing, forgotten)


def _readable(encoded: bytes) -> _Stored | None:
    try:
        return msgspec.json.decode(encoded, type=_Stored)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
