"""What operators have done to workers through /admin, in a form that replicas can merge.

Each replica holds the last change to each worker, and the later of two wins. So Redis is only a meeting
place: a late replica reads all of it, and any replica can refill it.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec
from msgspec.structs import replace

from warmroute.fleet.client.address import parse_address

WorkerAction = Literal["add", "drain", "undrain", "remove"]

_MAX_CHANGES = 1024


class WorkerChange(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    base_url: str
    url: str  # as the operator gave it
    listed: bool | None = None  # added, removed, or None if left to the settings
    draining: bool = False
    kv_events: str | None = None
    made_at_us: int = 0

    @property
    def field(self) -> bytes:
        return msgspec.json.encode([self.model, self.base_url])

    def is_later_than(self, other: "WorkerChange") -> bool:
        # The content breaks a tie the same way on every replica.
        return (self.made_at_us, _encode(self)) > (other.made_at_us, _encode(other))


class Merge(msgspec.Struct):
    learnt: list[WorkerChange]  # to apply here, oldest first
    missing: dict[bytes, bytes]  # to write to Redis
    dropped: list[bytes]  # to delete from Redis


_encode = msgspec.json.encode
_decode = msgspec.json.Decoder(WorkerChange).decode


class WorkerChanges:
    def __init__(self) -> None:
        self._changes: dict[bytes, WorkerChange] = {}

    def __iter__(self) -> Iterator[WorkerChange]:
        """Oldest first."""
        return iter(sorted(self._changes.values(), key=lambda change: change.made_at_us))

    def record(
        self, model: str, action: WorkerAction, url: str, kv_events: str | None = None
    ) -> WorkerChange:
        untouched = WorkerChange(model=model, base_url=parse_address(url).base_url, url=url)
        last = self._changes.get(untouched.field, untouched)
        if action == "add":
            change = replace(last, listed=True, url=url, kv_events=kv_events or last.kv_events)
        elif action == "remove":
            change = replace(untouched, listed=False)
        else:
            change = replace(last, draining=action == "drain" and last.listed is not False)
        return self._keep(change, after=last)

    def lift(self, change: WorkerChange) -> None:
        """Leaves the worker to the settings again."""
        self._keep(replace(change, listed=None, draining=False), after=change)

    def merge(self, stored: Mapping[bytes, bytes]) -> Merge:
        learnt = set()
        for field, encoded in stored.items():
            ours = self._changes.get(field)
            if ours and _encode(ours) == encoded:
                continue
            try:
                theirs = _decode(encoded)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
            if theirs.field == field and (ours is None or theirs.is_later_than(ours)):
                self._changes[field] = theirs
                learnt.add(field)
        for change in list(self)[:-_MAX_CHANGES]:
            del self._changes[change.field]
        current = {field: _encode(change) for field, change in self._changes.items()}
        return Merge(
            learnt=[change for change in self if change.field in learnt],
            missing={field: encoded for field, encoded in current.items() if stored.get(field) != encoded},
            dropped=[field for field in stored if field not in current],
        )

    def _keep(self, change: WorkerChange, *, after: WorkerChange) -> WorkerChange:
        made_at_us = max(time.time_ns() // 1000, after.made_at_us + 1)  # later even if our clock lags
        self._changes[change.field] = replace(change, made_at_us=made_at_us)
        return change
