"""Looks after one worker for as long as it is in the fleet.

Each round of probes checks that the worker is alive. Some rounds also read its load, or look for signs of
a restart. A worker that is new, has restarted or was down is verified before it gets traffic, and one that
was ejected is verified again after a growing wait. A watchdog for each rank notices hangs. A worker that a
trainer has paused runs nothing, so it is neither verified nor watched until it resumes.
"""

import asyncio
import contextlib
import logging
import time

from msgspec.structs import replace

from warmroute.fleet.client.address import EventSource
from warmroute.fleet.client.probe import ProbeError, ProbeTimeoutError, RouterOverloadedError
from warmroute.fleet.discovery.roster import Entry
from warmroute.fleet.engines.detect import read_info
from warmroute.fleet.engines.info import LoadReport, WorkerInfo
from warmroute.fleet.engines.model_list import read_model
from warmroute.fleet.rank import Rank
from warmroute.fleet.verify.verification import Verifier
from warmroute.fleet.watchdog import Watchdog
from warmroute.fleet.worker import Worker, WorkerState
from warmroute.routing.cache.keys import ANY_MODEL
from warmroute.routing.scheduler import Scheduler
from warmroute.settings import ModelSettings

_log = logging.getLogger(__name__)

# Counted in rounds of probes, each `probe_interval_s` long.
_SCRAPE_ROUNDS = 2
_IDENTITY_ROUNDS = 5
_LONGEST_BACK_OFF_ROUNDS = 30
_ROUNDS_TO_RESET_BACK_OFF = 60

_HEALTH_TIMEOUT_S = 4.0
_SILENCE_WHEN_DOWN_S = 2.0  # a worker that shuts down gracefully closes its port but finishes its streams
_PAUSE_TIMEOUT_S = 4.0
_FEED_CONNECT_S = 1.0
_SHORTEST_WAIT_S = 0.02


class Monitor:
    def __init__(
        self, worker: Worker, settings: ModelSettings, verifier: Verifier, scheduler: Scheduler
    ) -> None:
        """Call `configure` next, before the event loop runs the first probe."""
        self.worker = worker
        self._settings = settings
        self._given_events: EventSource | None = None
        self._verifier = verifier
        self._scheduler = scheduler
        self._prober = worker.prober
        self._watchdogs: list[Watchdog] = []
        self._ranks_info: WorkerInfo | None = None  # what the worker said when its ranks were built
        self._needs_verifying = True  # it is new, or may have restarted
        self._may_pause = True  # until it turns out to have no route for that
        self._lost_connections = 0
        self._retry_count = 0
        self._retry_at: float | None = None
        self._ready_since = 0.0
        self._scrape_at = self._check_identity_at = 0.0
        self._logged_warnings: list[str] = []
        self._tasks = [asyncio.create_task(self._probe_forever()), asyncio.create_task(self._watch_forever())]

    def configure(self, settings: ModelSettings, entry: Entry) -> None:
        self._settings = settings
        given = entry.events, entry.address.authorization(settings.worker_api_key)
        if given != (self._given_events, self._prober.authorization):
            self._given_events, self._prober.authorization = given
            self._needs_verifying = True

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._drop_ranks()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._prober.close()

    async def _probe_forever(self) -> None:
        while True:
            try:
                await self._probe()
            except RouterOverloadedError as error:
                _log.warning("worker %s was not probed: %s", self.worker.url, error)
            except Exception:
                _log.exception("probing worker %s failed", self.worker.url)
            self._log_new_warnings()
            await self._wait_for_round()

    async def _wait_for_round(self) -> None:
        wait_s = self._settings.probe_interval_s
        if self.worker.info is None and self._needs_verifying:
            wait_s /= 4  # it is loading its model, and someone is waiting
        earliest = time.monotonic() + _SHORTEST_WAIT_S
        timer = asyncio.get_running_loop().call_later(_until_beat_s(wait_s), self.worker.probe_now.set)
        try:
            await self.worker.probe_now.wait()
        finally:
            timer.cancel()
        if (early_s := earliest - time.monotonic()) > 0:
            await asyncio.sleep(early_s)
        self.worker.probe_now.clear()
        self._run_watchdogs()

    async def _watch_forever(self) -> None:
        """Runs the watchdogs, and ends the requests of a dead worker. A sick one can hold up the probes."""
        progress_count, progress_at = self.worker.progress_count, time.monotonic()
        while True:
            period_s = min(self._settings.probe_interval_s, self._settings.stall_timeout_s / 4)
            await asyncio.sleep(period_s if self.worker.exchanges else _until_beat_s(period_s))
            self._run_watchdogs()
            now = time.monotonic()
            if self.worker.progress_count != progress_count or not self.worker.exchanges:
                progress_count, progress_at = self.worker.progress_count, now
            elif self.worker.health is WorkerState.DOWN and now - progress_at >= _SILENCE_WHEN_DOWN_S:
                self.worker.abort_exchanges("is down")

    def _run_watchdogs(self) -> None:
        for watchdog in self._watchdogs:
            if not self.worker.is_paused and (
                self.worker.health is WorkerState.READY or self.worker.exchanges
            ):
                watchdog.look(time.monotonic(), self._settings.stall_timeout_s)
            else:
                watchdog.stop()

    async def _probe(self) -> None:
        worker, doubts = self.worker, self.worker.doubts
        try:
            await self._check_alive()
        except RouterOverloadedError:
            raise
        except ProbeError as error:
            worker.set_health(WorkerState.DOWN, str(error))
            self._needs_verifying, self._retry_at = True, None
            return
        if self._may_pause or self._needs_verifying or worker.is_paused:
            await self._check_pause()
        try:
            await self._refresh()
        except ProbeError:  # liveness alone decides whether it is down
            worker.doubt()
        if not worker.is_paused and (self._needs_verifying or self._is_retry_due()):
            await self._verify()
        if not any(watchdog.is_suspicious for watchdog in self._watchdogs):
            worker.clear_doubts(doubts)

    async def _check_alive(self) -> None:
        progress_count = self.worker.progress_count
        timeout_s = min(_HEALTH_TIMEOUT_S, self._settings.stall_timeout_s)
        try:
            answer = await self._prober.ask(self.worker.engine.health_path, timeout_s=timeout_s)
        except ProbeTimeoutError:
            # A busy worker may be slow to answer. It is down only if nothing else shows life either.
            self.worker.doubt()
            try:
                if self.worker.progress_count == progress_count:
                    await self._prober.ask("/v1/models", timeout_s=timeout_s)
            except ProbeTimeoutError:
                if self.worker.progress_count == progress_count:
                    raise ProbeError(f"it has answered nothing for {2 * timeout_s:g} s") from None
            return
        if answer.status != 200 and not answer.is_refusal:
            raise ProbeError(answer.describe())

    async def _check_pause(self) -> None:
        """An update of the weights can block the answer. Without one, the last state stays."""
        is_paused: bool | None = self.worker.is_paused
        with contextlib.suppress(ProbeError):
            is_paused = await self.worker.engine.read_pause(self._prober, _PAUSE_TIMEOUT_S)
        self._may_pause = is_paused is not None
        self.worker.note_pause(bool(is_paused))

    async def _refresh(self) -> None:
        """Reads its load, and looks for signs of a restart."""
        info, now = self.worker.info, time.monotonic()
        if info is None or self._needs_verifying:
            return
        reconnected = self._prober.lost_connections != self._lost_connections
        self._lost_connections = self._prober.lost_connections
        if reconnected and info.boot is None:  # a lost connection is then the only sign of a restart
            self._needs_verifying = True
        # Peers depend on a worker that moves KV, so a restart must show before its doubts are cleared.
        asks_all = reconnected or bool(self.worker.doubts and (self.worker.role or self.worker.side_channel))
        if info.has_metrics and (asks_all or now >= self._scrape_at):
            self._scrape_at = now + (_SCRAPE_ROUNDS - 0.5) * self._settings.probe_interval_s
            self._apply_report(info, await self.worker.engine.read_report(self._prober))
        if asks_all or now >= self._check_identity_at or self.worker.health is WorkerState.MISMATCH:
            self._check_identity_at = now + (_IDENTITY_ROUNDS - 0.5) * self._settings.probe_interval_s
            await self._check_identity(info)

    def _apply_report(self, info: WorkerInfo, report: LoadReport) -> None:
        if report.started_at_s not in (info.started_at_s, None) and info.boot == info.started_at_s:
            self._note_restart()
        for rank in self.worker.ranks:
            rank.load = load = report.loads.get(rank.number)
            if load and load.cpu_tier_blocks:
                rank.target.index.note_cpu_tier_size(load.cpu_tier_blocks)
            if load:
                self._scheduler.report_load(
                    rank.target,
                    time.monotonic(),
                    running=int(load.running),
                    waiting=int(load.waiting),
                    kv_usage=min(load.kv_usage, 1.0),
                )

    async def _check_identity(self, info: WorkerInfo) -> None:
        if await self.worker.engine.read_add_on(self._prober) != info.add_on:
            self._note_restart()
            return
        known, adapter_changes = info.model, self.worker.adapter_changes
        # Sought by the worker's own name for it, so that a rename in the router does not look like a restart.
        listed = await read_model(self._prober, replace(self._settings, served_model_name=known.name))
        model = replace(listed, is_named=known.is_named)
        if replace(model, adapters=known.adapters) != known:
            self._note_restart()
        elif model != known and adapter_changes == self.worker.adapter_changes:  # or the list predates ours
            self.worker.update_info(replace(info, model=model))

    def _note_restart(self) -> None:
        self._needs_verifying = True
        if self.worker.health is WorkerState.READY:
            self.worker.set_health(WorkerState.STARTING, "it has restarted")

    def _is_retry_due(self) -> bool:
        now, interval_s = time.monotonic(), self._settings.probe_interval_s
        if self.worker.health is WorkerState.READY:
            if now - self._ready_since > _ROUNDS_TO_RESET_BACK_OFF * interval_s:
                self._retry_count = 0
            return False
        if self._retry_at is None:
            self._retry_count += 1
            self._retry_at = now + min(2 ** min(self._retry_count, 8), _LONGEST_BACK_OFF_ROUNDS) * interval_s
        return now >= self._retry_at

    async def _verify(self) -> None:
        worker = self.worker
        was_down = worker.health is WorkerState.DOWN
        self._needs_verifying, self._retry_at = False, None
        try:
            info = await read_info(self._prober, self._settings, self._given_events)
            # The test request waits behind the worker's other work, so it gets a long time. The first retries
            # get less, so that a request which is lost in a hang does not delay the next for long.
            timeout_s = self._settings.stall_timeout_s * (min(self._retry_count / 3, 2) or 2)
            verdict = await self._verifier.verify(self._prober, info, timeout_s=timeout_s)
        except RouterOverloadedError:
            self._needs_verifying = True
            raise
        except ProbeError as error:
            worker.set_health(WorkerState.EJECTED if worker.info else WorkerState.DOWN, str(error))
            return
        if info.boot is None:
            self._lost_connections = self._prober.lost_connections
        verdict.trial = verdict.trial or worker.verdict.trial  # the watchdogs need one for its open requests
        worker.engine = self._verifier.engine_for(info)
        worker.verdict = verdict
        if verdict.fault:
            worker.set_health(WorkerState.MISMATCH, verdict.fault)
            worker.update_info(info)
            return
        if not self._ranks_are_current(info, was_down):
            await self._build_ranks(info)
        if info.has_metrics:  # learn what others have sent it, before we place the first request
            with contextlib.suppress(ProbeError):
                self._apply_report(info, await worker.engine.read_report(self._prober))
        self._ready_since = time.monotonic()
        worker.update_info(info)
        worker.set_health(WorkerState.READY)

    def _ranks_are_current(self, info: WorkerInfo, was_down: bool) -> bool:
        old = self._ranks_info
        if old is None or (was_down and info.boot is None):
            return False
        return all(getattr(old, name) == getattr(info, name) for name in ("engine", "boot", "cache", "ranks"))

    async def _build_ranks(self, info: WorkerInfo) -> None:
        worker = self.worker
        if worker.health is WorkerState.READY:
            worker.set_health(WorkerState.STARTING, "its cache is being read again")
        await self._drop_ranks()
        for number in info.ranks:
            index = info.new_index(ANY_MODEL, number, self._verifier.attention_chunk_tokens)
            target = self._scheduler.add_target(worker.url, info.place_of(number), index)
            self._scheduler.set_available(target, False)
            worker.ranks.append(Rank(number, target, info, worker.engine))
        self._watchdogs = [Watchdog(worker, rank, self._prober) for rank in worker.ranks]
        self._ranks_info = info
        # A subscriber misses what is published before it has joined.
        deadline = time.monotonic() + _FEED_CONNECT_S
        while not all(feed.connected for feed in worker.feeds) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def _drop_ranks(self) -> None:
        feeds = self.worker.feeds
        for watchdog in self._watchdogs:
            watchdog.stop()
        for target in self.worker.targets:
            self._scheduler.remove_target(target)
        self.worker.ranks, self._watchdogs, self._ranks_info = [], [], None
        await asyncio.gather(*(feed.close() for feed in feeds))

    def _log_new_warnings(self) -> None:
        warnings = self.worker.warnings
        for warning in warnings:
            if warning not in self._logged_warnings and warning not in self.worker.fleet_warnings:
                _log.warning("worker %s: %s", self.worker.url, warning)
        self._logged_warnings = warnings


def _until_beat_s(period_s: float) -> float:
    """All monitors keep one beat, since waking the process for each costs more than the work that it does.

    A timer may fire a little early, so a beat that is very near counts as past.
    """
    margin_s = period_s / 10
    return period_s + margin_s - (time.monotonic() + margin_s) % period_s
