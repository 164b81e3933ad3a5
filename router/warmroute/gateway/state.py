"""The parts of one running router, and the changing of its settings."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import msgspec

from warmroute.cluster.replication import Replication
from warmroute.errors import SetupError
from warmroute.fleet.discovery.roster import check_workers
from warmroute.gateway.http.body_reader import BodyReader
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.http.drain import Drain
from warmroute.gateway.http.record import RecentRecords
from warmroute.gateway.http.render_threads import RenderThreads
from warmroute.gateway.models.catalog import Catalog
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.process.ipc import ProcessGroup
from warmroute.gateway.telemetry.gauges import StateCollector
from warmroute.gateway.telemetry.metrics import Metrics
from warmroute.prompt.renderer import Renderer, load_renderer
from warmroute.settings import RenderSettings, Settings
from warmroute.tenants.access import Access
from warmroute.tenants.billing import Bill
from warmroute.tenants.quotas import Quotas

_log = logging.getLogger(__name__)

_FIXED_SERVER_KEYS = (
    "host",
    "port",
    "tls_cert",
    "tls_key",
    "redis",
    "processes",
    "log_format",
    "otlp_endpoint",
)
# Another rendering would refuse every running worker at once. It rolls out on routers of its own.
_FIXED_MODEL_KEYS = tuple(name for name in RenderSettings.__struct_fields__ if name != "served_model_name")


class Gateway:
    def __init__(
        self, settings: Settings, read_settings: Callable[[], Settings], siblings: ProcessGroup
    ) -> None:
        self.settings = settings
        self.siblings = siblings
        self.started_unix_s = time.time()
        self.access = Access(settings)
        self.quotas = Quotas(settings)
        self.replication = Replication(settings.server, self.quotas)
        self.catalog = Catalog()
        self.intake = BodyReader(settings.server)
        self.lanes = RenderThreads()
        self.drain = Drain()
        self.recent = RecentRecords()
        self.metrics = Metrics()
        self.metrics.registry.register(StateCollector(self.catalog, self.intake, self.replication))
        self._read_settings = read_settings
        self._reloading = asyncio.Lock()
        self._retiring: dict[Pool, asyncio.Task[None]] = {}
        self._reloads: set[asyncio.Task[None]] = set()

    @property
    def is_ready(self) -> bool:
        return not self.drain.has_begun and any(pool.fleet.ready for pool in self.catalog.pools.values())

    def admit(self, visit: RequestContext, *, counting: bool = False) -> Bill:
        """Call it before the body is read. A `counting` request only counts or converts tokens."""
        body_bytes = visit.http.content_length or 0
        ticket = self.quotas.open(visit.tenant, visit.now_s(), counting=counting, body_bytes=body_bytes)
        return Bill(visit.record, ticket, self.replication.changed)

    async def start(self, renderers: dict[str, Renderer]) -> None:
        await self._follow_models(self.settings, renderers)
        await self.replication.start()

    async def close(self) -> None:
        pools = [*self.catalog.pools.values(), *self._retiring]
        for task in (*self._retiring.values(), *self._reloads):
            task.cancel()
        await self.replication.close()
        await asyncio.gather(*(pool.close() for pool in pools))
        self.lanes.close()

    async def reload(self) -> None:
        """Read the settings again. If they are bad, raise SetupError and change nothing."""
        async with self._reloading:
            try:
                settings = self._read_settings()
                self._check_change(settings)
                renderers = await asyncio.to_thread(load_renderers, settings, set(self.catalog.pools))
            except SetupError as error:
                self.metrics.count_reload(ok=False)
                _log.error("reload refused, the running configuration stays: %s", error)
                raise
            self.settings, self.intake.settings = settings, settings.server
            self.siblings.note_settings(settings)
            self.access.reconfigure(settings)
            self.quotas.reconfigure(settings)
            self.replication.reconfigure(settings.server)
            logging.getLogger("warmroute").setLevel(settings.server.log_level.upper())
            await self._follow_models(settings, renderers)
            self.metrics.count_reload(ok=True)
            _log.info("configuration reloaded")

    def reload_soon(self) -> None:
        async def reload() -> None:
            with contextlib.suppress(SetupError):  # logged and counted
                await self.reload()

        task = asyncio.create_task(reload())
        self._reloads.add(task)
        task.add_done_callback(self._reloads.discard)

    def _check_change(self, settings: Settings) -> None:
        self.access.check(settings)
        _refuse_change(self.settings.server, settings.server, _FIXED_SERVER_KEYS, "")
        for model in settings.models:
            if pool := self.catalog.pools.get(model.served_name):
                _refuse_change(pool.settings, model, _FIXED_MODEL_KEYS, f" of {pool.name}")
                check_workers(model)

    async def _follow_models(self, settings: Settings, renderers: dict[str, Renderer]) -> None:
        pools = {}
        for model in settings.models:
            if pool := self.catalog.pools.get(model.served_name):
                pool.reconfigure(model)
            else:
                pool = Pool(model, renderers[model.served_name], self.replication)
                self.metrics.add_model(pool.name)
                await pool.start()
            pools[pool.name] = pool
        for name, pool in self.catalog.pools.items():
            if name not in pools:
                self.replication.detach(name)
                self._retiring[pool] = asyncio.create_task(self._retire(pool))
        self.catalog.pools = pools

    async def _retire(self, pool: Pool) -> None:
        await asyncio.sleep(1)  # a request that is being rendered has no lease yet
        while not pool.is_idle:
            await asyncio.sleep(1)
        await pool.close()
        del self._retiring[pool]


def load_renderers(settings: Settings, loaded: set[str]) -> dict[str, Renderer]:
    models = [model for model in settings.models if model.served_name not in loaded]
    for model in models:
        check_workers(model)
    return {model.served_name: load_renderer(model) for model in models}


def _refuse_change(old: msgspec.Struct, new: msgspec.Struct, keys: tuple[str, ...], owner: str) -> None:
    for key in keys:
        if getattr(old, key) != getattr(new, key):
            raise SetupError(f"{key}{owner} cannot change in a running router")
