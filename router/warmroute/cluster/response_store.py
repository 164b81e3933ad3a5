"""Stored responses in this process: per tenant, expiring, and bounded in bytes.

A response is a record and the turns of its conversation. Responses that continue one another share their
earlier turns, so the turns form trees, and a turn is dropped when nothing refers to it any more.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warmroute.api.openai.responses_history import StoredTurn
from warmroute.errors import Fault, RequestError

_ENTRY_OVERHEAD_BYTES = 300


class TurnNode:
    """A turn, kept for as long as its own response or a later turn needs it."""

    __slots__ = ("parent", "ref_count", "root", "serial", "turn")

    def __init__(self, turn: StoredTurn, parent: "TurnNode | None", serial: int) -> None:
        self.turn = turn
        self.parent = parent
        self.serial = serial  # unique within one ResponseCache
        self.root: int = parent.root if parent else serial  # the serial of the first turn
        self.ref_count = 0  # the records that end with it, and the turns that follow it

    def lineage(self) -> Iterator["TurnNode"]:
        """This one and those before it, newest first."""
        node: TurnNode | None = self
        while node:
            yield node
            node = node.parent

    def conversation(self) -> list[StoredTurn]:
        return [node.turn for node in self.lineage()][::-1]


class StoredRecord(NamedTuple):
    record: bytes
    expires_at: float
    last_turn: TurnNode | None = None


class _TenantShare:
    """All that one tenant holds."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self.keys: OrderedDict[str, None] = OrderedDict()  # oldest first
        self.turns: dict[str, TurnNode] = {}  # by response id


def record_key(tenant_name: str, response_id: str) -> str:
    return f"{tenant_name}:{response_id}"  # no tenant's name has a colon


def tenant_of(key: str) -> str:
    return key[: max(key.find(":"), 0)]


def too_big_to_store() -> RequestError:
    message = "This conversation is too big for the router to store. Send it with `store: false`."
    return RequestError(message, Fault.TOO_LARGE, param="store")


class ResponseCache:
    """Records go when they expire. To make room, the tenant that holds most loses its oldest."""

    def __init__(self, capacity_bytes: int, ttl_s: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.ttl_s = ttl_s
        self.used_bytes = 0
        self.on_turn_dropped: Callable[[str, TurnNode], None] | None = None  # with its tenant's name
        self._entries: OrderedDict[str, StoredRecord] = OrderedDict()
        self._shares: dict[str, _TenantShare] = {}
        self._serials = itertools.count(1)

    def keys(self) -> list[str]:
        return list(self._entries)

    def add(self, key: str, record: bytes, now: float, turns: Sequence[StoredTurn] = ()) -> list[str]:
        """Returns the keys that were evicted. Refuses a record that is too big for the whole cache."""
        self.discard(key)
        if _size(record) + sum(_size(turn.items) for turn in turns) > self.capacity_bytes:
            raise too_big_to_store()
        share = self._shares.get(tenant_of(key)) or self._shares.setdefault(tenant_of(key), _TenantShare())
        self._entries[key] = StoredRecord(record, now + self.ttl_s, self._keep(share, turns))
        share.keys[key] = None
        self._charge(share, _size(record))
        dropped = self.expire(now)
        while self.used_bytes > self.capacity_bytes:
            dropped.append(next(iter(max(self._shares.values(), key=lambda each: each.used_bytes).keys)))
            self.discard(dropped[-1])
        return dropped

    def expire(self, now: float) -> list[str]:
        expired = list(itertools.takewhile(lambda key: self._entries[key].expires_at <= now, self._entries))
        for key in expired:
            self.discard(key)
        return expired

    def find(self, key: str, now: float) -> StoredRecord | None:
        entry = self._entries.get(key)
        return entry if entry and entry.expires_at > now else None

    def turn(self, tenant_name: str, response_id: str) -> TurnNode | None:
        """The turn that a response added. It may have outlived that response."""
        share = self._shares.get(tenant_name)
        return share.turns.get(response_id) if share else None

    def discard(self, key: str) -> None:
        if (entry := self._entries.pop(key, None)) is None:
            return
        share = self._shares[tenant_name := tenant_of(key)]
        del share.keys[key]
        self._charge(share, -_size(entry.record))
        for node in entry.last_turn.lineage() if entry.last_turn else ():
            node.ref_count -= 1
            if node.ref_count:
                break
            del share.turns[node.turn.response_id]
            self._charge(share, -_size(node.turn.items))
            if self.on_turn_dropped:
                self.on_turn_dropped(tenant_name, node)
        if not share.keys:
            del self._shares[tenant_name]

    def _keep(self, share: _TenantShare, turns: Sequence[StoredTurn]) -> TurnNode | None:
        """Adds the turns that are not kept yet, and returns the last with one more reference."""
        known_count = len(turns)
        while known_count and turns[known_count - 1].response_id not in share.turns:
            known_count -= 1
        last = share.turns[turns[known_count - 1].response_id] if known_count else None
        for turn in turns[known_count:]:
            if last:
                last.ref_count += 1
            last = share.turns[turn.response_id] = TurnNode(turn, last, next(self._serials))
            self._charge(share, _size(turn.items))
        if last:
            last.ref_count += 1
        return last

    def _charge(self, share: _TenantShare, size_bytes: int) -> None:
        share.used_bytes += size_bytes
        self.used_bytes += size_bytes


class ResponseStore:
    """The store of a router without Redis. A subclass's methods, apart from `put`, may raise a 503."""

    def __init__(self, cache: ResponseCache) -> None:
        self._cache = cache

    @property
    def ttl_s(self) -> float:
        return self._cache.ttl_s

    async def put(
        self, tenant_name: str, response_id: str, record: bytes, turns: Sequence[StoredTurn] = ()
    ) -> None:
        """`turns` is its whole conversation, oldest first. Those already stored take no more room."""
        self._cache.add(record_key(tenant_name, response_id), record, time.monotonic(), turns)

    async def get(self, tenant_name: str, response_id: str) -> bytes | None:
        entry = self._cache.find(record_key(tenant_name, response_id), time.monotonic())
        return entry.record if entry else None

    async def get_with_turns(
        self, tenant_name: str, response_id: str
    ) -> tuple[bytes, list[StoredTurn]] | None:
        entry = self._cache.find(record_key(tenant_name, response_id), time.monotonic())
        return (entry.record, entry.last_turn.conversation() if entry.last_turn else []) if entry else None

    async def delete(self, tenant_name: str, response_id: str) -> bool:
        found = await self.get(tenant_name, response_id) is not None
        self._cache.discard(record_key(tenant_name, response_id))
        return found


def _size(record: bytes) -> int:
    return len(record) + _ENTRY_OVERHEAD_BYTES
