"""Routers in a simulation: the production scheduler, and a rival's rule that dispatches at once."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, Protocol

from msgspec import Struct

from warmroute.errors import RequestError
from warmroute.routing.ahead import Piece
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.cache.keys import Prefix
from warmroute.routing.capabilities import Capabilities
from warmroute.routing.job import Job
from warmroute.routing.lease import Lease
from warmroute.routing.scheduler import POLL_INTERVAL_S, Scheduler
from warmroute.routing.target import Target
from warmroute_workers.replay.index_feed import feed_index
from warmroute_workers.replay.rivals import Rival
from warmroute_workers.replay.virtual import Clock
from warmroute_workers.replay.workload import Rewrite, TracePrefix, Turn
from warmroute_workers.sim.block_pool import CacheEvent, Cleared
from warmroute_workers.sim.engine import Engine
from warmroute_workers.sim.engine_request import EngineRequest

_SCRAPE_INTERVAL_S = 2.0
# From a change in one replica to the others' knowing it. Through a nearby Redis it takes less.
_REPORT_DELAY_S = 0.1
# From the end of one piece of work ahead until the worker has read and hashed the next request.
_ROUND_TRIP_S = 0.015


class Flight(Struct, eq=False):
    """One request on its way. A router may read its prefix, and once it has ended, its finish reason."""

    prefix: TracePrefix
    client: Any
    routing: Any = None
    finish_reason: str | None = None
    pull_from: int | None = None
    first_leg: tuple[int, EngineRequest] | None = None  # a prefill worker, and its part of the request
    rewrite: Rewrite | None = None  # what a renderer could foresee once it has ended
    has_returned: bool = False  # its conversation has had an earlier user turn
    ahead_tokens: int = 0  # the part of its hit that was computed ahead


class Router(Protocol):
    def submit(self, flight: Flight) -> None: ...

    def note_progress(self, started: Sequence[EngineRequest], finished: Sequence[EngineRequest]) -> None: ...

    def note_events(self, worker: int, events: list[CacheEvent]) -> None: ...


class Fleet(Protocol):
    """What a router sees of the simulation."""

    clock: Clock
    engines: list[Engine]

    def send(self, flight: Flight, worker: int) -> None: ...

    def send_first_leg(self, flight: Flight, worker: int) -> None: ...

    def send_ahead(self, prefix: Prefix, worker: int, on_end: Callable[[int | None], None]) -> None:
        """Asks for one token after the prefix. `on_end` gets the cached tokens."""

    def refuse(self, flight: Flight, retry_after_s: float) -> None: ...

    def deliver_events(self) -> None: ...


class RivalRouter:
    def __init__(self, fleet: Fleet, rival: Rival) -> None:
        self._fleet = fleet
        self._rival = rival

    def note_events(self, worker: int, events: list[CacheEvent]) -> None:
        """The rivals read full attention's events, and no other group's."""
        full = self._fleet.engines[worker].layout.full_group
        self._rival.note_events(worker, [e for e in events if isinstance(e, Cleared) or e.group == full])

    def submit(self, flight: Flight) -> None:
        keys = flight.prefix.keys(self._fleet.engines[0].block_tokens)
        flight.routing = self._rival.place(keys, flight.prefix.token_count)
        self._fleet.send(flight, flight.routing.worker)

    def note_progress(self, started: Sequence[EngineRequest], finished: Sequence[EngineRequest]) -> None:
        for request in started:
            self._rival.first_token(request.owner.routing)
        for request in finished:
            self._rival.finish(request.owner.routing)


class SchedulerRouter:
    """Drives one or more replicas as the gateway does. Each request goes to a replica at random."""

    def __init__(
        self,
        fleet: Fleet,
        replicas: int,
        max_wait_s: float,
        seed: int,
        capabilities: Sequence[Capabilities] = (),
        prefill_split: str = "auto",
        prefill_ahead: bool = True,
    ) -> None:
        self.schedulers = [
            Scheduler(
                max_wait_s=max_wait_s,
                seed=seed + each,
                prefill_split=prefill_split,
                prefill_ahead=prefill_ahead,
            )
            for each in range(replicas)
        ]
        self._fleet = fleet
        self._clock = fleet.clock
        self._random = Random(seed)
        self._tick_is_due = self._scrape_is_due = False
        self._reports_due: set[Scheduler] = set()
        self._targets: dict[int, list[Target]] = {}  # by worker, one for each replica
        for number in range(len(fleet.engines)):
            self.add_worker(number, capabilities[number] if capabilities else Capabilities())

    def add_worker(self, number: int, capabilities: Capabilities) -> None:
        self._targets[number] = []
        engine = self._fleet.engines[number]
        blocks, tier_blocks = engine.pool.usable_blocks + 1, engine.tier.capacity_blocks if engine.tier else 0
        for scheduler in self.schedulers:
            index = CacheIndex("replay", engine.block_tokens, blocks, True, tier_blocks, layout=engine.layout)
            self._targets[number].append(target := scheduler.add_target(str(number), None, index))
            scheduler.set_capabilities(target, capabilities)

    def remove_worker(self, number: int) -> None:
        """It finishes the requests that it has."""
        for scheduler, target in zip(self.schedulers, self._targets.pop(number), strict=True):
            scheduler.remove_target(target)

    def submit(self, flight: Flight) -> None:
        scheduler = self._random.choice(self.schedulers)
        try:
            lease = scheduler.submit(Job(flight.prefix, owner=flight), self._clock.now)
        except RequestError as refusal:
            self._act(scheduler, flight, refusal)
        else:
            if lease is not None:
                self._act(scheduler, flight, lease)
        self._keep_ticking()
        self._scrape_later()

    def note_progress(self, started: Sequence[EngineRequest], finished: Sequence[EngineRequest]) -> None:
        now = self._clock.now
        for request in started:
            scheduler, lease = request.owner.routing
            if request.keeps_blocks:
                scheduler.prefilled(lease, now, request.cached_tokens)
                self._fleet.send(request.owner, int(lease.target.worker))
            else:
                scheduler.first_token(lease, now)
        for request in finished:
            if not request.keeps_blocks:
                scheduler, lease = request.owner.routing
                scheduler.release(
                    lease,
                    now,
                    ran=True,
                    output_tokens=request.output_tokens,
                    cached_tokens=request.cached_tokens,
                    finish_reason=request.owner.finish_reason,
                )
                request.owner.ahead_tokens = lease.ahead_tokens
                self._look_ahead(scheduler, request.owner, lease.target)
        for scheduler in dict.fromkeys(request.owner.routing[0] for request in (*started, *finished)):
            self._report_soon(scheduler)
            self._poll(scheduler)

    def note_events(self, worker: int, events: list[CacheEvent]) -> None:
        for target in self._targets.get(worker, ()):
            feed_index(target.index, self._fleet.engines[worker], events, self._clock.now)

    def _act(self, scheduler: Scheduler, flight: Flight, outcome: Lease | RequestError) -> None:
        if isinstance(outcome, RequestError):
            self._fleet.refuse(flight, outcome.retry_after_s or 1.0)
            return
        flight.routing, plan = (scheduler, outcome), outcome.plan
        self._report_soon(scheduler)
        if plan is not None and plan.prefill is not None:
            self._fleet.send_first_leg(flight, int(plan.source.worker))
        elif outcome.primer is not None:
            self._fleet.send_ahead(
                outcome.primer.prefix, int(outcome.target.worker), partial(self._primed, flight)
            )
        else:
            flight.pull_from = None if plan is None else int(plan.source.worker)
            self._fleet.send(flight, int(outcome.target.worker))

    def _poll(self, scheduler: Scheduler) -> None:
        for job, outcome in scheduler.poll(self._clock.now):
            self._act(scheduler, job.owner, outcome)
        for piece in scheduler.next_pieces(self._clock.now):
            self._fleet.send_ahead(
                piece.prefix, int(piece.target.worker), partial(self._end_piece, scheduler, piece)
            )

    def _look_ahead(self, scheduler: Scheduler, flight: Flight, target: Target) -> None:
        if (rewrite := flight.rewrite) is None or not scheduler.works_ahead:
            return
        ahead, now, client = scheduler.ahead, self._clock.now, (flight.has_returned, rewrite.loop_steps > 0)
        prefix = TracePrefix(Turn(rewrite.pieces, 1), self._fleet.engines[0].hash_tokens)
        if flight.finish_reason != "stop":
            if ahead.wants_checkpoint(client, target, rewrite.loop_steps):
                history = prefix.head(flight.prefix.token_count)
                ahead.keep_checkpoint(client, history, rewrite.parting_tokens, target, None, now)
        elif ahead.wants_forecast(client):
            ahead.foresee(client, prefix, target, None, now)

    def _end_piece(self, scheduler: Scheduler, piece: Piece, cached_tokens: int | None) -> None:
        scheduler.ahead.end_piece(piece, self._clock.now, ran=True, cached_tokens=cached_tokens)
        self._clock.at(self._clock.now + _ROUND_TRIP_S, self._poll_with_events, scheduler)

    def _primed(self, flight: Flight, cached_tokens: int | None) -> None:
        scheduler, lease = flight.routing
        scheduler.ahead.end_primer(lease, self._clock.now, ran=True, cached_tokens=cached_tokens)
        self._clock.at(self._clock.now + _ROUND_TRIP_S, partial(self._act, scheduler, flight), lease)

    def _poll_with_events(self, scheduler: Scheduler) -> None:
        self._fleet.deliver_events()
        self._poll(scheduler)

    def _keep_ticking(self) -> None:
        if not self._tick_is_due and any(scheduler.queue_length for scheduler in self.schedulers):
            self._tick_is_due = True
            self._clock.at(self._clock.now + POLL_INTERVAL_S, self._tick)

    def _tick(self, _: None) -> None:
        self._tick_is_due = False
        self._fleet.deliver_events()
        for scheduler in self.schedulers:
            self._poll(scheduler)
        self._keep_ticking()

    def _scrape(self, _: None) -> None:
        for scheduler in self.schedulers:
            for target in scheduler.targets:
                engine = self._fleet.engines[int(target.worker)]
                running, waiting = len(engine.running), len(engine.waiting) + engine.loading_count
                scheduler.report_load(
                    target, self._clock.now, running=running, waiting=waiting, kv_usage=engine.kv_usage
                )
            self._report_soon(scheduler)
        self._scrape_is_due = False
        # An idle fleet has nothing to report, and a trace may have gaps of days.
        if self._tick_is_due or any(t.inflight for each in self.schedulers for t in each.targets):
            self._scrape_later()

    def _scrape_later(self) -> None:
        if not self._scrape_is_due:
            self._scrape_is_due = True
            self._clock.at(self._clock.now + _SCRAPE_INTERVAL_S, self._scrape)

    def _report_soon(self, reporter: Scheduler) -> None:
        if len(self.schedulers) > 1 and reporter not in self._reports_due:
            self._reports_due.add(reporter)
            self._clock.at(self._clock.now + _REPORT_DELAY_S, self._report, reporter)

    def _report(self, reporter: Scheduler) -> None:
        self._reports_due.remove(reporter)
        self._fleet.deliver_events()
        report = reporter.export(self._clock.now)
        for scheduler in self.schedulers:
            if scheduler is not reporter:
                scheduler.absorb(str(self.schedulers.index(reporter)), report, self._clock.now)
                self._poll(scheduler)
