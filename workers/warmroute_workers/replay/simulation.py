"""One run of a workload through a router onto simulated engines."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from warmroute.routing.cache.groups import CacheLayout
from warmroute.routing.cache.keys import Prefix
from warmroute.routing.capabilities import Capabilities
from warmroute_workers.replay.holding_rivals import HOLDING_RIVALS
from warmroute_workers.replay.rivals import RIVALS, FleetFacts
from warmroute_workers.replay.routers import Flight, RivalRouter, Router, SchedulerRouter
from warmroute_workers.replay.summary import Summary, Timing, TokenGaps, summarize, summarize_window
from warmroute_workers.replay.virtual import Clock, VirtualWorker
from warmroute_workers.replay.workload import Conversation, TracePrefix, Turn, block_keys, first_starts
from warmroute_workers.sim.block_pool import CacheEvent
from warmroute_workers.sim.engine import Engine, Step
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.kv_cache import tokens_per_hash
from warmroute_workers.sim.layouts import parse_layout
from warmroute_workers.sim.step_times import StepTimes

POLICIES = ("warmroute", *RIVALS, *HOLDING_RIVALS)
_FIRST_REPLY_KEY = 1 << 60  # beyond every prompt's keys


class Setup(Struct, frozen=True, kw_only=True):
    """The fleet, and how hard it is driven."""

    workers: Sequence[StepTimes]
    block_tokens: int = 512
    cache_layout: str = "full"  # as `parse_layout` reads it
    cache_tokens: int = 467_000  # the pool's blocks times their size
    max_step_tokens: int = 8192
    long_prefill_token_threshold: int = 0
    event_delay_s: float = 0.01
    replicas: int = 1
    max_wait_s: float = 120.0
    speed: float = 1.0
    concurrency: int | None = None  # keeps so many conversations going, whatever their start times
    seed: int = 0
    cpu_tier_tokens: int = 0
    peer_pull: bool = False
    prefill_workers: int = 0  # the last so many of `workers`; a rival uses them like the others
    prefill_split: str = "auto"
    prefill_ahead: bool = True
    window_s: tuple[float, float] | None = None  # measure only this stretch, and send nothing after it

    @property
    def layout(self) -> CacheLayout:
        return parse_layout(self.cache_layout, self.block_tokens)

    def engine(self, times: StepTimes) -> Engine:
        layout = self.layout
        return Engine(
            layout,
            block_count=self.cache_tokens // layout.block_tokens + 1,
            times=times,
            max_step_tokens=self.max_step_tokens,
            long_prefill_token_threshold=self.long_prefill_token_threshold,
            tier_blocks=self.cpu_tier_tokens // layout.block_tokens,
        )

    def capabilities(self, number: int, engine: Engine) -> Capabilities:
        capabilities = Capabilities(
            max_sequences=engine.max_running, peer_pull=self.peer_pull and engine.tier is not None
        )
        if not self.prefill_workers:
            return capabilities
        prefills = 0 < len(self.workers) - number <= self.prefill_workers
        return replace(capabilities, role="prefill" if prefills else "decode")

    def rival_facts(self, engines: Sequence[Engine] = ()) -> FleetFacts:
        tokens = self.max_step_tokens
        tokens_per_s = tokens / self.workers[0].duration_s(tokens, 0, tokens * tokens / 2)
        size = self.layout.block_tokens
        blocks, tier_blocks = self.cache_tokens // size, self.cpu_tier_tokens // size
        return FleetFacts(len(self.workers), size, blocks, tokens_per_s, engines, tier_blocks)


class _Client(Struct, eq=False):
    """One conversation. The rivals that need a session's id and end read them here."""

    later_turns: Iterator[Turn]
    turn: Turn
    turns_left: int
    is_session: bool  # it has more than one turn
    parent: "_Client | None" = None
    running_subagents: int = 0
    has_returned: bool = False  # after a reply that ended its turn
    sent_at: float = 0.0
    first_token_at: float = 0.0


class Simulation:
    def __init__(self, conversations: Sequence[Conversation], setup: Setup, policy: str) -> None:
        self.clock = Clock()
        self.engines: list[Engine] = []
        self.timings: list[Timing] = []
        self._setup = setup
        self._hash_tokens = tokens_per_hash(setup.layout)
        self._workers: list[VirtualWorker] = []
        for times in setup.workers:
            self._start_worker(times)
        self.router = self._router(policy)
        self._pulls_for_router = setup.peer_pull and policy != "warmroute"
        self._unstarted = deque(conversations)
        self._events: deque[tuple[float, int, list[CacheEvent]]] = deque()
        self._ahead: dict[EngineRequest, Callable[[int | None], None]] = {}
        self._reply_key = _FIRST_REPLY_KEY
        self._refusals = self._pulls = self._splits = 0
        self._gaps = TokenGaps()
        self._ended_at = self._prefill_s = 0.0
        self._stop_at = setup.window_s[1] if setup.window_s else inf
        self._on_answer: Callable[[], None] | None = None

    def run(self, on_answer: Callable[[], None] | None = None) -> Summary:
        self._on_answer = on_answer
        setup = self._setup
        longest_ramp_s = setup.window_s[0] / 2 if setup.window_s else inf
        for start_s in first_starts(self._unstarted, setup.speed, setup.concurrency, longest_ramp_s):
            self.clock.at(start_s, self._start_conversation)
        self.clock.run()
        self.deliver_events()
        if self._setup.window_s:
            summary = summarize_window(self.timings, *self._setup.window_s, refusals=self._refusals)
        else:
            summary = summarize(self.timings, self._ended_at, refusals=self._refusals, simulated=True)
        gap_s = self._gaps.percentile_s(0.99)
        return replace(
            summary, token_gap_p99_s=gap_s, prefill_s=self._prefill_s, pulls=self._pulls, splits=self._splits
        )

    def send(self, flight: Flight, worker: int) -> None:
        turn, block_tokens = flight.client.turn, self._hash_tokens
        hashes = flight.prefix.keys(block_tokens).tolist()
        # Unless the trace says that a reply comes back in the next prompt, its blocks only take room.
        full_blocks = (turn.prompt_tokens + turn.output_tokens) // block_tokens
        if turn.echoed and full_blocks > len(hashes):
            hashes += block_keys(turn.echoed, block_tokens)[len(hashes) : full_blocks]
        reply_blocks = full_blocks - len(hashes)
        hashes += range(self._reply_key, self._reply_key + reply_blocks)
        self._reply_key += reply_blocks
        request = EngineRequest(turn.prompt_tokens, turn.output_tokens, hashes, flight)
        if self._pulls_for_router:
            flight.pull_from = self._best_lender(request, worker)
        self._pulls += flight.pull_from is not None
        self._workers[worker].add(
            request,
            pull_from=None if flight.pull_from is None else self._workers[flight.pull_from],
            hand_over=flight.first_leg and (self._workers[flight.first_leg[0]], flight.first_leg[1]),
        )

    def send_first_leg(self, flight: Flight, worker: int) -> None:
        hashes = flight.prefix.keys(self._hash_tokens).tolist()
        request = EngineRequest(flight.prefix.token_count, 1, hashes, flight, keeps_blocks=True)
        flight.first_leg = worker, request
        self._splits += 1
        self._workers[worker].add(request)

    def send_ahead(self, prefix: Prefix, worker: int, on_end: Callable[[int | None], None]) -> None:
        request = EngineRequest(prefix.token_count, 1, list(prefix.keys(self._hash_tokens)))
        self._ahead[request] = on_end
        self._workers[worker].add(request)

    def refuse(self, flight: Flight, retry_after_s: float) -> None:
        self._refusals += 1
        self.clock.at(self.clock.now + retry_after_s, self._submit, flight)

    def deliver_events(self) -> None:
        """Only a decision can tell whether events have arrived, so they are delivered just before one."""
        events, now = self._events, self.clock.now
        while events and events[0][0] <= now:
            self.router.note_events(*events.popleft()[1:])

    def _best_lender(self, request: EngineRequest, worker: int) -> int | None:
        """A rival's rule only places, so it is given a pull from the tier that has most of the prompt."""
        own = self.engines[worker].local_tokens(request)
        reaches = [
            each.cache.tier_reach(request.block_hashes, request.prompt_tokens, own) for each in self.engines
        ]
        return reaches.index(max(reaches)) if max(reaches) > reaches[worker] else None

    def _start_worker(self, times: StepTimes) -> None:
        self.engines.append(self._setup.engine(times))
        self._workers.append(VirtualWorker(len(self._workers), self.engines[-1], self.clock, self._on_step))

    def _router(self, policy: str) -> Router:
        setup = self._setup
        if policy == "warmroute":
            capabilities = [setup.capabilities(number, engine) for number, engine in enumerate(self.engines)]
            return SchedulerRouter(
                self,
                setup.replicas,
                setup.max_wait_s,
                setup.seed,
                capabilities,
                setup.prefill_split,
                setup.prefill_ahead,
            )
        if policy in HOLDING_RIVALS:
            return HOLDING_RIVALS[policy](self, setup.rival_facts())
        return RivalRouter(self, RIVALS[policy](setup.rival_facts(self.engines), setup.seed))

    def _start_conversation(self, _: None = None) -> None:
        if self._unstarted:
            self._start_turn(_client(self._unstarted.popleft()))

    def _start_turn(self, client: _Client) -> None:
        if self.clock.now < self._stop_at:
            client.sent_at = self.clock.now
            client.turns_left -= 1
            prefix = TracePrefix(client.turn, self._hash_tokens)
            flight = Flight(prefix, client, finish_reason=client.turn.finish_reason)
            flight.rewrite, flight.has_returned = client.turn.rewrite, client.has_returned
            self._submit(flight)

    def _submit(self, flight: Flight) -> None:
        self.deliver_events()
        self.router.submit(flight)

    def _on_step(self, worker: int, step: Step) -> None:
        self._prefill_s += step.prefill_s
        if step.batch:
            self._gaps.add(step.duration_s / step.count, step.batch * step.count)
        if step.events:
            self._events.append((self.clock.now + self._setup.event_delay_s, worker, step.events))
        if step.started or step.finished:
            self.deliver_events()
            for request in [each for each in step.finished if each in self._ahead]:
                step.started.remove(request)
                step.finished.remove(request)
                self._ahead.pop(request)(request.cached_tokens)
            self.router.note_progress(step.started, step.finished)
            for request in step.started:
                request.owner.client.first_token_at = self.clock.now
            for request in step.finished:
                if not request.keeps_blocks:
                    computed_by = request.owner.first_leg[1] if request.handed_over else request
                    hit_tokens = (computed_by.cached_tokens or 0) - request.owner.ahead_tokens
                    self._answer(request.owner.client, hit_tokens)

    def _answer(self, client: _Client, cached_tokens: int) -> None:
        now = self._ended_at = self.clock.now
        turn, sent_at = client.turn, client.sent_at
        times = client.first_token_at - sent_at, now - sent_at, sent_at
        self.timings.append(Timing(turn.prompt_tokens, cached_tokens, turn.output_tokens, *times))
        client.has_returned |= turn.finish_reason == "stop"
        client.running_subagents = len(turn.subagents)
        for subagent in turn.subagents:
            self.clock.at(now + subagent.start_s, self._start_turn, _client(subagent, client))
        if not turn.subagents:
            self._go_on(client)
        if self._on_answer:
            self._on_answer()

    def _go_on(self, client: _Client) -> None:
        if following := next(client.later_turns, None):
            client.turn = following
            self.clock.at(self.clock.now + following.pause_s, self._start_turn, client)
        elif (parent := client.parent) is not None:
            parent.running_subagents -= 1
            if not parent.running_subagents:
                self._go_on(parent)
        elif self._setup.concurrency:
            self.clock.at(self.clock.now, self._start_conversation)


def _client(conversation: Conversation, parent: _Client | None = None) -> _Client:
    turns, count = iter(conversation.turns), len(conversation.turns)
    return _Client(turns, next(turns), count, count > 1, parent)
