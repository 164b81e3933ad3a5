"""What operators have done to workers through /admin, in a form that replicas can merge."""

import time
from collections.abc import Iterable, Iterator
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
    listed: bool | None = None  # True if added, False if removed, None if the settings decide
    draining: bool = False
    kv_events: str | None = None
    made_at_us: int = 0

    @property
    def field(self) -> bytes:
        """Its name in the Redis hash."""
        return msgspec.json.encode([self.model, self.base_url])

    def is_later_than(self, other: "WorkerChange") -> bool:
        if self.made_at_us != other.made_at_us or self == other:
            return self.made_at_us > other.made_at_us
        return msgspec.json.encode(self) > msgspec.json.encode(other)  # every replica breaks a tie alike


class WorkerChanges:
    """The last change to each worker. A change holds the worker's whole state, so earlier ones can go."""

    def __init__(self) -> None:
        self._changes: dict[bytes, WorkerChange] = {}

    def __iter__(self) -> Iterator[WorkerChange]:
        """Oldest first."""
        return iter(sorted(self._changes.values(), key=lambda change: change.made_at_us))

    def record(self, model: str, action: WorkerAction, url: str, kv_events: str | None) -> WorkerChange:
        untouched = WorkerChange(model=model, base_url=parse_address(url).base_url, url=url)
        last = self._changes.get(untouched.field, untouched)
        if action == "add":
            change = replace(last, listed=True, url=url, kv_events=kv_events or last.kv_events)
        elif action == "remove":
            change = replace(untouched, listed=False)
        else:
            change = replace(last, draining=action == "drain" and last.listed is not False)
        return self._keep(change, after=last)

    def undo(self, change: WorkerChange) -> None:
        """Lets the settings decide about the worker again."""
        self._keep(replace(change, listed=None, draining=False), after=change)

    def merge(self, others: Iterable[WorkerChange]) -> list[WorkerChange]:
        """Adopts the changes that are later than ours, and returns them, oldest first."""
        later = {
            theirs.field: theirs
            for theirs in others
            if (ours := self._changes.get(theirs.field)) is None or theirs.is_later_than(ours)
        }
        self._changes |= later
        for change in list(self)[:-_MAX_CHANGES]:
            del self._changes[change.field]
        return [change for change in self if change.field in later]

    def _keep(self, change: WorkerChange, *, after: WorkerChange) -> WorkerChange:
        made_at_us = max(time.time_ns() // 1000, after.made_at_us + 1)  # later even if our clock lags
        self._changes[change.field] = replace(change, made_at_us=made_at_us)
        return change
