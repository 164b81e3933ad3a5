"""Stored responses on Redis.

Redis decides what exists. Each replica also keeps the records that it wrote: that bounds what Redis holds,
lets a reply end while Redis is down, and refills a Redis that was emptied.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from warmroute.cluster.redis_link import RedisDownError, RedisLink
from warmroute.cluster.response_store import RecordShelf, record_key
from warmroute.errors import Fault, RequestError

_PUT_WAIT_S = 0.5  # the longest that the end of a reply waits for Redis


class SharedResponseStore:
    def __init__(self, shelf: RecordShelf, link: RedisLink, on_delete: Callable[[str], None]) -> None:
        self._shelf = shelf
        self._link = link
        self._on_delete = on_delete
        self._unwritten: set[str] = set()
        self._evicted: set[str] = set()
        self._refilled_losses = 0

    async def put(self, tenant_name: str, response_id: str, record: bytes) -> None:
        key = record_key(tenant_name, response_id)
        self._unwritten.add(key)
        evicted = set(self._shelf.add(key, record, time.monotonic()))
        self._evicted |= evicted - self._unwritten
        self._unwritten -= evicted
        if self._link.up:
            with contextlib.suppress(RedisDownError, TimeoutError):
                async with asyncio.timeout(_PUT_WAIT_S):
                    await self._write(key)

    async def get(self, tenant_name: str, response_id: str) -> bytes | None:
        key = record_key(tenant_name, response_id)
        with self._needing_redis():
            if key in self._unwritten:
                await self._write(key)
            return await self._link.read_record(key)

    async def delete(self, tenant_name: str, response_id: str) -> bool:
        key = record_key(tenant_name, response_id)
        with self._needing_redis():
            if key in self._unwritten:
                await self._write(key)
            found = await self._link.delete_record(key)
        if found:
            self.forget([key])
            self._on_delete(key)
        return found

    def forget(self, keys: Iterable[str]) -> None:
        """Drops our copies of deleted records, so that no refill brings them back."""
        for key in keys:
            self._shelf.discard(key)
            self._unwritten.discard(key)

    async def catch_up(self) -> None:
        """Makes Redis agree with the shelf. Raises RedisDownError, and goes on from there next time."""
        if self._refilled_losses != self._link.losses:
            self._refilled_losses = self._link.losses
            self._unwritten.update(self._shelf.keys())
        for key in list(self._unwritten):
            await self._write(key)
        for key in list(self._evicted):
            await self._link.delete_record(key)
            self._evicted.discard(key)

    async def _write(self, key: str) -> None:
        now = time.monotonic()
        if entry := self._shelf.find(key, now):
            await self._link.write_record(key, entry.record, entry.expires_at - now)
            if self._shelf.find(key, now) is None:  # it was deleted or evicted meanwhile
                self._evicted.add(key)
        self._unwritten.discard(key)

    @contextlib.contextmanager
    def _needing_redis(self) -> Iterator[None]:
        if not self._link.up:
            raise _unavailable()
        try:
            yield
        except RedisDownError:
            raise _unavailable() from None


def _unavailable() -> RequestError:
    return RequestError(
        "Stored responses are unavailable while Redis is down or being refilled. "
        "Retry, or send the whole conversation without previous_response_id.",
        Fault.UNAVAILABLE,
        retry_after_s=2,
    )
