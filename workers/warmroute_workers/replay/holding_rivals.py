"""Two rules that hold requests back. Both are told which conversation a request belongs to.

A request that stands alone belongs to no session, and goes at once to the worker with the fewest open.
"""

from collections import deque
from collections.abc import Callable, Sequence

from msgspec import Struct

from warmroute_workers.replay.rivals import FleetFacts
from warmroute_workers.replay.routers import Fleet, Flight, Router
from warmroute_workers.sim.block_pool import CacheEvent
from warmroute_workers.sim.engine_request import EngineRequest

_STICKY_IDLE_S = 30.0
_STICKY_SESSION_TOKENS = 58_000  # 8 sessions in the default cache
_THUNDER_INTERVAL_S = 5.0
_THUNDER_LONGEST_PAUSE_S = 1800.0


class _Session(Struct, eq=False):
    worker: int | None = None
    tokens: int = 0
    waiting: Flight | None = None
    is_running: bool = False
    since: float = 0.0  # when it was last answered, or was paused
    pause_next: bool = False


class _HoldingRival:
    def __init__(self, fleet: Fleet, facts: FleetFacts) -> None:
        self._fleet = fleet
        self._clock = fleet.clock
        self._capacity_tokens = facts.retained_blocks * facts.block_tokens
        self._workers = range(facts.worker_count)
        self._open = [0] * facts.worker_count
        self._sessions: dict[object, _Session] = {}
        self._live: list[dict[_Session, None]] = [{} for _ in self._workers]

    def submit(self, flight: Flight) -> None:
        if not flight.client.is_session:
            self._send(flight, min(self._workers, key=self._open.__getitem__))
            return
        session = self._sessions.setdefault(flight.client, _Session(since=self._clock.now))
        session.waiting, session.tokens = flight, flight.prefix.token_count
        if session.worker is not None and session in self._live[session.worker]:
            self._admit(session, session.worker)
        else:
            self._hold(session)

    def note_progress(self, started: Sequence[EngineRequest], finished: Sequence[EngineRequest]) -> None:
        for request in finished:
            self._open[request.owner.routing] -= 1
            if session := self._sessions.get(request.owner.client):
                session.is_running, session.since = False, self._clock.now
                self._answered(session, request)

    def note_events(self, worker: int, events: list[CacheEvent]) -> None:
        pass

    def _admit(self, session: _Session, worker: int) -> None:
        session.worker = worker
        self._live[worker][session] = None
        if flight := session.waiting:
            session.waiting, session.is_running = None, True
            self._send(flight, worker)

    def _send(self, flight: Flight, worker: int) -> None:
        flight.routing = worker
        self._open[worker] += 1
        self._fleet.send(flight, worker)

    def _hold(self, session: _Session) -> None:
        """Takes a session that has a request and no place."""
        raise NotImplementedError

    def _answered(self, session: _Session, request: EngineRequest) -> None:
        raise NotImplementedError


class Sticky(_HoldingRival):
    """A session stays on its worker, is live until 30 s idle, and waits in line for one of its places."""

    def __init__(self, fleet: Fleet, facts: FleetFacts) -> None:
        super().__init__(fleet, facts)
        self._places = max(self._capacity_tokens // _STICKY_SESSION_TOKENS, 1)
        self._line: deque[_Session] = deque()

    def _hold(self, session: _Session) -> None:
        self._line.append(session)
        self._fill()

    def _answered(self, session: _Session, request: EngineRequest) -> None:
        self._clock.at(self._clock.now + _STICKY_IDLE_S, self._expire, (session, session.since))

    def _expire(self, answer: tuple[_Session, float]) -> None:
        session, answered_at = answer
        if session.since == answered_at and not session.is_running and session.worker is not None:
            del self._live[session.worker][session]
            self._fill()

    def _fill(self) -> None:
        for session in list(self._line):
            emptiest = min(self._workers, key=lambda each: len(self._live[each]))
            if len(self._live[emptiest]) >= self._places:
                return
            worker = emptiest if session.worker is None else session.worker
            if len(self._live[worker]) < self._places:
                self._line.remove(session)
                self._admit(session, worker)


class ThunderAgent(_HoldingRival):
    """Charges whole programs against each worker's memory, and knows when one ends.

    Every 5 s it resumes the paused ones that fit, and then pauses the smallest on each overfull worker.
    """

    def __init__(self, fleet: Fleet, facts: FleetFacts) -> None:
        super().__init__(fleet, facts)
        self._paused: dict[_Session, None] = {}
        self._tick_is_due = False

    def submit(self, flight: Flight) -> None:
        super().submit(flight)
        self._tick_later()

    def _hold(self, session: _Session) -> None:
        roomiest = max(self._workers, key=self._room_tokens)
        if not self._paused and self._fits(session, roomiest):
            self._admit(session, roomiest)
        else:
            self._paused[session] = None

    def _answered(self, session: _Session, request: EngineRequest) -> None:
        assert session.worker is not None
        session.tokens += request.output_tokens
        if not request.owner.client.turns_left:
            del self._live[session.worker][session], self._sessions[request.owner.client]
        elif session.pause_next:
            self._pause(session, session.worker)
        self._tick_later()

    def _tick_later(self) -> None:
        if not self._tick_is_due:
            self._tick_is_due = True
            self._clock.at(self._clock.now + _THUNDER_INTERVAL_S, self._tick)

    def _tick(self, _: None) -> None:
        self._tick_is_due = False
        for session in sorted(self._paused, key=lambda each: (each.waiting is None, each.tokens)):
            worker = max(self._workers, key=self._room_tokens)
            if session.worker is not None and self._fits(session, session.worker):
                worker = session.worker
            is_overdue = session.waiting and self._clock.now - session.since >= _THUNDER_LONGEST_PAUSE_S
            if is_overdue or self._fits(session, worker):
                del self._paused[session]
                self._admit(session, worker)
        for worker in self._workers:
            self._relieve(worker)
        if any(self._open) or any(session.waiting for session in self._paused):
            self._tick_later()

    def _relieve(self, worker: int) -> None:
        """Programs in a tool call are paused first. A running one is paused when it has answered."""
        staying = [session for session in self._live[worker] if not session.pause_next]
        excess_tokens = sum(session.tokens for session in staying) - self._capacity_tokens
        for session in sorted(staying, key=lambda each: (each.is_running, each.tokens))[:-1]:
            if excess_tokens <= 0:
                return
            excess_tokens -= session.tokens
            session.pause_next = True
            if not session.is_running:
                self._pause(session, worker)

    def _pause(self, session: _Session, worker: int) -> None:
        del self._live[worker][session]
        session.pause_next, session.since = False, self._clock.now
        self._paused[session] = None

    def _fits(self, session: _Session, worker: int) -> bool:
        return not self._live[worker] or session.tokens <= self._room_tokens(worker)

    def _room_tokens(self, worker: int) -> int:
        return self._capacity_tokens - sum(session.tokens for session in self._live[worker])


HOLDING_RIVALS: dict[str, Callable[[Fleet, FleetFacts], Router]] = {
    "sticky": Sticky,
    "thunderagent": ThunderAgent,
}
