"""Looks after one worker for as long as it is in the fleet: is it alive, and is it still the one verified?"""

import asyncio
import contextlib
import logging
import random
import time

import msgspec

from warmroute.fleet.client.address import EventSource
from warmroute.fleet.client.probe import ProbeError, ProbeTimeoutError, RouterOverloadedError
from warmroute.fleet.engines.detect import read_info
from warmroute.fleet.engines.info import LoadReport, WorkerInfo
from warmroute.fleet.engines.model_list import read_model
from warmroute.fleet.rank import Rank
from warmroute.fleet.verify.verification import Verifier
from warmroute.fleet.watchdog import Watchdog
from warmroute.fleet.worker import Worker, WorkerState
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.scheduler import Scheduler
from warmroute.settings import ModelSettings

_log = logging.getLogger(__name__)

# In probe intervals.
_SCRAPE_ROUNDS = 2
_IDENTITY_ROUNDS = 5
_LONGEST_BACK_OFF_ROUNDS = 30
_ROUNDS_TO_FORGIVE = 60

_HEALTH_TIMEOUT_S = 4.0
_SILENCE_WHEN_DOWN_S = 2.0  # a worker that shuts down gracefully closes its port but finishes its streams
_FEED_CONNECT_S = 1.0
_SHORTEST_PAUSE_S = 0.02


class Monitor:
    def __init__(
        self,
        worker: Worker,
        settings: ModelSettings,
        given_events: EventSource | None,
        verifier: Verifier,
        scheduler: Scheduler,
    ) -> None:
        self.worker = worker
        self._settings = settings
        self._given_events = given_events
        self._verifier = verifier
        self._scheduler = scheduler
        self._prober = worker.prober
        self._prober.authorization = worker.authorization
        self._watchdogs: list[Watchdog] = []
        self._mirrored: WorkerInfo | None = None  # what the ranks were built for
        self._is_stale = True  # not verified, or perhaps no longer the worker that was
        self._lost_connections = 0
        self._strikes = 0
        self._retry_at: float | None = None
        self._ready_since = 0.0
        self._scrape_at = self._identify_at = 0.0
        self._logged_warnings: list[str] = []
        self._tasks = [asyncio.create_task(self._probe_forever()), asyncio.create_task(self._watch_forever())]

    def reconfigure(self, settings: ModelSettings, given_events: EventSource | None) -> None:
        self._settings = settings
        if (given_events, self.worker.authorization) != (self._given_events, self._prober.authorization):
            self._given_events, self._prober.authorization = given_events, self.worker.authorization
            self._is_stale = True

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._drop_ranks()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._prober.aclose()

    async def _probe_forever(self) -> None:
        while True:
            try:
                await self._probe()
            except RouterOverloadedError as error:
                _log.warning("worker %s was not probed: %s", self.worker.url, error)
            except Exception:
                _log.exception("probing worker %s failed", self.worker.url)
            self._log_new_warnings()
            await asyncio.sleep(_SHORTEST_PAUSE_S)
            await self._pause()

    async def _pause(self) -> None:
        # Jitter keeps the probes of many workers from landing together.
        pause_s = self._settings.probe_interval_s * random.uniform(0.9, 1.1)
        if self.worker.info is None and self._is_stale:  # it is loading its model, and someone is waiting
            pause_s /= 4
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause_s):
                await self.worker.attention.wait()
        self.worker.attention.clear()
        self._look_at_engines()

    async def _watch_forever(self) -> None:
        """Runs apart from the probes, which a sick worker can hold up."""
        progress_count, progress_at = self.worker.progress_count, time.monotonic()
        while True:
            await asyncio.sleep(min(self._settings.probe_interval_s, self._settings.stall_timeout_s / 4))
            self._look_at_engines()
            now = time.monotonic()
            if self.worker.progress_count != progress_count or not self.worker.exchanges:
                progress_count, progress_at = self.worker.progress_count, now
            elif self.worker.health is WorkerState.DOWN and now - progress_at >= _SILENCE_WHEN_DOWN_S:
                self.worker.abort_exchanges("is down")

    def _look_at_engines(self) -> None:
        for watchdog in self._watchdogs:
            if self.worker.health is WorkerState.READY or self.worker.exchanges:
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
            worker.judge(WorkerState.DOWN, str(error))
            self._is_stale, self._retry_at = True, None
            return
        try:
            await self._refresh()
        except ProbeError:  # liveness alone decides whether it is down
            worker.doubt()
        if self._is_stale or self._is_due_another_chance():
            await self._verify()
        if not any(watchdog.is_suspicious for watchdog in self._watchdogs):
            worker.trust(doubts)

    async def _check_alive(self) -> None:
        progress_count = self.worker.progress_count
        timeout_s = min(_HEALTH_TIMEOUT_S, self._settings.stall_timeout_s)
        try:
            answer = await self._prober.ask(self.worker.engine.health_path, timeout_s=timeout_s)
        except ProbeTimeoutError:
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

    async def _refresh(self) -> None:
        """Reads its load, and looks for signs of a restart."""
        info, now = self.worker.info, time.monotonic()
        if info is None or self._is_stale:
            return
        reconnected = self._prober.lost_connections != self._lost_connections
        self._lost_connections = self._prober.lost_connections
        if reconnected and info.boot is None:
            self._is_stale = True
        # A worker in doubt is asked everything, so that a restart shows before it is trusted again.
        asks_all = reconnected or bool(self.worker.doubts and (self.worker.role or self.worker.side_channel))
        if info.has_metrics and (asks_all or now >= self._scrape_at):
            self._scrape_at = now + (_SCRAPE_ROUNDS - 0.5) * self._settings.probe_interval_s
            self._take_report(info, await self.worker.engine.read_report(self._prober))
        if asks_all or now >= self._identify_at or self.worker.health is WorkerState.MISMATCH:
            self._identify_at = now + (_IDENTITY_ROUNDS - 0.5) * self._settings.probe_interval_s
            await self._identify(info)

    def _take_report(self, info: WorkerInfo, report: LoadReport) -> None:
        if report.started_at_s not in (info.started_at_s, None) and info.boot == info.started_at_s:
            self._note_restart()
        for rank in self.worker.ranks:
            rank.load = load = report.loads.get(rank.number)
            if load:
                self._scheduler.report_load(
                    rank.target,
                    time.monotonic(),
                    running=int(load.running),
                    waiting=int(load.waiting),
                    kv_usage=min(load.kv_usage, 1.0),
                )

    async def _identify(self, info: WorkerInfo) -> None:
        if await self.worker.engine.read_add_on(self._prober) != info.add_on:
            self._note_restart()
            return
        known, adapter_changes = info.model, self.worker.adapter_changes
        model = await read_model(self._prober, self._settings)
        if (
            msgspec.structs.replace(model, adapters=known.adapters, adapter_paths=known.adapter_paths)
            != known
        ):
            self._note_restart()
        elif model != known and adapter_changes == self.worker.adapter_changes:  # else the list may be stale
            self.worker.learn(msgspec.structs.replace(info, model=model))

    def _note_restart(self) -> None:
        self._is_stale = True
        if self.worker.health is WorkerState.READY:
            self.worker.judge(WorkerState.STARTING, "it has restarted")

    def _is_due_another_chance(self) -> bool:
        now, interval_s = time.monotonic(), self._settings.probe_interval_s
        if self.worker.health is WorkerState.READY:
            if now - self._ready_since > _ROUNDS_TO_FORGIVE * interval_s:
                self._strikes = 0
            return False
        if self._retry_at is None:
            self._strikes += 1
            self._retry_at = now + min(2 ** min(self._strikes, 8), _LONGEST_BACK_OFF_ROUNDS) * interval_s
        return now >= self._retry_at

    async def _verify(self) -> None:
        worker = self.worker
        was_down = worker.health is WorkerState.DOWN
        self._is_stale, self._retry_at = False, None
        try:
            info = await read_info(self._prober, self._settings, self._given_events)
            # A trial waits behind the worker's other work. But one lost in a hang must not delay the next.
            timeout_s = self._settings.stall_timeout_s * (min(self._strikes / 3, 2) or 2)
            verdict = await self._verifier.verify(self._prober, info, timeout_s=timeout_s)
        except RouterOverloadedError:
            self._is_stale = True
            raise
        except ProbeError as error:
            worker.judge(WorkerState.EJECTED if worker.info else WorkerState.DOWN, str(error))
            return
        self._lost_connections = (
            self._prober.lost_connections if info.boot is None else self._lost_connections
        )
        verdict.trial = verdict.trial or worker.verdict.trial  # open requests are still watched
        worker.engine = self._verifier.engine_for(info)
        worker.verdict, worker.render_version = verdict, verdict.render_version
        if verdict.fault:
            worker.judge(WorkerState.MISMATCH, verdict.fault)
            worker.learn(info)
            return
        if not self._still_mirrors(info, was_down):
            await self._build_ranks(info)
        if info.has_metrics:  # what others have sent it, before the first request is placed
            with contextlib.suppress(ProbeError):
                self._take_report(info, await worker.engine.read_report(self._prober))
        self._ready_since = time.monotonic()
        worker.learn(info)
        worker.judge(WorkerState.READY)

    def _still_mirrors(self, info: WorkerInfo, was_down: bool) -> bool:
        old = self._mirrored
        if old is None or (was_down and info.boot is None):
            return False
        return (old.engine, old.boot, old.cache, old.ranks) == (
            info.engine,
            info.boot,
            info.cache,
            info.ranks,
        )

    async def _build_ranks(self, info: WorkerInfo) -> None:
        worker, cache = self.worker, info.cache
        if worker.health is WorkerState.READY:
            worker.judge(WorkerState.STARTING, "its cache is being read again")
        await self._drop_ranks()
        for number, source in info.ranks.items():
            index = CacheIndex(
                self._settings.served_name,
                cache.block_tokens,
                cache.capacity_blocks,
                bool(source),
                info.cpu_tier_blocks,
                capacity_tokens=info.capacity_tokens,
                reserved_blocks=info.reserved_blocks,
            )
            target = self._scheduler.add_target(worker.url, info.place_of(number), index)
            self._scheduler.set_available(target, False)
            worker.ranks.append(Rank(number, target, source, worker.engine))
        self._watchdogs = [Watchdog(worker, rank, self._prober) for rank in worker.ranks]
        self._mirrored = info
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
        self.worker.ranks, self._watchdogs, self._mirrored = [], [], None
        await asyncio.gather(*(feed.close() for feed in feeds))

    def _log_new_warnings(self) -> None:
        warnings = self.worker.warnings
        for warning in warnings:
            if warning not in self._logged_warnings and warning not in self.worker.fleet_warnings:
                _log.warning("worker %s: %s", self.worker.url, warning)
        self._logged_warnings = warnings
