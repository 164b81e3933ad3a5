"""The gateway's one handle on all that replicas share. Without Redis, each call stays in this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from warmroute.cluster.response_store import LocalResponseStore, ResponseCache, ResponseStore
from warmroute.cluster.worker_changes import WorkerAction
from warmroute.settings import ServerSettings
from warmroute.tenants.quotas import Quotas

if TYPE_CHECKING:
    from warmroute.cluster.replica import Replica
    from warmroute.fleet.fleet import Fleet
    from warmroute.routing.scheduler import Scheduler


class Replication:
    def __init__(self, settings: ServerSettings, quotas: Quotas) -> None:
        self._cache = ResponseCache(settings.response_store_mib * 2**20, settings.response_ttl_s)
        self._fleets: dict[str, Fleet] = {}
        self._replica: Replica | None = None
        self.store: ResponseStore = LocalResponseStore(self._cache)
        if settings.redis:
            from warmroute.cluster import replica  # importing redis costs several megabytes

            self._replica = replica.Replica(settings.redis, quotas, self._cache)
            self.store = self._replica.store

    @property
    def redis_up(self) -> bool | None:
        """Whether Redis answers and takes our writes."""
        return self._replica.link.up and not self._replica.link.refuses_writes if self._replica else None

    @property
    def redis_losses(self) -> int:
        return self._replica.link.losses if self._replica else 0

    @property
    def peer_count(self) -> int:
        return self._replica.peer_count if self._replica else 0

    @property
    def stored_bytes(self) -> int:
        return self._cache.used_bytes

    async def start(self) -> None:
        """Waits a moment for Redis, and goes on without it."""
        if self._replica:
            await self._replica.start()

    async def close(self) -> None:
        if self._replica:
            await self._replica.close()

    def reconfigure(self, settings: ServerSettings) -> None:
        """Call it at each reload."""
        if self._replica:
            self._replica.workers.note_reload()
        self._cache.capacity_bytes = settings.response_store_mib * 2**20
        self._cache.ttl_s = settings.response_ttl_s

    def attach(self, model: str, scheduler: Scheduler, fleet: Fleet, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the other replicas' load has changed."""
        self._fleets[model] = fleet
        if self._replica:
            self._replica.attach(model, scheduler, fleet, on_change)

    def detach(self, model: str) -> None:
        self._fleets.pop(model, None)
        if self._replica:
            self._replica.detach(model)

    def changed(self) -> None:
        """Our load or a tenant's use has changed, and the other replicas should hear of it soon."""
        if self._replica:
            self._replica.report_due.set()

    async def share_adapters(self) -> None:
        """Our fleets' adapters have changed."""
        if self._replica:
            await self._replica.share_changes()

    async def change_worker(
        self, model: str, action: WorkerAction, url: str, kv_events: str | None = None
    ) -> None:
        """Changes our own fleet, which may refuse with a RequestError, and then everyone's."""
        fleet = self._fleets[model]
        if action == "add":
            fleet.add(url, kv_events)
        else:
            {"drain": fleet.drain, "undrain": fleet.undrain, "remove": fleet.remove}[action](url)
        if self._replica:
            await self._replica.share_worker_change(model, action, url, kv_events)
