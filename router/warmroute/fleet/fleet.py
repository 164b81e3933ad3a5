"""One model's workers, kept in step with the roster, and the scheduler's targets in step with them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.fleet.adapters import Adapters
from warmroute.fleet.client.address import parse_address, parse_event_source
from warmroute.fleet.client.probe import one_line
from warmroute.fleet.discovery.roster import Entry, Roster, parse_worker_address
from warmroute.fleet.engines.detect import usual_engine
from warmroute.fleet.monitor import Monitor
from warmroute.fleet.verify.uniformity import (
    disputed_adapters,
    mixed_settings,
    other_models,
    why_no_hand_over,
)
from warmroute.fleet.verify.verification import Verifier
from warmroute.fleet.worker import Worker, WorkerState
from warmroute.prompt.renderer import Renderer
from warmroute.routing.scheduler import Scheduler
from warmroute.settings import ModelSettings

_log = logging.getLogger(__name__)

_Parsed = TypeVar("_Parsed")

_DNS_ROUNDS = 5  # probe intervals between two look-ups
_WORKERS_NAMED_IN_REFUSAL = 4
_LONGEST_START_S = 30.0  # for finding the workers and checking them


class Fleet:
    def __init__(
        self, settings: ModelSettings, renderer: Renderer, scheduler: Scheduler, on_change: Callable[[], None]
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self.ready = False
        # Set for good once a worker is ready, or all have been found and checked, or that has taken too long.
        self.is_known = asyncio.Event()
        self.has_unpaused_worker = False
        self.takes_packed_ids = self.takes_thinking_budget = False  # every ready worker does
        self.engine = usual_engine()  # a ready worker's, for questions that come before one is chosen
        self.context_tokens: int | None = None
        self.adapters = Adapters(self.workers, settings.max_queue_wait_s)
        self._settings = settings
        self._render_version = renderer.render_version
        self._scheduler = scheduler
        self._on_change = on_change
        self._verifier = Verifier(renderer)
        self._roster = Roster(
            settings, self._follow_roster, lambda url: scheduler.loss_cost_s(url, time.monotonic())
        )
        self._monitors: dict[str, Monitor] = {}  # by base URL
        self._drained: set[str] = set()
        self._paused: set[str] = set()
        self._reading_adapters = asyncio.Lock()
        self._adapters_read_at = 0.0
        self._warnings: list[str] = []
        self._roster_changed = asyncio.Event()
        self._resolver: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._resolver = asyncio.create_task(self._resolve_forever())
        asyncio.get_running_loop().call_later(_LONGEST_START_S, self.is_known.set)
        self._follow_roster()

    async def close(self) -> None:
        resolver, self._resolver = self._resolver, None
        if resolver:
            resolver.cancel()
            await asyncio.wait([resolver])
        await self._roster.close()
        await self.adapters.close()
        await asyncio.gather(*(monitor.close() for monitor in self._monitors.values()), *self._closing)

    def reconfigure(self, settings: ModelSettings) -> None:
        """Raises SetupError before it changes anything."""
        self._roster.reconfigure(settings)
        self._settings = settings
        self.adapters.longest_wait_s = settings.max_queue_wait_s
        self._roster_changed.set()
        self._follow_roster()

    def take_over(self, old: "Fleet") -> None:
        """Keeps the changes that operators made to the fleet which this one replaces."""
        self._roster.take_over(old._roster)
        self._drained |= old._drained
        for adapter in old.adapters.entries.values():
            self.adapters.merge(adapter)
        self._follow_roster()

    def add(self, url: str, kv_events: str | None = None) -> None:
        address = _checked("url", parse_worker_address, url)
        events = _checked("kv_events", parse_event_source, kv_events) if kv_events else None
        self._roster.add(Entry(address, events))
        self._roster_changed.set()
        self._follow_roster()

    def drain(self, url: str) -> None:
        self._drained.update(self._members_of(url))
        self._follow_roster()

    def undrain(self, url: str) -> None:
        self._drained.difference_update(self._members_of(url))
        self._follow_roster()

    def remove(self, url: str) -> None:
        """The worker gets no more requests, and leaves `workers` when its open ones have ended."""
        self._members_of(url)
        self._roster.remove(parse_address(url).base_url)
        self._follow_roster()

    async def read_adapters(self) -> None:
        """Asks every worker for its adapters now. Callers that wait together share one round."""
        asked_at = time.monotonic()
        async with self._reading_adapters:
            if self._adapters_read_at < asked_at:
                self._adapters_read_at = time.monotonic()
                reads = [
                    each.read_adapters(self._settings) for each in self.workers.values() if each.is_sound
                ]
                await asyncio.gather(*reads, return_exceptions=True)  # its monitor judges one that fails

    def refusal(self) -> RequestError:
        """Why no worker can take traffic."""
        workers = sorted(self.workers.values(), key=lambda worker: worker.state is not WorkerState.MISMATCH)
        reasons = [_why_unavailable(worker) for worker in workers[:_WORKERS_NAMED_IN_REFUSAL]]
        if len(workers) > len(reasons):
            reasons.append(f"{len(workers) - len(reasons)} more are in /admin/workers")
        reasons += [f"{name} has no address yet" for name in self._roster.unresolved_names()]
        summary = f"No worker can serve {self._settings.served_name}"
        if workers and workers[0].state is WorkerState.MISMATCH:
            summary += f" with the router's render_version {self._render_version}"
        return RequestError(
            f"{summary}: {'; '.join(reasons) or 'it has no workers'}.",
            Fault.UNAVAILABLE,
            retry_after_s=2 * self._settings.probe_interval_s,
        )

    def _members_of(self, url: str) -> list[str]:
        address = _checked("url", parse_address, url)
        members = self._roster.members_of(address)
        if members is None and address.base_url not in self._monitors:
            raise RequestError(f"{address.url} is not one of the workers.", Fault.NOT_FOUND, param="url")
        return members or []

    async def _resolve_forever(self) -> None:
        while True:
            self._roster_changed.clear()
            await self._roster.resolve()
            for _ in range(1 if self._roster.unresolved_names() else _DNS_ROUNDS):
                self._follow_roster()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._settings.probe_interval_s):
                        await self._roster_changed.wait()

    def _follow_roster(self) -> None:
        """Gives each member of the roster a worker and a monitor, and removes those of former members."""
        if self._resolver is None:  # not started, or closed
            return
        members = self._roster.members()
        if not self._roster.unresolved_names():
            self._drained &= members.keys()
        for key, entry in members.items():
            self._add_or_update(key, entry)
        for key in self._monitors.keys() - members.keys():
            self._remove_when_idle(key)
        self._update_availability()

    def _add_or_update(self, key: str, entry: Entry) -> None:
        if key not in self._monitors:
            worker = Worker(entry.address, self._settings.served_name, self._update_availability)
            self.workers[worker.url] = worker
            self._monitors[key] = Monitor(worker, self._settings, self._verifier, self._scheduler)
        monitor = self._monitors[key]
        monitor.configure(self._settings, entry)
        monitor.worker.prefill_only = entry.prefill_only
        monitor.worker.set_drained("drained by the operator" if key in self._drained else entry.leaving)

    def _remove_when_idle(self, key: str) -> None:
        worker = self._monitors[key].worker
        worker.drained_because = "removed; it leaves when its open requests have ended"
        if worker.inflight or worker.lent:
            return
        for target in worker.targets:
            self._scheduler.set_available(target, False)
            self._scheduler.set_draining(target, False)
        del self.workers[worker.url]
        closing = asyncio.create_task(self._monitors.pop(key).close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        _log.info("worker %s has left", worker.url)

    def _update_availability(self) -> None:
        """Call it when any worker has changed. It tells the scheduler, and updates the fleet's summary."""
        self._compare_workers()
        self._follow_pauses()
        ready = [each for each in self.workers.values() if each.takes_traffic and each.serves_replies]
        for worker in self.workers.values():
            self._tell_scheduler(worker)
        self.ready = bool(ready)
        if ready or not self._is_looking_for_workers():
            self.is_known.set()
        self.takes_packed_ids = self.ready and all(worker.engine.takes_packed_ids for worker in ready)
        if ready:
            self.takes_thinking_budget = all(worker.engine.takes_thinking_budget for worker in ready)
            self.engine = ready[0].engine
        models = {worker.url: worker.info.model for worker in ready if worker.info}
        if models:  # with every worker down, what was last known is still the best answer
            lengths = [model.context_tokens for model in models.values() if model.context_tokens]
            self.context_tokens = min(lengths, default=None)
        self.adapters.review()
        self._on_change()

    def _is_looking_for_workers(self) -> bool:
        states = (worker.state for worker in self.workers.values())
        return self._roster.awaits_first_answer or WorkerState.STARTING in states

    def _follow_pauses(self) -> None:
        """If all are paused, they get the requests anyway: a trainer may wait for those before it resumes."""
        workers = self.workers.values()
        self.has_unpaused_worker = any(
            each.state is WorkerState.READY and each.serves_replies for each in workers
        )
        paused = {each.url for each in workers if each.state is WorkerState.PAUSED}
        for worker in workers:
            is_last_resort = worker.url in paused and worker.serves_replies and not self.has_unpaused_worker
            worker.takes_traffic = worker.state is WorkerState.READY or is_last_resort
            if paused != self._paused:  # a trainer pauses and resumes them all together
                worker.probe_now.set()
        self._paused = paused

    def _tell_scheduler(self, worker: Worker) -> None:
        scheduler, capabilities = self._scheduler, worker.capabilities
        for target in worker.targets:
            scheduler.set_capabilities(target, capabilities)
            scheduler.set_doubted(target, bool(worker.doubts))
            scheduler.set_draining(target, worker.is_sound and worker.state is WorkerState.DRAINING)
            scheduler.set_available(target, worker.takes_traffic)

    def _compare_workers(self) -> None:
        workers = self.workers
        verified = {url: each.info for url, each in workers.items() if each.info and not each.verdict.fault}
        objections, disputed = other_models(verified), disputed_adapters(verified.values())
        for url in verified:
            if workers[url].prefill_only and workers[url].role != "prefill":
                objections[url] = (
                    "it is listed as a prefill worker but hands no KV over; start it with --role prefill"
                )
        for url, worker in workers.items():
            if url in objections and objections[url] != worker.objection:
                _log.warning("worker %s gets no traffic: %s", url, objections[url])
            worker.objection, worker.disputed_adapters = objections.get(url), disputed
        serving = [
            (info, workers[url].verdict)
            for url, info in verified.items()
            if workers[url].state is WorkerState.READY and workers[url].serves_replies
        ]
        warnings = mixed_settings(serving) + self._kv_move_warnings(disputed)
        for warning in warnings:
            if warning not in self._warnings:
                _log.warning("%s: %s", self._settings.served_name, warning)
        self._warnings = warnings
        for worker in self.workers.values():
            worker.fleet_warnings = warnings if worker.state is WorkerState.READY else []

    def _kv_move_warnings(self, disputed: frozenset[str]) -> list[str]:
        ready = [each for each in self.workers.values() if each.state is WorkerState.READY]
        serving = [each.capabilities for each in ready if each.serves_replies]
        warnings = [
            one_line(f"the workers load adapter {name!r} from different paths; KV moves only if they agree")
            for name in sorted(disputed)
        ]
        for worker in ready if serving else ():
            if not worker.serves_replies and (cause := why_no_hand_over(worker.capabilities, serving)):
                warnings.append(f"prefill worker {worker.url} gets no prompts: {cause}")
        return warnings


def _checked(param: str, parse: Callable[[str], _Parsed], text: str) -> _Parsed:
    """Parses a field of an admin request as the setting of that kind is parsed."""
    try:
        return parse(text)
    except SetupError as error:
        raise RequestError(str(error), param=param) from None


def _why_unavailable(worker: Worker) -> str:
    if worker.state is WorkerState.READY and not worker.serves_replies:
        return f"{worker.url} only prefills"
    if worker.state is not WorkerState.MISMATCH:
        return f"{worker.url} is {worker.state} ({worker.reason})"
    return f"{worker.url} has render_version {worker.verdict.render_version or 'unknown'} ({worker.reason})"
