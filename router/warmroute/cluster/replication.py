"""All that the gateway shares with other replicas, for a router that has none. `Replica` adds Redis."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from warmroute.cluster.response_store import ResponseCache, ResponseStore
from warmroute.cluster.worker_changes import WorkerAction
from warmroute.fleet.fleet import Fleet
from warmroute.routing.scheduler import Scheduler
from warmroute.settings import ServerSettings

if TYPE_CHECKING:
    from warmroute.cluster.durable_response_store import DurableResponseStore
    from warmroute.storage.database import Database


class RedisStatus(NamedTuple):
    is_up: bool | None  # whether it answers and takes our writes. None without --redis
    losses: int  # how often it was found emptied or restarted
    peer_count: int  # the other processes that we hear from, those of our own router included
    other_router_count: int = 0


class Replication:
    def __init__(self, settings: ServerSettings) -> None:
        self._cache = ResponseCache(settings.response_store_mib * 2**20, _ttl_s(settings))
        self._fleets: dict[str, Fleet] = {}  # by model
        self.store: ResponseStore | DurableResponseStore = ResponseStore(self._cache)

    @property
    def redis(self) -> RedisStatus:
        return RedisStatus(is_up=None, losses=0, peer_count=0)

    @property
    def stored_bytes(self) -> int:
        return self._cache.used_bytes

    def keep_responses_in(self, database: "Database") -> "DurableResponseStore":
        """The caller starts and closes the new store."""
        from warmroute.cluster.durable_response_store import DurableResponseStore  # it imports SQLAlchemy

        assert isinstance(self.store, ResponseStore)
        self.store = DurableResponseStore(database, interim=self.store)
        return self.store

    async def start(self) -> None:
        """Waits a moment for Redis, and goes on without it."""

    async def close(self) -> None:
        """Tells the other replicas that this one leaves."""

    def reconfigure(self, settings: ServerSettings) -> None:
        """Call it at each reload."""
        self._cache.capacity_bytes = settings.response_store_mib * 2**20
        self._cache.ttl_s = _ttl_s(settings)

    def attach(self, model: str, scheduler: Scheduler, fleet: Fleet, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the other replicas' load has changed."""
        self._fleets[model] = fleet

    def rename(self, old: str, new: str) -> None:
        self._fleets[new] = self._fleets.pop(old)

    def detach(self, model: str) -> None:
        self._fleets.pop(model, None)

    def changed(self) -> None:
        """Our load or a tenant's use has changed, and the other replicas should hear of it soon."""

    async def share_admin_changes(self) -> None:
        """An operator has changed our workers or adapters, and the other replicas should follow."""

    async def change_worker(self, model: str, action: WorkerAction, url: str, kv_events: str | None) -> None:
        """Changes our own fleet, which may refuse with a RequestError, and then everyone's."""
        fleet = self._fleets[model]
        if action == "add":
            fleet.add(url, kv_events)
        else:
            {"drain": fleet.drain, "undrain": fleet.undrain, "remove": fleet.remove}[action](url)


def _ttl_s(settings: ServerSettings) -> float:
    """With a database, as long as OpenAI keeps responses."""
    return settings.response_ttl_s or (30 * 86400.0 if settings.database else 3600.0)
