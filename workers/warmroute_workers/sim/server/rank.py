"""One engine, run against the wall clock."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable

from msgspec import Struct

from warmroute_workers.sim.block_pool import CacheEvent, TierStored
from warmroute_workers.sim.engine import Engine, Load, Step
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.server.adapters import Adapter
from warmroute_workers.sim.server.events import as_vllm, block_hashes
from warmroute_workers.sim.server.publisher import Publisher
from warmroute_workers.sim.server.script import Faults, Pause

_MOST_STEPS_AT_ONCE = 256
_LONGEST_CATCH_UP_S = 0.25
_HANG_POLL_S = 0.01


class Sequence(Struct, kw_only=True):
    """One choice of one prompt on its way through the engine."""

    ids: "array[int]"  # prompt and output
    prompt_tokens: int
    adapter: str | None
    salt: str | None
    reads_cache: bool
    on_progress: Callable[[], None]
    ready_tokens: int = 0  # output whose step has ended
    cached_tokens: int = 0
    priority: int = 0
    weights: Adapter | None = None
    prefill_cached_tokens: int | None = None  # a decode leg reports this in place of its own hit
    has_wrong_kv: bool = False
    on_loaded: Callable[[], Awaitable[None]] | None = None


class Moves(Struct):
    """What a rank's connectors have done so far."""

    host_hit_tokens: int = 0
    peer_hit_tokens: int = 0
    stored_tokens: int = 0
    loaded_tokens: int = 0
    pulled_tokens: int = 0
    hand_overs: int = 0
    handed_over_tokens: int = 0
    failed_hand_overs: int = 0
    expired_leases: int = 0
    wrong_kv_requests: int = 0


class Rank:
    def __init__(
        self,
        engine: Engine,
        publisher: Publisher | None,
        time_scale: float,
        faults: Faults,
        pause: Pause | None = None,
    ) -> None:
        self.engine = engine
        self.publisher = publisher
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.moves = Moves()
        self.fetching = 0  # requests that wait for a peer, outside the engine
        self.wrong_blocks: set[int] = set()
        self._loading: set[asyncio.Task[None]] = set()
        self._time_scale = time_scale
        self._faults = faults
        self._pause = pause or Pause()
        self._has_work = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def deferred_count(self) -> int:
        return self.fetching + self.engine.loading_count

    def request_for(self, sequence: Sequence) -> EngineRequest:
        hashes = block_hashes(sequence, self.engine.layout)
        output_tokens = len(sequence.ids) - sequence.prompt_tokens
        request = EngineRequest(sequence.prompt_tokens, output_tokens, hashes, sequence, sequence.reads_cache)
        request.priority = sequence.priority
        return request

    def start(self, request: EngineRequest) -> EngineRequest:
        self.engine.add(request)
        self._has_work.set()
        return request

    def abort(self, request: EngineRequest) -> None:
        self.engine.abort(request)
        self._has_work.set()

    def release(self, request: EngineRequest) -> None:
        self.engine.release(request)
        self._has_work.set()

    def hits_wrong_kv(self, request: EngineRequest) -> bool:
        """Wrong blocks beyond the hit are computed afresh, unless they are being handed over."""
        if not self.wrong_blocks or not request.reads_cache:
            return False
        hit = self.engine.local_tokens(request) // self.engine.hash_tokens
        if not request.owner.has_wrong_kv and self.wrong_blocks.isdisjoint(request.block_hashes[:hit]):
            self.wrong_blocks.difference_update(request.block_hashes[hit:])
            return False
        self.wrong_blocks.update(request.block_hashes[hit:])
        return True

    @property
    def _stands_still(self) -> bool:
        return self._faults.hang or self._pause.mode == "keep"

    async def until_thawed(self) -> None:
        while self._stands_still:
            await asyncio.sleep(_HANG_POLL_S)

    def close(self) -> None:
        for task in self._task, *self._loading:
            task.cancel()
        if self.publisher:
            self.publisher.close()

    async def _run(self) -> None:
        clock = asyncio.get_running_loop().time
        while await self._has_work.wait():
            due = clock()
            while self.engine.busy:
                step = self.engine.step(self._step_count(behind_s=clock() - due))
                due = max(due, clock() - _LONGEST_CATCH_UP_S) + step.duration_s * self._time_scale
                await asyncio.sleep(max(due - clock(), 0))
                if self._stands_still:
                    await self.until_thawed()
                    due = clock()
                self._announce(step)
                if step.load:
                    self._loading.add(task := asyncio.create_task(self._load(step.load)))
                    task.add_done_callback(self._loading.discard)
            self._has_work.clear()

    async def _load(self, load: Load) -> None:
        await asyncio.sleep(load.duration_s * self._time_scale)
        self.engine.finish_load(load)
        self._has_work.set()
        if on_loaded := load.request.owner.on_loaded:
            await on_loaded()

    def _step_count(self, behind_s: float) -> int:
        """How many steps to run at once. Overdue steps are merged, so a busy process writes less often
        instead of lagging.
        """
        most = min(self.engine.quiet_steps(), _MOST_STEPS_AT_ONCE)
        if most > 1 and self._time_scale:
            most = min(most, int(behind_s / (self.engine.quiet_duration_s(1) * self._time_scale)))
        return max(most, 1)

    def _announce(self, step: Step) -> None:
        if step.events:
            self._publish(step.events)
        for request in step.started:
            self._count(request)
        for request in (*self.engine.running, *step.finished):
            sequence: Sequence = request.owner
            if request.generated_tokens > sequence.ready_tokens:
                self.output_tokens += request.generated_tokens - sequence.ready_tokens
                sequence.ready_tokens = request.generated_tokens
                sequence.on_progress()

    def _publish(self, events: list[CacheEvent]) -> None:
        size, faults = self.engine.block_tokens, self._faults
        for event in events:
            if isinstance(event, TierStored) and event.request.generated_tokens:  # else it came from a peer
                self.moves.stored_tokens += size * len(event.hashes)
        if self.publisher:
            batch = [each for event in events for each in as_vllm(event, self.engine.layout)]
            self.publisher.publish(batch, drop=faults.drop_events, garble=faults.garble_events)

    def _count(self, request: EngineRequest) -> None:
        sequence: Sequence = request.owner
        moves, own_hit, loaded = self.moves, request.cached_tokens or 0, request.loaded_tokens
        reported = sequence.prefill_cached_tokens
        sequence.cached_tokens = own_hit if reported is None else reported
        self.prompt_tokens += request.prompt_tokens
        self.cached_tokens += own_hit + loaded * request.handed_over
        from_peer = loaded if request.handed_over else min(request.pulled_tokens, loaded)
        moves.peer_hit_tokens += from_peer
        moves.host_hit_tokens += loaded - from_peer
        moves.pulled_tokens += request.pulled_tokens
        moves.wrong_kv_requests += sequence.has_wrong_kv
        if request.handed_over:
            moves.hand_overs += 1
            moves.handed_over_tokens += loaded
        else:
            moves.loaded_tokens += loaded
