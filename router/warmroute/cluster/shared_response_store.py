"""Stored responses on Redis.

Redis decides what exists. Each replica also keeps the records that it wrote, with their conversations: that
bounds what Redis holds, lets a reply end while Redis is down, and refills a Redis that was emptied.
A deletion leaves a tombstone under the record's key, which no write replaces and which is refilled too.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple
from urllib.parse import quote

from warmroute.api.openai.responses_history import StoredTurn
from warmroute.cluster.redis_link import TOMBSTONE, RedisDownError, RedisLink, TurnsToWrite
from warmroute.cluster.response_store import (
    ResponseCache,
    ResponseStore,
    StoredRecord,
    TurnNode,
    record_key,
    tenant_of,
)
from warmroute.errors import Fault, RequestError

_PUT_WAIT_S = 0.5  # the longest that the end of a reply waits for Redis
_TOMBSTONES_BYTES = 32 << 20  # about 110,000 deletions
_KEYS_AT_ONCE = 256
_NAMED_ANCESTORS = 32  # each turn names this many before it, so that one round trip reads them all
_FORMAT = b"2"
_NONE = b"-"
_UNAVAILABLE = (
    "Stored responses are unavailable while Redis is down, full or being refilled. "
    "Retry, or send the whole conversation without previous_response_id."
)


class _Stored(NamedTuple):
    """A record's value on Redis: one line with the format and the first three fields, then the record."""

    epoch: bytes  # of Redis, when the record was first written; _NONE if a refill wrote it
    chain: bytes  # names the hash of its conversation's turns
    last_serial: bytes
    record: bytes

    def encode(self) -> bytes:
        return b"%b %b %b %b\n%b" % (_FORMAT, *self)

    @classmethod
    def decode(cls, value: bytes) -> "_Stored":
        head, _, record = value.partition(b"\n")
        fields = head[:1000].split(b" ")
        if len(fields) != 4 or fields[0] != _FORMAT:  # a bare record, as the first release wrote it
            return cls(_NONE, _NONE, _NONE, value)
        return cls(fields[1], fields[2], fields[3], record)


class SharedResponseStore(ResponseStore):
    def __init__(self, cache: ResponseCache, link: RedisLink, on_delete: Callable[[str], None]) -> None:
        super().__init__(cache)
        self._link = link
        self._on_delete = on_delete
        # Each replica keeps its turns on Redis under its own name, so that it alone decides when they are
        # dropped.
        self._name = secrets.token_hex(8)
        self._tombstones = ResponseCache(_TOMBSTONES_BYTES, cache.ttl_s)
        # For each turn on Redis, by serial: `link.losses` when it was written. If that has risen, it is lost.
        self._written_turns: dict[int, int] = {}
        self._refilled_losses = 0  # `link.losses` at the last refill
        # What `catch_up` has yet to do:
        self._unwritten: dict[str, bool] = {}  # records to write, and whether Redis has had each before
        self._unwritten_tombstones: set[str] = set()
        self._unchecked: set[str] = set()  # records that another replica may have deleted
        self._evicted: set[str] = set()  # records to drop from Redis
        self._evicted_turns: set[tuple[bytes, int]] = set()  # likewise, by chain and serial
        cache.on_turn_dropped = self._note_dropped_turn

    async def put(
        self, tenant_name: str, response_id: str, record: bytes, turns: Sequence[StoredTurn] = ()
    ) -> None:
        key = record_key(tenant_name, response_id)
        evicted = self._cache.add(key, record, time.monotonic(), turns)
        self._unwritten[key] = False
        self._note_evicted(evicted)
        if self._link.up:
            with contextlib.suppress(RedisDownError, TimeoutError):
                async with asyncio.timeout(_PUT_WAIT_S):
                    await self._write(key)

    async def get(self, tenant_name: str, response_id: str) -> bytes | None:
        with self._needing_redis():
            stored = await self._read(record_key(tenant_name, response_id))
        return stored.record if stored else None

    async def get_with_turns(
        self, tenant_name: str, response_id: str
    ) -> tuple[bytes, list[StoredTurn]] | None:
        with self._needing_redis():
            stored = await self._read(record_key(tenant_name, response_id))
            turns = await self._read_turns(tenant_name, response_id, stored) if stored else None
        return None if stored is None or turns is None else (stored.record, turns)

    async def delete(self, tenant_name: str, response_id: str) -> bool:
        key = record_key(tenant_name, response_id)
        with self._needing_redis():
            if self._unwritten.get(key, True) and await self._read(key) is None:
                return False
            await self._link.drop_records([key], [])  # a full Redis takes no tombstone, but still deletes
        self.forget([key])
        self._on_delete(key)
        self._unwritten_tombstones.add(key)
        with contextlib.suppress(RedisDownError):
            await self._link.write_tombstones([key], self._tombstones.ttl_s)
            self._unwritten_tombstones.discard(key)
        return True

    def forget(self, keys: Iterable[str]) -> None:
        """Drops our copies of deleted records, and remembers them, so that no refill brings them back."""
        self._tombstones.ttl_s = max(self._tombstones.ttl_s, self._cache.ttl_s)
        for key in keys:
            self._cache.discard(key)
            self._unwritten.pop(key, None)
            self._unwritten_tombstones.difference_update(self._tombstones.add(key, b"", time.monotonic()))

    def note_missed_reports(self) -> None:
        """Has all our records checked for tombstones, since the missed reports may have deleted any."""
        self._unchecked.update(self._cache.keys())

    async def catch_up(self) -> None:
        """Makes Redis agree with our cache. Raises RedisDownError, and goes on from there next time."""
        self._note_evicted(self._cache.expire(time.monotonic()))
        self._unwritten_tombstones.difference_update(self._tombstones.expire(time.monotonic()))
        if self._refilled_losses != self._link.losses:
            self._refilled_losses = self._link.losses
            self._unwritten_tombstones.update(self._tombstones.keys())
            self._unwritten = dict.fromkeys(self._cache.keys(), True) | self._unwritten
        while self._evicted or self._evicted_turns:  # first, since they make room in a full Redis
            keys, turns = _next_keys(self._evicted), list(islice(self._evicted_turns, _KEYS_AT_ONCE))
            await self._link.drop_records(keys, turns)
            self._evicted.difference_update(keys)
            self._evicted_turns.difference_update(turns)
        while keys := _next_keys(self._unwritten_tombstones):
            await self._link.write_tombstones(keys, self._tombstones.ttl_s)
            self._unwritten_tombstones.difference_update(keys)
        while keys := _next_keys(self._unchecked):
            self.forget(await self._link.tombstones_among(keys))
            self._unchecked.difference_update(keys)
        for key in list(self._unwritten):
            if key in self._unwritten:
                # Move it to the end, so that a record which Redis keeps refusing holds up no other.
                self._unwritten[key] = self._unwritten.pop(key)
                await self._write(key)

    async def _read(self, key: str) -> _Stored | None:
        if key in self._unwritten:
            await self._write(key)
        if self._tombstones.find(key, time.monotonic()):
            return None
        value = await self._link.read_record(key)
        if value == TOMBSTONE:
            self.forget([key])
        if value is None and (own := self._cache.find(key, time.monotonic())):  # Redis has evicted it
            self._unwritten[key] = True
            return _Stored(_NONE, _NONE, _NONE, own.record)
        if value is None or value == TOMBSTONE:
            return None
        stored = _Stored.decode(value)
        # A record from before this epoch may have been deleted, by a replica that has not refilled yet.
        if stored.epoch != self._link.epoch and self._link.is_refilling:
            raise RedisDownError("its tombstone may not have been written back yet")
        return stored

    async def _read_turns(
        self, tenant_name: str, response_id: str, stored: _Stored
    ) -> list[StoredTurn] | None:
        """Reads from the newest turn back, and stops at the first one that is in our own cache."""
        if own := self._cache.turn(tenant_name, response_id):
            return own.conversation()
        newer: list[StoredTurn] = []
        serials = [] if stored.chain == _NONE else [stored.last_serial]
        while serials:
            for value in await self._link.read_turns(stored.chain, serials):
                if value is None:
                    self._link.raise_if_incomplete()
                    return None
                head, _, items = value.partition(b"\n")
                turn_id, *serials = head.split(b" ")
                if own := self._cache.turn(tenant_name, turn_id.decode()):
                    return own.conversation() + newer[::-1]
                newer.append(StoredTurn(turn_id.decode(), items))
        return newer[::-1]

    async def _write(self, key: str) -> None:
        now, losses = time.monotonic(), self._link.losses
        if (entry := self._cache.find(key, now)) is None:
            self._unwritten.pop(key, None)
            return
        lineage = entry.last_turn.lineage() if entry.last_turn else iter(())
        unwritten_turns = list(
            takewhile(lambda node: self._written_turns.get(node.serial) != losses, lineage)
        )
        value, turns = self._as_written(key, entry, unwritten_turns)
        has_tombstone, is_whole = await self._link.add_record(key, value, entry.expires_at - now, turns)
        for node in unwritten_turns:
            self._written_turns[node.serial] = losses
            if not node.ref_count:  # our cache dropped it while we were writing
                self._note_dropped_turn(tenant_of(key), node)
        if has_tombstone:
            self.forget([key])
        elif self._cache.find(key, now) is None:  # it was deleted or evicted meanwhile
            (self._unwritten_tombstones if self._tombstones.find(key, now) else self._evicted).add(key)
        elif entry.last_turn and not is_whole:  # Redis has evicted the conversation, or was just emptied
            # -1 matches no count of losses, so every turn is written again.
            self._written_turns.update((node.serial, -1) for node in entry.last_turn.lineage())
            await self._write(key)
        if losses == self._link.losses:
            self._unwritten.pop(key, None)

    def _as_written(
        self, key: str, entry: StoredRecord, unwritten_turns: list[TurnNode]
    ) -> tuple[bytes, TurnsToWrite | None]:
        epoch = _NONE if self._unwritten.get(key, True) else self._link.epoch
        if (last := entry.last_turn) is None:
            return _Stored(epoch, _NONE, _NONE, entry.record).encode(), None
        chain = self._chain(tenant_of(key), last)
        values = {node.serial: _turn_value(node) for node in unwritten_turns}
        value = _Stored(epoch, chain, b"%d" % last.serial, entry.record).encode()
        return value, TurnsToWrite(chain, values, last.root, max(self._cache.ttl_s, self._tombstones.ttl_s))

    def _chain(self, tenant_name: str, node: TurnNode) -> bytes:
        return f"{quote(tenant_name)}:{self._name}:{node.root}".encode()

    def _note_evicted(self, keys: list[str]) -> None:
        self._evicted.update(key for key in keys if self._unwritten.pop(key, True))

    def _note_dropped_turn(self, tenant_name: str, node: TurnNode) -> None:
        if self._written_turns.pop(node.serial, None) is not None:
            self._evicted_turns.add((self._chain(tenant_name, node), node.serial))

    @contextlib.contextmanager
    def _needing_redis(self) -> Iterator[None]:
        try:
            if not self._link.up:
                raise RedisDownError
            yield
        except RedisDownError:
            raise RequestError(_UNAVAILABLE, Fault.UNAVAILABLE, retry_after_s=2) from None


def _turn_value(node: TurnNode) -> bytes:
    """One line with the response's id and the serials of the turns before it, then the turn's items."""
    ancestors = [b"%d" % each.serial for each in islice(node.lineage(), 1, _NAMED_ANCESTORS + 1)]
    return b"%b\n%b" % (b" ".join([node.turn.response_id.encode(), *ancestors]), node.turn.items)


def _next_keys(keys: set[str]) -> list[str]:
    return list(islice(keys, _KEYS_AT_ONCE))
