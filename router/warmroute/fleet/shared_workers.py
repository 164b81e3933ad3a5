"""Keeps this replica's fleets in step with the admin changes made on any replica."""

import logging
import time

from warmroute.errors import RequestError
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.redis_link import RedisLink
from warmroute.fleet.worker_changes import WorkerAction, WorkerChange, WorkerChanges

_log = logging.getLogger(__name__)

# A worker found by DNS may reach us after the change to it. Much later, its address is another worker's.
_DISCOVERY_WAIT_S = 15.0


class SharedWorkers:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._changes = WorkerChanges()
        self._fleets: dict[str, Fleet] = {}
        self._unapplied: dict[tuple[str, str], tuple[WorkerChange, float]] = {}

    def attach(self, model: str, fleet: Fleet) -> None:
        self._fleets[model] = fleet
        self._apply(self._changes.of_model(model))

    def detach(self, model: str) -> None:
        self._fleets.pop(model, None)

    def record(self, model: str, action: WorkerAction, url: str, kv_events: str | None) -> None:
        """Notes a change that has been made to our own fleet."""
        self._changes.record(model, action, url, kv_events)
        self._unapplied.pop((model, url), None)

    async def sync(self) -> None:
        merge = self._changes.merge(await self._link.worker_changes())
        self._apply(merge.learnt)
        if merge.missing or merge.dropped:
            await self._link.write_worker_changes(merge.missing, merge.dropped)

    def _apply(self, learnt: list[WorkerChange]) -> None:
        now = time.monotonic()
        self._unapplied |= {(change.model, change.url): (change, now) for change in learnt}
        for key, (change, learnt_at) in list(self._unapplied.items()):
            fleet = self._fleets.get(change.model)
            if fleet is None or now - learnt_at > _DISCOVERY_WAIT_S or _try_change(fleet, change):
                del self._unapplied[key]


def _try_change(fleet: Fleet, change: WorkerChange) -> bool:
    """False if the fleet does not have the worker yet."""
    try:
        if change.listed and change.url not in fleet.workers:
            fleet.add(change.url, change.kv_events)
        if change.url not in fleet.workers:
            return False
        if change.listed is False:
            fleet.remove(change.url)
        elif change.draining:
            fleet.drain(change.url)
        else:
            fleet.undrain(change.url)
    except RequestError as error:
        _log.warning("Another replica's change to a worker cannot be made here: %s", error.message)
    return True
