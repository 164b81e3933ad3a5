"""Keeps this replica's fleets in step with the admin changes made on any replica."""

import logging
import time
from collections.abc import Iterable

from warmroute.cluster.redis_link import RedisLink
from warmroute.cluster.shared_adapters import sync_adapters
from warmroute.cluster.worker_changes import WorkerAction, WorkerChange, WorkerChanges
from warmroute.errors import Fault, RequestError
from warmroute.fleet.client.address import parse_address
from warmroute.fleet.fleet import Fleet

_log = logging.getLogger(__name__)

# A worker found by DNS may reach us after the change to it. Much later, its address is another worker's.
_DISCOVERY_WAIT_S = 15.0


class SharedWorkers:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._changes = WorkerChanges()
        self._fleets: dict[str, Fleet] = {}
        self._unapplied: dict[bytes, tuple[WorkerChange, float]] = {}
        self._drained_here: set[WorkerChange] = set()

    def attach(self, model: str, fleet: Fleet) -> None:
        self._fleets[model] = fleet
        self._apply(change for change in self._changes if change.model == model)

    def detach(self, model: str) -> None:
        self._fleets.pop(model, None)
        self._drained_here.clear()

    def record(self, model: str, action: WorkerAction, url: str, kv_events: str | None) -> None:
        """Notes a change that has been made to our own fleet."""
        self._unapplied.pop(self._changes.record(model, action, url, kv_events).field, None)

    def note_reload(self) -> None:
        """A reload brings back the removed workers that the settings name; a late replica must agree."""
        self._drained_here.clear()
        for change in self._changes:
            if change.listed is False:
                self._changes.lift(change)
                self._unapplied.pop(change.field, None)

    async def sync(self) -> None:
        self._lift_drains_of_departed()
        merge = self._changes.merge(await self._link.worker_changes())
        self._apply(merge.learnt)
        if merge.missing or merge.dropped:
            await self._link.write_worker_changes(merge.missing, merge.dropped)
        await sync_adapters(self._link, self._fleets)

    def _apply(self, learnt: Iterable[WorkerChange]) -> None:
        now = time.monotonic()
        self._unapplied |= {change.field: (change, now) for change in learnt}
        for field, (change, learnt_at) in list(self._unapplied.items()):
            fleet = self._fleets.get(change.model)
            if fleet is None or now - learnt_at > _DISCOVERY_WAIT_S or _try_change(fleet, change):
                del self._unapplied[field]

    def _lift_drains_of_departed(self) -> None:
        """An address that has left DNS may come back as another worker, which nobody drained."""
        drains = {change for change in self._changes if change.draining and not change.listed}
        present = {
            (model, parse_address(url).base_url)
            for model in {change.model for change in drains} & self._fleets.keys()
            for url in self._fleets[model].workers
        }
        here = {change for change in drains if (change.model, change.base_url) in present}
        for change in (self._drained_here & drains) - here:
            self._changes.lift(change)
        self._drained_here = here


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
