"""Stored responses in this process: per tenant, expiring, and bounded in bytes."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, Protocol

_ENTRY_OVERHEAD_BYTES = 300


class ResponseStore(Protocol):
    """`put` never fails a reply. `get` and `delete` raise a retryable RequestError if they cannot know."""

    async def put(self, tenant_name: str, response_id: str, record: bytes) -> None: ...

    async def get(self, tenant_name: str, response_id: str) -> bytes | None: ...

    async def delete(self, tenant_name: str, response_id: str) -> bool: ...


class StoredRecord(NamedTuple):
    record: bytes
    expires_at: float


def record_key(tenant_name: str, response_id: str) -> str:
    return f"{tenant_name}:{response_id}"  # no tenant's name has a colon


class RecordShelf:
    """Records in the order they came. The oldest go first, when they expire or to make room."""

    def __init__(self, capacity_bytes: int, ttl_s: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.ttl_s = ttl_s
        self.used_bytes = 0
        self._entries: OrderedDict[str, StoredRecord] = OrderedDict()

    def keys(self) -> list[str]:
        return list(self._entries)

    def add(self, key: str, record: bytes, now: float) -> list[str]:
        """Returns the keys that had to go. A record bigger than the shelf goes alone."""
        self.discard(key)
        if _size(record) > self.capacity_bytes:
            return [key]
        self._entries[key] = StoredRecord(record, now + self.ttl_s)
        self.used_bytes += _size(record)
        dropped: list[str] = []
        while True:
            oldest_key, oldest = next(iter(self._entries.items()))
            if self.used_bytes <= self.capacity_bytes and oldest.expires_at > now:
                return dropped
            self.discard(oldest_key)
            dropped.append(oldest_key)

    def find(self, key: str, now: float) -> StoredRecord | None:
        entry = self._entries.get(key)
        return entry if entry and entry.expires_at > now else None

    def discard(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self.used_bytes -= _size(entry.record)


class LocalResponseStore:
    def __init__(self, shelf: RecordShelf, clock: Callable[[], float] = time.monotonic) -> None:
        self._shelf = shelf
        self._clock = clock

    async def put(self, tenant_name: str, response_id: str, record: bytes) -> None:
        self._shelf.add(record_key(tenant_name, response_id), record, self._clock())

    async def get(self, tenant_name: str, response_id: str) -> bytes | None:
        entry = self._shelf.find(record_key(tenant_name, response_id), self._clock())
        return entry.record if entry else None

    async def delete(self, tenant_name: str, response_id: str) -> bool:
        found = await self.get(tenant_name, response_id) is not None
        self._shelf.discard(record_key(tenant_name, response_id))
        return found


def _size(record: bytes) -> int:
    return len(record) + _ENTRY_OVERHEAD_BYTES
