"""The parts of one running router, and the changing of its settings."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from warmroute.cluster.replication import Replication
from warmroute.errors import SetupError
from warmroute.fleet.discovery.roster import check_workers
from warmroute.fleet.served_model import commit_to_follow, load_workers_renderer
from warmroute.gateway.capture import Capture
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache.cache import ConversationCache
from warmroute.gateway.executor import Executor
from warmroute.gateway.http.body_reader import BodyReader
from warmroute.gateway.http.drain import Drain
from warmroute.gateway.models.catalog import Catalog, check_catalog
from warmroute.gateway.models.changes import FIXED_MODEL_KEYS, UsableModels, kept_pools
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.process.ipc import ProcessGroup
from warmroute.gateway.sessions.store import SessionStore
from warmroute.gateway.telemetry.metrics import Metrics
from warmroute.gateway.telemetry.recent import RecentRecords
from warmroute.prompt.renderer import Renderer, load_renderer
from warmroute.request import JsonObject
from warmroute.settings import ServerSettings, Settings, TenantSettings
from warmroute.storage.rows import AuditEntry, Caller
from warmroute.tenants.access import DEFAULT_TENANT, Access
from warmroute.tenants.billing import Bill
from warmroute.tenants.budgets import day_of
from warmroute.tenants.quotas import Quotas

if TYPE_CHECKING:
    from warmroute.tenants.accounts import Accounts
    from warmroute.tenants.registry import Registry
    from warmroute.tenants.reports import Reports

_log = logging.getLogger(__name__)

_FIXED_SERVER_KEYS = (
    "host",
    "port",
    "tls_cert",
    "tls_key",
    "redis",
    "database",
    "capture",
    "processes",
    "log_format",
    "otlp_endpoint",
)
_COMMIT_CHECK_S = 1.0
_COMMIT_RETRY_S = 30.0


class Gateway:
    def __init__(
        self, settings: Settings, read_settings: Callable[[], Settings], processes: ProcessGroup
    ) -> None:
        self.settings = settings
        self.processes = processes
        self.started_unix_s = time.time()
        self.access = Access(settings)
        self.quotas = Quotas(settings)
        self.catalog = Catalog()
        self.capture = Capture(settings.server.capture) if settings.server.capture else None
        self.body_reader = BodyReader(settings.server)
        self.executor = Executor()
        self.conversations = ConversationCache(settings.server.conversation_cache_mib << 20)
        self.sessions = SessionStore(lambda: self.settings.server)
        self.drain = Drain()
        self.recent = RecentRecords()
        self.metrics = Metrics()
        self.accounts: Accounts | None = None
        self.registry: Registry | None = None
        self.reports: Reports | None = None
        if settings.server.database:
            self._open_database(settings.server.database)
        self.replication = _replication(settings.server, self.quotas, self.accounts, processes.router_id)
        self._durable_responses = self.accounts and self.replication.keep_responses_in(self.accounts.database)
        # Of the models at the start only, so that one which a reload adds does not make the router unready.
        self._first_fleets_known: list[asyncio.Event] = []
        self._read_settings = read_settings
        self._reloading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def why_not_ready(self) -> str | None:
        """In words that anyone may read, since /ready needs no key."""
        pools = self.catalog.pools.values()
        if self.drain.has_begun:
            return "The router is shutting down."
        if self.accounts and not self.accounts.keyring.is_loaded:
            return "The router has not been able to read its database yet."
        if not all(event.is_set() for event in self._first_fleets_known):
            return "The router is still finding and checking its workers."
        if self.catalog.upstreams or any(pool.fleet.ready for pool in pools):
            return None
        if self.access.requires_key:
            return "No worker can take traffic. /admin/workers says why."
        return " ".join(pool.fleet.refusal().message for pool in pools)

    def tenant_names(self) -> set[str]:
        return {DEFAULT_TENANT, *(tenant.name for tenant in self._tenants())}

    def admit(self, ctx: RequestContext, *, counting: bool) -> Bill:
        """Checks the tenant's limits, before the body is read. A `counting` request needs no budget."""
        if self.accounts and not counting:
            self.accounts.budgets.check(ctx.tenant, day_of(time.time()))
            self.accounts.ledger.check_room()
        body_bytes = ctx.http.content_length or 0
        ticket = self.quotas.open(ctx.tenant, time.monotonic(), counting=counting, body_bytes=body_bytes)
        return Bill(ctx.tenant, ctx.record, ticket, self.accounts, self.replication.changed)

    def audit(self, action: str, subject: str, details: JsonObject, caller: Caller) -> None:
        """Records an operator's change to the fleet, if there is a database."""
        if self.accounts:
            self.accounts.ledger.note(AuditEntry(time.time(), action, subject, details, *caller))

    async def start(self, renderers: dict[str, Renderer]) -> None:
        if self.access.identity:
            await self.access.identity.refresh()
        if self.accounts:
            await self.accounts.start()
            server = self.settings.server
            if not (server.admin_key or server.named_admin_keys or (server.jwt and server.jwt.admins)):
                _log.warning("without --admin-key, no key can be created or revoked through this router")
        await self._follow_models(self.settings, renderers, {})
        self._first_fleets_known = [pool.fleet.is_known for pool in self.catalog.pools.values()]
        await self.replication.start()
        self._tasks.add(asyncio.create_task(self._follow_commits()))
        if self._durable_responses:
            self._durable_responses.start()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        unwritten_count = await self._durable_responses.close() if self._durable_responses else 0
        self.access.close()
        await self.replication.close()
        await self.catalog.close()
        self.executor.close()
        if self.capture:
            self.capture.close()
        if self.accounts:
            await self.accounts.close()
        if unwritten_count and not self.replication.redis.is_up:  # otherwise Redis goes on serving them
            raise SetupError(f"the database is down, so {unwritten_count} stored responses are lost")

    async def agree_on_keys(self) -> None:
        """Makes sure that no process stays open while another asks for keys.

        Each process reads the file itself, and one may find it broken just after another found keys in it.
        """
        if self.processes.count > 1:
            for answer in (await self.processes.ask("keys", self.trade_keys("").decode())).values():
                self.trade_keys(answer.decode())

    def trade_keys(self, encoded: str) -> bytes:
        """Takes another process's keys if it requires a key where we do not, and returns ours."""
        if encoded and self.access.is_laxer_than(theirs := msgspec.json.decode(encoded, type=Settings)):
            keys = {
                name: getattr(theirs.server, name)
                for name in ("api_key", "admin_key", "named_admin_keys", "viewer_key", "jwt")
            }
            server = msgspec.structs.replace(self.settings.server, **keys)
            self._follow_keys(msgspec.structs.replace(self.settings, server=server, tenants=theirs.tenants))
        return msgspec.json.encode(
            Settings(server=self.settings.server, models=[], tenants=self.settings.tenants)
        )

    async def reload(self, caller: Caller | None) -> list[str]:
        """Read the settings again. If they are bad, raise SetupError and change nothing.

        Returns warnings. Of several processes, only one gets the `caller`, and writes the audit entry.
        """
        async with self._reloading:
            old_cache_mib = self.settings.server.conversation_cache_mib
            try:
                settings = await asyncio.to_thread(self._read_settings)  # it may ask the workers
                self._check_change(settings)
                kept = kept_pools(self.catalog, settings)
                renderers = await asyncio.to_thread(load_renderers, settings, set(kept))
                usable = UsableModels(self.catalog, self._tenants())
                self._follow_keys(settings)
            except Exception as error:  # a broken file can upset a parser in any way
                refusal = (
                    error
                    if isinstance(error, SetupError)
                    else SetupError(f"it cannot be read: {type(error).__name__}")
                )
                self.metrics.count_reload(ok=False)
                _log.error("reload refused, the running configuration stays: %s", refusal)
                raise refusal from None
            if settings.server.conversation_cache_mib != old_cache_mib or len(kept) < len(self.catalog.pools):
                # The cache's entries would keep a removed model's renderer in memory.
                self.conversations = ConversationCache(settings.server.conversation_cache_mib << 20)
            self.body_reader.settings = settings.server
            self.replication.reconfigure(settings.server)
            logging.getLogger("warmroute").setLevel(settings.server.log_level.upper())
            await self._follow_models(settings, renderers, kept)
            warnings = usable.losses(self.catalog, self._tenants())
            for warning in warnings:
                _log.warning("%s", warning)
            await self.agree_on_keys()
            self.metrics.count_reload(ok=True)
            if caller:
                self.audit("settings.reload", "", {}, caller)
            _log.info("configuration reloaded")
            return warnings

    def reload_soon(self, caller: Caller | None = None) -> None:
        async def reload() -> None:
            with contextlib.suppress(SetupError):  # logged and counted
                await self.reload(caller)

        task = asyncio.create_task(reload())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _open_database(self, location: str) -> None:
        # Imported late, since SQLAlchemy and Alembic cost half a second and tens of megabytes.
        from warmroute.tenants import accounts, registry, reports

        self.accounts = accounts.Accounts(location, self.settings, self.quotas)
        self.access = Access(self.settings, self.accounts.keyring)
        self.registry = registry.Registry(self.accounts, self.access)
        self.reports = reports.Reports(self.accounts)

    def _follow_keys(self, settings: Settings) -> None:
        self.access.reconfigure(settings)  # first, since it may refuse
        if self.access.identity:
            self.access.identity.refresh()
        self.settings = settings
        self.processes.note_settings(settings)
        (self.accounts or self.quotas).reconfigure(settings)

    def _check_change(self, settings: Settings) -> None:
        self.access.check(settings)
        _refuse_change(self.settings.server, settings.server, _FIXED_SERVER_KEYS, "")
        for model in settings.models:
            if pool := self.catalog.pools.get(model.served_name):
                _refuse_change(pool.settings, model, FIXED_MODEL_KEYS, f" of {pool.name}")
            check_workers(model)

    def _tenants(self) -> list[TenantSettings]:
        return list(self.accounts.keyring.tenant_settings() if self.accounts else self.settings.tenants)

    async def _follow_commits(self) -> None:
        """Once all of a model's workers have restarted on a newer commit of it, so must its renderer."""
        while True:
            await asyncio.sleep(_COMMIT_CHECK_S)
            try:
                async with self._reloading:
                    for pool in self.catalog.pools.values():
                        if commit := commit_to_follow(pool.settings, pool.renderer, pool.fleet):
                            await self._change_commit(pool, commit)
            except SetupError as error:
                _log.error("cannot take the commit that the workers run: %s", error)
                await asyncio.sleep(_COMMIT_RETRY_S)
            except Exception:
                _log.exception("cannot take the commit that the workers run")
                await asyncio.sleep(_COMMIT_RETRY_S)

    async def _change_commit(self, old: Pool, commit: str) -> None:
        _log.warning("%s: no worker fits, so taking commit %s, which they run", old.name, commit)
        settings = msgspec.structs.replace(old.settings, revision=commit)
        renderer = await asyncio.to_thread(load_renderer, settings)
        self.conversations = ConversationCache(self.settings.server.conversation_cache_mib << 20)
        kept = {name: pool for name, pool in self.catalog.pools.items() if pool is not old}
        await self._follow_models(self.settings, {old.name: renderer}, kept)
        self.catalog.pools[old.name].fleet.take_over(old.fleet)

    async def _follow_models(
        self, settings: Settings, renderers: dict[str, Renderer], kept: dict[str, Pool]
    ) -> None:
        pools = {}
        for model in settings.models:
            self.metrics.add_model(model.served_name)
            if not (pool := kept.get(model.served_name)):
                pool = Pool(model, renderers[model.served_name], self.replication, self.capture)
                await pool.start()
            elif pool.settings is not model:
                pool.reconfigure(model)
            pools[pool.name] = pool
        for name in self.catalog.pools.keys() - pools.keys():
            self.replication.detach(name)
        self.catalog.follow(settings, pools)
        for upstream in settings.upstreams:
            self.metrics.add_model(upstream.served_name)


def load_renderers(settings: Settings, loaded: set[str]) -> dict[str, Renderer]:
    check_catalog(settings)
    models = [model for model in settings.models if model.served_name not in loaded]
    for model in models:
        check_workers(model)
    return {model.served_name: load_workers_renderer(model) for model in models}


def _refuse_change(old: msgspec.Struct, new: msgspec.Struct, keys: tuple[str, ...], owner: str) -> None:
    for key in keys:
        if getattr(old, key) != getattr(new, key):
            raise SetupError(f"{key}{owner} cannot change in a running router")


def _replication(
    settings: ServerSettings, quotas: Quotas, accounts: "Accounts | None", router_id: str
) -> Replication:
    if not settings.redis:
        return Replication(settings)
    from warmroute.cluster.replica import Replica  # importing redis costs several megabytes

    return Replica(settings.redis, settings, quotas, accounts, router_id)
