"""One run of a workload through a router onto simulated engines."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from warmroute_workers.replay.rivals import RIVALS, FleetFacts
from warmroute_workers.replay.routers import Flight, RivalRouter, SchedulerRouter
from warmroute_workers.replay.summary import Summary, Timing, summarize
from warmroute_workers.replay.virtual import Clock, VirtualWorker
from warmroute_workers.replay.workload import Conversation, TracePrefix, Turn, first_starts
from warmroute_workers.sim.block_pool import CacheEvent
from warmroute_workers.sim.engine import Engine, EngineRequest, Step
from warmroute_workers.sim.step_times import StepTimes

POLICIES = ("warmroute", *RIVALS)
_FIRST_REPLY_KEY = 1 << 60  # beyond every prompt's keys


class Setup(Struct, frozen=True, kw_only=True):
    """The fleet, and how hard it is driven."""

    workers: Sequence[StepTimes]
    block_tokens: int = 512
    cache_tokens: int = 467_000
    max_step_tokens: int = 8192
    event_delay_s: float = 0.01
    replicas: int = 1
    max_wait_s: float = 120.0
    speed: float = 1.0
    concurrency: int | None = None  # keeps so many conversations going, whatever their start times
    seed: int = 0

    def rival_facts(self, engines: Sequence[Engine] = ()) -> FleetFacts:
        tokens = self.max_step_tokens
        tokens_per_s = tokens / self.workers[0].duration_s(tokens, 0, tokens * tokens / 2)
        blocks = self.cache_tokens // self.block_tokens
        return FleetFacts(len(self.workers), self.block_tokens, blocks, tokens_per_s, engines)


class _Client(Struct):
    later_turns: Iterator[Turn]
    turn: Turn
    sent_at: float = 0.0
    first_token_at: float = 0.0


class Simulation:
    def __init__(self, conversations: Sequence[Conversation], setup: Setup, policy: str) -> None:
        self.clock = Clock()
        self.engines = [
            Engine(
                block_tokens=setup.block_tokens,
                block_count=setup.cache_tokens // setup.block_tokens + 1,
                times=times,
                max_step_tokens=setup.max_step_tokens,
            )
            for times in setup.workers
        ]
        self.timings: list[Timing] = []
        self.router: SchedulerRouter | RivalRouter = (
            SchedulerRouter(self, setup.replicas, setup.max_wait_s, setup.seed)
            if policy == "warmroute"
            else RivalRouter(self, RIVALS[policy](setup.rival_facts(self.engines), setup.seed))
        )
        self._setup = setup
        self._workers = [
            VirtualWorker(number, engine, self.clock, self._on_step)
            for number, engine in enumerate(self.engines)
        ]
        self._unstarted = deque(conversations)
        self._events: deque[tuple[float, int, list[CacheEvent]]] = deque()
        self._reply_key = _FIRST_REPLY_KEY
        self._refusals = 0
        self._ended_at = 0.0
        self._on_answer: Callable[[], None] | None = None

    def run(self, on_answer: Callable[[], None] | None = None) -> Summary:
        self._on_answer = on_answer
        for start_s in first_starts(self._unstarted, self._setup.speed, self._setup.concurrency):
            self.clock.at(start_s, self._start_conversation)
        self.clock.run()
        self.deliver_events()
        return summarize(self.timings, self._ended_at, refusals=self._refusals, simulated=True)

    def send(self, flight: Flight, worker: int) -> None:
        turn, block_tokens = flight.client.turn, self._setup.block_tokens
        hashes = flight.prefix.keys(block_tokens).tolist()
        # Traces do not say whether a reply comes back in the next prompt, so its blocks only take room.
        reply_blocks = (turn.prompt_tokens + turn.output_tokens) // block_tokens - len(hashes)
        hashes += range(self._reply_key, self._reply_key + reply_blocks)
        self._reply_key += reply_blocks
        self._workers[worker].add(EngineRequest(turn.prompt_tokens, turn.output_tokens, hashes, flight))

    def refuse(self, flight: Flight, retry_after_s: float) -> None:
        self._refusals += 1
        self.clock.at(self.clock.now + retry_after_s, self._submit, flight)

    def deliver_events(self) -> None:
        """Only a decision can tell whether events have arrived, so they are delivered just before one."""
        events, now = self._events, self.clock.now
        while events and events[0][0] <= now:
            self.router.note_events(*events.popleft()[1:])

    def _start_conversation(self, _: None = None) -> None:
        if self._unstarted:
            turns = iter(self._unstarted.popleft().turns)
            self._start_turn(_Client(turns, next(turns)))

    def _start_turn(self, client: _Client) -> None:
        client.sent_at = self.clock.now
        self._submit(Flight(TracePrefix(client.turn), client))

    def _submit(self, flight: Flight) -> None:
        self.deliver_events()
        self.router.submit(flight)

    def _on_step(self, worker: int, step: Step) -> None:
        if step.events:
            self._events.append((self.clock.now + self._setup.event_delay_s, worker, step.events))
        if step.started or step.finished:
            self.deliver_events()
            self.router.note_progress(step.started, step.finished)
            for request in step.started:
                request.owner.client.first_token_at = self.clock.now
            for request in step.finished:
                self._answer(request.owner.client, request.cached_tokens or 0)

    def _answer(self, client: _Client, cached_tokens: int) -> None:
        now = self._ended_at = self.clock.now
        turn, ttft_s = client.turn, client.first_token_at - client.sent_at
        self.timings.append(
            Timing(turn.prompt_tokens, cached_tokens, turn.output_tokens, ttft_s, now - client.sent_at)
        )
        if following := next(client.later_turns, None):
            client.turn = following
            self.clock.at(now + following.pause_s, self._start_turn, client)
        elif self._setup.concurrency:
            self.clock.at(now, self._start_conversation)
        if self._on_answer:
            self._on_answer()
