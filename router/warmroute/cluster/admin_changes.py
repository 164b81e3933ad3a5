"""Keeps the workers and LoRA adapters of this replica in step with the admin changes made on any replica.

Each replica holds the last change to each worker and each adapter, removals included, and the later of two
changes wins. Redis has a hash for each kind, and is only a meeting place: a replica that starts late reads
all of it, and any replica can refill it.
"""

import contextlib
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, TypeVar

import msgspec

from warmroute.cluster.redis_link import ADAPTERS_KEY, WORKERS_KEY, Hash, RedisLink
from warmroute.cluster.worker_changes import WorkerAction, WorkerChange, WorkerChanges
from warmroute.errors import Fault, RequestError
from warmroute.fleet.adapters import Adapter
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.fleet import Fleet

_log = logging.getLogger(__name__)

# A change may name a worker that our own DNS look-up has not found yet, so we keep trying it for a while.
# Not for long, since the address may later belong to another worker.
_DISCOVERY_WAIT_S = 15.0


class _AdapterChange(msgspec.Struct, frozen=True):
    format: Literal[1]
    model: str
    name: str
    path: str | None
    version: Annotated[int, msgspec.Meta(ge=0, lt=1 << 59)]

    @property
    def field(self) -> bytes:
        return msgspec.json.encode([self.model, self.name])


_Change = TypeVar("_Change", WorkerChange, _AdapterChange)


class AdminChanges:
    def __init__(self, link: RedisLink, fleets: Mapping[str, Fleet]) -> None:
        self._link = link
        self._fleets = fleets
        self._changes = WorkerChanges()
        self._unapplied: dict[bytes, tuple[WorkerChange, float]] = {}  # with the time when we learnt of it
        self._drains_seen: set[WorkerChange] = set()  # drains whose worker was in our fleet at the last sync

    def apply_to(self, model: str) -> None:
        """Call it when the model has got a new fleet."""
        self._apply(change for change in self._changes if change.model == model)

    def rename(self, old: str, new: str) -> None:
        """Copies the changes, for replicas that start under the new name. Others may still have the old."""
        copies = [msgspec.structs.replace(each, model=new) for each in self._changes if each.model == old]
        self._changes.merge(copies)

    def forget_drained(self) -> None:
        """Call it when workers leave because our own settings have changed, so that their drains are not
        undone.
        """
        self._drains_seen.clear()

    def record(self, model: str, action: WorkerAction, url: str, kv_events: str | None) -> None:
        """Notes a change that has been made to our own fleet."""
        self._unapplied.pop(self._changes.record(model, action, url, kv_events).field, None)

    def note_reload(self) -> None:
        """Undoes the removals, as a reload brings back the workers that the settings name. A late replica
        must agree.
        """
        self.forget_drained()
        for change in self._changes:
            if change.listed is False:
                self._changes.undo(change)
                self._unapplied.pop(change.field, None)

    async def sync(self) -> None:
        self._undo_drains_of_departed()
        await self._link.update_hash(WORKERS_KEY, self._merge_workers)
        await self._link.update_hash(ADAPTERS_KEY, self._merge_adapters)

    def _merge_workers(self, stored: Hash) -> Hash:
        self._apply(self._changes.merge(_decoded(stored, WorkerChange)))
        return _encoded(self._changes)

    def _merge_adapters(self, stored: Hash) -> Hash:
        # Entries of other models, or in a format that this release cannot read, stay as they are.
        foreign = dict(stored)
        for change in _decoded(stored, _AdapterChange):
            if fleet := self._fleets.get(change.model):
                fleet.adapters.merge(Adapter(change.name, change.path, change.version))
                del foreign[change.field]
        ours = (
            _AdapterChange(1, model, adapter.name, adapter.path, adapter.version)
            for model, fleet in self._fleets.items()
            for adapter in fleet.adapters.entries.values()
        )
        return _encoded(ours) | foreign

    def _apply(self, learnt: Iterable[WorkerChange]) -> None:
        now = time.monotonic()
        self._unapplied |= {change.field: (change, now) for change in learnt}
        for field, (change, learnt_at) in list(self._unapplied.items()):
            fleet = self._fleets.get(change.model)
            if fleet is None or now - learnt_at > _DISCOVERY_WAIT_S or _try_change(fleet, change):
                del self._unapplied[field]

    def _undo_drains_of_departed(self) -> None:
        """An address that has left DNS may come back as another worker, which nobody drained."""
        drains = {change for change in self._changes if change.draining and not change.listed}
        present = {
            (model, parse_address(url).base_url)
            for model in {change.model for change in drains} & self._fleets.keys()
            for url in self._fleets[model].workers
        }
        here = {change for change in drains if (change.model, change.base_url) in present}
        for change in (self._drains_seen & drains) - here:
            self._changes.undo(change)
        self._drains_seen = here


def _decoded(stored: Hash, kind: type[_Change]) -> list[_Change]:
    changes = []
    for field, encoded in stored.items():
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            if (change := msgspec.json.decode(encoded, type=kind)).field == field:
                changes.append(change)
    return changes


def _encoded(changes: Iterable[_Change]) -> Hash:
    return {change.field: msgspec.json.encode(change) for change in changes}


def _try_change(fleet: Fleet, change: WorkerChange) -> bool:
    """False if the fleet may not have found the worker yet."""
    try:
        if change.listed is False:
            fleet.remove(change.url)
            return True
        if change.listed:
            fleet.add(change.url, change.kv_events)
        (fleet.drain if change.draining else fleet.undrain)(change.url)
    except RequestError as error:
        if error.fault is Fault.NOT_FOUND:
            return False
        _log.warning("another replica's change to a worker cannot be made here: %s", error.message)
    return bool(fleet.workers)
