"""A model of vLLM's scheduler in virtual time: continuous batching, chunked prefill and preemption.

Each step gives one token to every decoding request, then spends the rest of its token budget on
prompts in arrival order, or by priority.

KV from the CPU tier or from a prefill worker is copied beside the steps, one load at a time. The engine
has no clock: a step says that a load has begun, and its caller calls `finish_load` when the time is up.
"""

from bisect import insort
from collections import deque
from operator import attrgetter

from msgspec import Struct

from warmroute.routing.cache.groups import CacheLayout
from warmroute_workers.sim.block_pool import CacheEvent
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.kv_cache import KvCache
from warmroute_workers.sim.step_times import StepTimes

_place_in_line = attrgetter("place_in_line")


class Load(Struct, eq=False):
    request: EngineRequest
    tokens: int
    duration_s: float


class Step(Struct):
    duration_s: float
    started: list[EngineRequest]  # these gave their first token
    finished: list[EngineRequest]
    events: list[CacheEvent]
    load: Load | None = None  # begun in this step
    batch: int = 0  # the decoding requests that waited for it
    count: int = 1  # the steps that it stands for
    prefill_s: float = 0.0  # what prompts added to its duration


class Engine:
    """`block_count` is the size of the pool that the layout's groups share."""

    def __init__(
        self,
        layout: CacheLayout,
        *,
        block_count: int,
        times: StepTimes | None = None,
        max_step_tokens: int = 8192,
        long_prefill_token_threshold: int = 0,
        max_running: int = 1024,
        priority_policy: bool = False,
        tier_blocks: int = 0,
    ) -> None:
        self.layout = layout
        self.cache = KvCache(layout, block_count, tier_blocks, max_step_tokens)
        self.pool, self.tier = self.cache.pool, self.cache.tier
        self.block_tokens, self.hash_tokens = layout.block_tokens, self.cache.hash_tokens
        self.times = times or StepTimes()
        self.priority_policy = priority_policy
        self.waiting: deque[EngineRequest] = deque()
        self.preemptions = 0
        self._is_plain = layout == CacheLayout.plain(layout.block_tokens)
        self._max_step_tokens = max_step_tokens
        self._max_chunk_tokens = min(long_prefill_token_threshold or max_step_tokens, max_step_tokens)
        self.max_running = min(max_running, max_step_tokens)
        self._decoding: list[EngineRequest] = []
        self._prefilling: list[EngineRequest] = []
        self._context_tokens = 0  # of the decoding requests together
        self._short_of_blocks = False  # the head of `waiting` did not fit, and nothing was freed since
        self._arrivals = 0
        self._load: Load | None = None
        self._loaded: deque[EngineRequest] = deque()  # loaded requests, which hold their blocks and go first
        # Requests whose load must wait for the one under way. Requests that need no load pass them.
        self._awaiting_load: list[EngineRequest] = []

    @property
    def running(self) -> list[EngineRequest]:
        return self._decoding + self._prefilling

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do. If not, requests may still wait for a load or a release."""
        return bool(self._decoding or self._prefilling or self._can_admit)

    @property
    def loading_count(self) -> int:
        """The requests that wait for KV to be copied. vLLM counts them as waiting, and as deferred."""
        return (self._load is not None) + len(self._loaded) + len(self._awaiting_load)

    @property
    def kv_usage(self) -> float:
        return 1 - self.pool.free_blocks / self.pool.usable_blocks

    def add(self, request: EngineRequest) -> None:
        if request.prompt_tokens < 1 or request.output_tokens < 1:
            raise ValueError("A request needs at least one prompt token and one output token.")
        if request.prompt_tokens + request.output_tokens > self.cache.max_request_tokens:
            raise ValueError(f"A request cannot exceed the cache's {self.cache.max_request_tokens} tokens.")
        self._arrivals += 1
        request.place_in_line = (request.priority if self.priority_policy else 0, self._arrivals)
        self._enqueue(request)

    def abort(self, request: EngineRequest) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            self._short_of_blocks = False
        elif request in self._prefilling or request in self._decoding:
            self._stop(request)
        elif request in self._awaiting_load:
            self._awaiting_load.remove(request)
        elif request in self.cache and request.generated_tokens < request.output_tokens:
            if self._load and self._load.request is request:
                self.finish_load(self._load)
            self._loaded.remove(request)
            self.release(request)

    def release(self, request: EngineRequest) -> None:
        """Frees the blocks that a finished prefill leg has kept. A second call does nothing."""
        self.cache.release(request)
        self._short_of_blocks = False

    def finish_load(self, load: Load) -> None:
        if load is not self._load:  # its request was aborted
            return
        request, self._load = load.request, None
        request.computed_tokens = min(request.computed_tokens + load.tokens, request.known_tokens - 1)
        self._loaded.append(request)
        for each in self._awaiting_load:
            self._enqueue(each)
        self._awaiting_load.clear()

    def local_tokens(self, request: EngineRequest) -> int:
        """How much of a prompt is on the GPU or in the CPU tier. A pull starts there."""
        on_gpu = self.cache.find_hit(request).tokens
        return self.cache.tier_reach(request.block_hashes, request.prompt_tokens, on_gpu)

    def receive(self, request: EngineRequest, start: int, end: int) -> None:
        """Takes the tokens that a peer has sent into the CPU tier, before their request is added."""
        self.cache.receive(request, start, end)
        request.pulled_tokens += end - start

    def reset_cache(self, *, with_tier: bool = False) -> bool:
        """Fails while requests run. As in vLLM, the event goes out with the next step."""
        return self.cache.clear(with_tier=with_tier)

    def quiet_steps(self) -> int:
        """How many of the next steps only decode, up to and including the first that ends a request."""
        decoding = self._decoding
        if not decoding or self._prefilling or self._can_admit:
            return 0
        blocks_each = self.pool.free_blocks // len(decoding)
        # In other layouts, what a group keeps is decided at each block's edge, so no edge may be skipped.
        if not self._is_plain:
            steps = min([request.next_stop - request.computed_tokens for request in decoding])
            return steps - (blocks_each < len(self.layout.groups))
        steps = min([request.output_tokens - request.generated_tokens for request in decoding])
        if blocks_each:
            return min(steps, blocks_each * self.block_tokens)
        return min(steps, *(-request.computed_tokens % self.block_tokens for request in decoding))

    def quiet_duration_s(self, count: int) -> float:
        """How long `count` quiet steps would take. Changes nothing."""
        batch = len(self._decoding)
        return count * self.times.duration_s(batch, self._context_tokens + batch * (count + 1) / 2, 0)

    def step(self, count: int = 1) -> Step:
        """Runs one step, or up to `quiet_steps()` of them at once."""
        preemptions, load = self.preemptions, self._load
        due = self._decode(count)
        batch = len(self._decoding)
        context_tokens = self._context_tokens - batch * (count - 1) / 2
        tokens, pairs = 0, 0.0
        if count == 1 and preemptions == self.preemptions:
            tokens, pairs = self._prefill(self._max_step_tokens - batch)
        prefilled = self._decoding[batch:]
        started = [request for request in prefilled if request.generated_tokens == 1]
        finished = [each for each in due + prefilled if each.generated_tokens == each.output_tokens]
        if prefilled and self.priority_policy:
            self._decoding.sort(key=_place_in_line)
        for request in finished:
            self._finish(request)
        duration_s = count * self.times.duration_s(batch + tokens, context_tokens, pairs)
        decode_s = count * self.times.duration_s(batch, context_tokens, 0) if batch else 0.0
        prefill_s = duration_s - decode_s if tokens else 0.0
        begun = None if self._load is load else self._load
        return Step(duration_s, started, finished, self.cache.take_events(), begun, batch, count, prefill_s)

    @property
    def _can_admit(self) -> bool:
        if not self._loaded and (not self.waiting or self._short_of_blocks):
            return False
        return len(self._decoding) + len(self._prefilling) < self.max_running

    def _enqueue(self, request: EngineRequest) -> None:
        waiting = self.waiting
        if not waiting or waiting[-1].place_in_line < request.place_in_line:
            waiting.append(request)
            return
        insort(waiting, request, key=_place_in_line)
        if waiting[0] is request:
            self._short_of_blocks = False

    def _decode(self, count: int) -> list[EngineRequest]:
        """Advances the decoding requests, and returns those that reached their `next_stop`."""
        due = []
        # Preemption shortens the list from its end, which the loop has not reached yet.
        for request in self._decoding:
            computed = request.computed_tokens + count
            if computed >= request.next_stop:
                if not self._grow_or_preempt(request, computed - 1, computed):
                    break
                due.append(request)
            request.computed_tokens = computed
            request.generated_tokens += count
        self._context_tokens += count * len(self._decoding)
        return due

    def _prefill(self, budget: int) -> tuple[int, float]:
        """Spends the budget on prompts, and returns the tokens and the token pairs computed."""
        tokens, pairs, unfinished = 0, 0.0, 0
        # As in vLLM, a request that has the engine to itself is not capped.
        is_alone = len(self._decoding) + len(self._prefilling) + len(self.waiting) + self.loading_count == 1
        cap = self._max_step_tokens if is_alone else self._max_chunk_tokens
        while tokens < budget and (unfinished < len(self._prefilling) or self._admit()):
            request = self._prefilling[unfinished]
            start, end = request.computed_tokens, self.cache.chunk_end(request, budget - tokens, cap)
            if end == start or not self._grow_or_preempt(request, start, end):
                break
            tokens += end - start
            pairs += (end - start) * (start + end) / 2
            request.computed_tokens = end
            if end < request.known_tokens:
                unfinished += 1
                continue
            request.generated_tokens += 1
            self._decoding.append(self._prefilling.pop(unfinished))
            self._context_tokens += end
            if self.tier:
                for run in self.cache.offloaded_runs(request):
                    self.tier.store(run)
        return tokens, pairs

    def _admit(self) -> bool:
        """Starts the next request that needs no load or has had it, if there is one."""
        count = len(self._prefilling)
        while len(self._prefilling) == count and self._can_admit:
            if self._loaded:
                self._prefilling.append(self._loaded.popleft())
            else:
                self._start(self.waiting[0])
        return len(self._prefilling) > count

    def _start(self, request: EngineRequest) -> None:
        """Takes the first waiting request out of the line, if its whole prompt fits."""
        hit = self.cache.find_hit(request)
        if not self.cache.has_room(request, hit):
            self._short_of_blocks = True
            return
        self.waiting.popleft()
        load = self._plan_load(request, hit.tokens)
        if load and self._load:
            self._awaiting_load.append(request)
            return
        self.cache.start(request, hit, load.tokens if load else 0)
        if request.cached_tokens is None:
            request.loaded_tokens = load.tokens if load else 0
            request.cached_tokens = hit.tokens + (0 if request.handed_over else request.loaded_tokens)
        if load:
            self._load = load
        else:
            self._prefilling.append(request)

    def _plan_load(self, request: EngineRequest, gpu_tokens: int) -> Load | None:
        if request.handed_over and request.cached_tokens is None:
            tokens = request.prompt_tokens - gpu_tokens
            return Load(request, tokens, tokens * self.times.peer_token_s)
        if self.tier is None or not request.reads_cache:
            return None
        tokens = self.cache.tier_reach(request.block_hashes, request.prompt_tokens, gpu_tokens) - gpu_tokens
        return Load(request, tokens, tokens * self.times.tier_token_s) if tokens else None

    def _grow_or_preempt(self, request: EngineRequest, start: int, end: int) -> bool:
        """Gives a request the blocks to compute these tokens, preempting the last in line as needed.

        Returns False if the request was itself preempted.
        """
        while not self.cache.grow(request, start, end):
            if self._preempt_last(request) is request:
                return False
        request.next_stop = min(request.next_stop, request.prompt_tokens + request.output_tokens - 1)
        return True

    def _preempt_last(self, claimant: EngineRequest) -> EngineRequest:
        request = (self._prefilling or self._decoding)[-1]
        if self.priority_policy and claimant not in self._prefilling:
            request = max(request, self._decoding[-1], key=_place_in_line)
        self._stop(request)
        self._enqueue(request)
        self.preemptions += 1
        return request

    def _finish(self, request: EngineRequest) -> None:
        if self.tier:
            for run in self.cache.offloaded_runs(request):
                self.tier.touch(run)
        self._stop(request, keep_blocks=request.keeps_blocks)

    def _stop(self, request: EngineRequest, *, keep_blocks: bool = False) -> None:
        if request in self._prefilling:
            self._prefilling.remove(request)
        else:
            self._decoding.remove(request)
            self._context_tokens -= request.computed_tokens
        if not keep_blocks:
            self.release(request)
