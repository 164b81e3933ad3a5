"""This process as one of several replicas that share a Redis.

Each replica appends reports to one Redis stream, and reads the reports of the others. A report holds the
sender's open requests and what its tenants have used. All this runs in the background, so no request waits.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import msgspec

from warmroute.cluster.admin_changes import AdminChanges
from warmroute.cluster.redis_link import RedisDownError, RedisLink
from warmroute.cluster.replication import RedisStatus, Replication
from warmroute.cluster.shared_response_store import SharedResponseStore
from warmroute.cluster.worker_changes import WorkerAction
from warmroute.fleet.fleet import Fleet
from warmroute.routing.peers import PEER_TTL_S, PeerReport
from warmroute.routing.scheduler import Scheduler
from warmroute.settings import ServerSettings
from warmroute.tenants.quotas import Quotas, TenantReport

if TYPE_CHECKING:
    from warmroute.tenants.accounts import Accounts

_log = logging.getLogger(__name__)

_HEARTBEAT_S = 0.5
_REPORT_GAP_S = 0.01  # changes that come closer together share a report
_REPORT_GAP_S_PER_REQUEST = 1e-4  # a report lists every open request, so this bounds its share of the CPU


class _Report(msgspec.Struct, omit_defaults=True):
    models: dict[str, PeerReport] = {}
    tenants: dict[str, TenantReport] = {}
    held_costs: dict[str, float] = {}  # against budgets, by account
    is_usage_stuck: bool = False  # the database does not take the sender's usage
    deleted_responses: list[str] = []
    workers_changed: bool = False  # or adapters: the reader should fetch the admin changes now
    leaving: bool = False


_decode_report = msgspec.msgpack.Decoder(_Report).decode


class Replica(Replication):
    def __init__(
        self,
        url: str,
        settings: ServerSettings,
        quotas: Quotas,
        accounts: "Accounts | None" = None,
        router_id: str = "",
    ) -> None:
        """The processes of one router share a `router_id`."""
        super().__init__(settings)
        self._link = RedisLink(url)
        self.store = self._shared_store = SharedResponseStore(
            self._cache, self._link, self._announce_deletion
        )
        self._admin_changes = AdminChanges(self._link, self._fleets)
        self._report_due = asyncio.Event()
        self._name = f"{router_id or secrets.token_hex(8)}.{secrets.token_hex(8)}"
        self._quotas = quotas
        self._accounts = accounts
        self._schedulers: dict[str, tuple[Scheduler, Callable[[], None]]] = {}
        self._heard_at: dict[str, float] = {}  # by peer
        self._next_report = _Report()
        self._last_read_id: bytes | None = None
        self._warned_unreadable = False
        self._closed = False
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def redis(self) -> RedisStatus:
        is_up = self._link.up and not self._link.refuses_writes
        routers = {name.partition(".")[0] for name in (self._name, *self._heard_at)}
        return RedisStatus(is_up, self._link.losses, len(self._heard_at), len(routers) - 1)

    def reconfigure(self, settings: ServerSettings) -> None:
        super().reconfigure(settings)
        self._admin_changes.note_reload()

    def attach(self, model: str, scheduler: Scheduler, fleet: Fleet, on_change: Callable[[], None]) -> None:
        super().attach(model, scheduler, fleet, on_change)
        self._schedulers[model] = scheduler, on_change
        self._admin_changes.apply_to(model)

    def rename(self, old: str, new: str) -> None:
        super().rename(old, new)
        self._schedulers[new] = self._schedulers.pop(old)
        self._admin_changes.rename(old, new)

    def detach(self, model: str) -> None:
        super().detach(model)
        self._schedulers.pop(model, None)
        self._admin_changes.forget_drained()

    def changed(self) -> None:
        self._report_due.set()

    async def start(self) -> None:
        with contextlib.suppress(RedisDownError):
            await self._check_redis()
            if self._link.up:
                self._last_read_id = await self._link.last_report_id()
        self._report_due.set()
        steps = (
            (self._check_redis, _HEARTBEAT_S),
            (self._write_back_responses, _HEARTBEAT_S),
            (self._forget_silent_peers, _HEARTBEAT_S),
            (self._report_when_due, 0.0),
            (self._read_reports, 0.0),
        )
        self._tasks = [asyncio.create_task(self._repeat(step, pause_s)) for step, pause_s in steps]

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._next_report.leaving = True
        with contextlib.suppress(RedisDownError):
            await self._report()
            await self._write_back_responses()
        await self._link.close()

    async def change_worker(self, model: str, action: WorkerAction, url: str, kv_events: str | None) -> None:
        await super().change_worker(model, action, url, kv_events)
        self._admin_changes.record(model, action, url, kv_events)
        await self.share_admin_changes()

    async def share_admin_changes(self) -> None:
        if self._link.up:
            with contextlib.suppress(RedisDownError):  # the next check that succeeds writes it
                await self._admin_changes.sync()
                self._next_report.workers_changed = True
                self._report_due.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]], pause_s: float) -> None:
        while not self._closed:  # the Redis client can turn a cancellation into another error
            try:
                await step()
            except RedisDownError:
                await asyncio.sleep(_HEARTBEAT_S)
            except Exception:
                _log.exception("sharing state with the other replicas failed, and will be tried again")
                await asyncio.sleep(_HEARTBEAT_S)
            else:
                await asyncio.sleep(pause_s)

    async def _check_redis(self) -> None:
        await self._link.probe()
        if self._link.up:
            await self._admin_changes.sync()

    async def _write_back_responses(self) -> None:
        if self._link.up:
            await self._shared_store.catch_up()

    def _announce_deletion(self, key: str) -> None:
        self._next_report.deleted_responses.append(key)
        self._report_due.set()

    async def _report_when_due(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                await self._report_due.wait()
        self._report_due.clear()
        request_count = await self._report()
        await asyncio.sleep(_REPORT_GAP_S + request_count * _REPORT_GAP_S_PER_REQUEST)

    async def _report(self) -> int:
        """Returns the number of requests in the report."""
        now = time.monotonic()
        # Exporting also clears the scheduler's list of new requests. So do it even while Redis is down,
        # or the first report after an outage would be full of stale ones.
        models = {model: scheduler.export(now) for model, (scheduler, _) in self._schedulers.items()}
        if self._link.up:
            report, self._next_report = self._next_report, _Report()
            report.models, report.tenants = models, self._quotas.report(now)
            if accounts := self._accounts:
                report.held_costs, report.is_usage_stuck = accounts.budgets.report(), accounts.is_usage_stuck
            await self._link.append_report(self._name, msgspec.msgpack.encode(report))
        return sum(len(model.requests) for model in models.values())

    async def _read_reports(self) -> None:
        # The id stays None unless this read brings reports. The next read then starts at the stream's end:
        # what was missed is stale, and a Redis that has been replaced may count from a lower id.
        after_id, self._last_read_id = self._last_read_id, None
        if after_id is None:
            after_id = await self._link.last_report_id()
            self._shared_store.note_missed_reports()
        asked_at = time.monotonic()
        entries = await self._link.reports_after(after_id)
        if time.monotonic() - asked_at > PEER_TTL_S:  # we were frozen, and old reports may be trimmed
            self._shared_store.note_missed_reports()
        for self._last_read_id, sender, encoded in entries:
            if sender != self._name and (report := self._decode(encoded)):
                self._apply_report(sender, report, time.monotonic())
                if report.workers_changed:
                    await self._admin_changes.sync()

    def _decode(self, encoded: bytes) -> _Report | None:
        try:
            return _decode_report(encoded)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if not self._warned_unreadable:
                _log.warning("ignoring reports on Redis that this release cannot read")
            self._warned_unreadable = True
            return None

    def _apply_report(self, peer: str, report: _Report, now: float) -> None:
        if peer not in self._heard_at:
            self._report_due.set()  # a newcomer should not have to wait for our heartbeat
        self._heard_at[peer] = now
        self._quotas.take_in(peer, report.tenants, now)
        if self._accounts:
            self._accounts.take_in(peer, report.held_costs, is_usage_stuck=report.is_usage_stuck)
        self._shared_store.forget(report.deleted_responses)
        for model, (scheduler, on_change) in self._schedulers.items():
            if model in report.models:
                scheduler.absorb(peer, report.models[model], now)
                on_change()
        if report.leaving:
            self._forget_peer(peer, now)

    async def _forget_silent_peers(self) -> None:
        now = time.monotonic()
        for peer in [peer for peer, heard_at in self._heard_at.items() if now - heard_at > PEER_TTL_S]:
            self._forget_peer(peer, now)

    def _forget_peer(self, peer: str, now: float) -> None:
        del self._heard_at[peer]
        self._quotas.forget(peer)
        if self._accounts:
            self._accounts.forget(peer)
        for scheduler, on_change in self._schedulers.values():
            scheduler.forget_peer(peer, now)
            on_change()
