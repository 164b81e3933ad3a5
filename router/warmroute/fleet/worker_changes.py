"""What operators have done to workers through /admin, in a form that replicas can merge.

Each replica holds the last change to each worker, and the later of two wins. So Redis is only a meeting
place: a late replica reads all of it, and any replica can refill it.
"""

import time
from collections.abc import Mapping
from typing import Literal

import msgspec

WorkerAction = Literal["add", "drain", "undrain", "remove"]

_MAX_CHANGES = 1024


class WorkerChange(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    url: str
    listed: bool | None = None  # added, removed, or None if left to the settings
    draining: bool = False
    kv_events: str | None = None
    made_at_us: int = 0

    @property
    def field(self) -> bytes:
        return msgspec.json.encode([self.model, self.url])

    def is_later_than(self, other: "WorkerChange") -> bool:
        # The content breaks a tie the same way on every replica.
        return (self.made_at_us, _encode(self)) > (other.made_at_us, _encode(other))


class Merge(msgspec.Struct):
    learnt: list[WorkerChange]  # to apply here
    missing: dict[bytes, bytes]  # to write to Redis
    dropped: list[bytes]  # to delete from Redis


_encode = msgspec.json.encode
_decode = msgspec.json.Decoder(WorkerChange).decode


class WorkerChanges:
    def __init__(self) -> None:
        self._changes: dict[bytes, WorkerChange] = {}

    def of_model(self, model: str) -> list[WorkerChange]:
        return [change for change in self._changes.values() if change.model == model]

    def record(self, model: str, action: WorkerAction, url: str, kv_events: str | None = None) -> None:
        untouched = WorkerChange(model=model, url=url)
        last = self._changes.get(untouched.field, untouched)
        if action in ("drain", "undrain"):
            # Only a worker that is there can be drained, so an earlier removal no longer holds.
            change = msgspec.structs.replace(last, draining=action == "drain", listed=last.listed or None)
        else:
            change = msgspec.structs.replace(untouched, listed=action == "add", kv_events=kv_events)
        made_at_us = max(time.time_ns() // 1000, last.made_at_us + 1)  # later even if our clock lags
        self._changes[change.field] = msgspec.structs.replace(change, made_at_us=made_at_us)

    def merge(self, stored: Mapping[bytes, bytes]) -> Merge:
        learnt = []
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
                learnt.append(theirs)
        by_age = sorted(self._changes.values(), key=lambda change: change.made_at_us)
        for change in by_age[:-_MAX_CHANGES]:
            del self._changes[change.field]
        current = {field: _encode(change) for field, change in self._changes.items()}
        return Merge(
            learnt=[change for change in learnt if change.field in current],
            missing={field: encoded for field, encoded in current.items() if stored.get(field) != encoded},
            dropped=[field for field in stored if field not in current],
        )
