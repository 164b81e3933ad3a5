"""A model of vLLM's scheduler in virtual time: continuous batching, chunked prefill and preemption.

Each step gives one token to every decoding request, then spends the rest of its token budget on
prompts in arrival order, or by priority. So at most one prompt is ever half done.

KV from the CPU tier or from a prefill worker is copied beside the steps, one load at a time. The engine
has no clock: a step says that a load has begun, and its caller calls `finish_load` when the time is up.
"""

from bisect import insort
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from msgspec import Struct

from warmroute_workers.sim.block_pool import Block, BlockPool, CacheEvent
from warmroute_workers.sim.cpu_tier import CpuTier
from warmroute_workers.sim.step_times import StepTimes

_place_in_line = attrgetter("place_in_line")


class EngineRequest(Struct, eq=False):
    prompt_tokens: int
    output_tokens: int
    block_hashes: Sequence[int]  # of prompt and output; blocks past its end are not cached
    owner: Any = None
    reads_cache: bool = True  # vLLM recomputes a prompt whose logprobs are asked for
    cached_tokens: int | None = None  # known once it is first scheduled
    generated_tokens: int = 0
    computed_tokens: int = 0
    hashed_blocks: list[Block] = []
    allocated_blocks: int = 0
    # Decoding needs no bookkeeping until `computed_tokens` reaches this.
    next_stop: int = 0
    priority: int = 0  # lower goes first, if the engine has the priority policy
    keeps_blocks: bool = False  # a prefill leg: its blocks stay held until `Engine.release`
    handed_over: bool = False  # a decode leg: it copies what the GPU lacks from a prefill worker
    loaded_tokens: int = 0  # from the CPU tier or the prefill worker
    pulled_tokens: int = 0  # into the CPU tier, from a peer's
    place_in_line: tuple[int, int] = (0, 0)
    first_tier_block: int = 0  # after a load, vLLM leaves what the GPU had out of the tier's order of use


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


class Engine:
    def __init__(
        self,
        *,
        block_tokens: int,
        block_count: int,
        times: StepTimes | None = None,
        max_step_tokens: int = 8192,
        max_running: int = 1024,
        priority_policy: bool = False,
        tier_blocks: int = 0,
    ) -> None:
        self.block_tokens = block_tokens
        self.times = times or StepTimes()
        self.pool = BlockPool(block_count - 1)  # vLLM reserves a null block
        self.tier = CpuTier(tier_blocks) if tier_blocks else None
        self.priority_policy = priority_policy
        self.waiting: deque[EngineRequest] = deque()
        self.preemptions = 0
        self._max_step_tokens = max_step_tokens
        self._max_running = min(max_running, max_step_tokens)
        self._decoding: list[EngineRequest] = []
        self._prefilling: EngineRequest | None = None
        self._context_tokens = 0  # of the decoding requests together
        self._short_of_blocks = False  # the head of `waiting` did not fit, and nothing was freed since
        self._arrivals = 0
        self._load: Load | None = None
        self._loaded: deque[EngineRequest] = deque()  # these hold their blocks, and go first
        self._awaiting_load: list[EngineRequest] = []  # others pass these while a load is under way

    @property
    def running(self) -> list[EngineRequest]:
        return [*self._decoding, self._prefilling] if self._prefilling else list(self._decoding)

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do. If not, requests may still wait for a load or a release."""
        return bool(self._decoding or self._prefilling or self._can_admit)

    @property
    def loading_count(self) -> int:
        """The requests that wait for KV to be copied. vLLM counts them as waiting, and as deferred."""
        return (self._load is not None) + len(self._loaded) + len(self._awaiting_load)

    @property
    def max_running(self) -> int:
        return self._max_running

    @property
    def kv_usage(self) -> float:
        return 1 - self.pool.free_blocks / self.pool.usable_blocks

    @property
    def max_request_tokens(self) -> int:
        return self.pool.usable_blocks * self.block_tokens

    def add(self, request: EngineRequest) -> None:
        if request.prompt_tokens < 1 or request.output_tokens < 1:
            raise ValueError("A request needs at least one prompt token and one output token.")
        if request.prompt_tokens + request.output_tokens > self.max_request_tokens:
            raise ValueError(f"A request cannot exceed the cache's {self.max_request_tokens} tokens.")
        self._arrivals += 1
        request.place_in_line = (request.priority if self.priority_policy else 0, self._arrivals)
        self._enqueue(request)

    def abort(self, request: EngineRequest) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            self._short_of_blocks = False
        elif request is self._prefilling or request in self._decoding:
            self._stop(request)
        elif request in self._awaiting_load:
            self._awaiting_load.remove(request)
        elif request.allocated_blocks and request.generated_tokens < request.output_tokens:
            if self._load and self._load.request is request:
                self.finish_load(self._load)
            self._loaded.remove(request)
            self.release(request)

    def release(self, request: EngineRequest) -> None:
        """Frees the blocks that a finished prefill leg has kept. A second call does nothing."""
        self.pool.release(request.hashed_blocks, request.allocated_blocks - len(request.hashed_blocks))
        request.hashed_blocks = []
        request.allocated_blocks = request.computed_tokens = 0
        self._short_of_blocks = False

    def finish_load(self, load: Load, *, failed: bool = False) -> None:
        """After a failed load, the request computes those tokens."""
        if load is not self._load:  # its request was aborted
            return
        request, self._load = load.request, None
        if not failed:
            goal = request.prompt_tokens + request.generated_tokens
            request.computed_tokens = min(request.computed_tokens + load.tokens, goal - 1)
        self._loaded.append(request)
        for each in self._awaiting_load:
            self._enqueue(each)
        self._awaiting_load.clear()

    def local_blocks(self, request: EngineRequest) -> int:
        """How many of a prompt's leading blocks are on the GPU or in the CPU tier. A pull starts there."""
        hashes = request.block_hashes[: request.prompt_tokens // self.block_tokens]
        on_gpu = len(self.pool.match(hashes[: (request.prompt_tokens - 1) // self.block_tokens]))
        return on_gpu + (self.tier.count(hashes[on_gpu:]) if self.tier else 0)

    def receive(self, request: EngineRequest, first_block: int, block_count: int) -> None:
        """Takes blocks that a peer has sent into the CPU tier, before their request is added."""
        if self.tier is None:
            raise ValueError("A pull arrives through the CPU tier, and this engine has none.")
        self.tier.store(request, first_block, request.block_hashes[first_block : first_block + block_count])
        request.pulled_tokens += block_count * self.block_tokens

    def reset_cache(self, *, with_tier: bool = False) -> bool:
        """Fails while requests run. As in vLLM, the event goes out with the next step."""
        cleared = self.pool.clear()
        if cleared and with_tier and self.tier:
            self.tier.clear()
        return cleared

    def quiet_steps(self) -> int:
        """How many of the next steps only decode, up to and including the first that ends a request."""
        decoding = self._decoding
        if not decoding or self._prefilling or self._can_admit:
            return 0
        steps = min([request.output_tokens - request.generated_tokens for request in decoding])
        blocks_each = self.pool.free_blocks // len(decoding)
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
        events = self.pool.take_events()
        if self.tier:
            events += self.tier.take_events()
        begun = None if self._load is load else self._load
        return Step(duration_s, started, finished, events, begun, batch, count)

    @property
    def _can_admit(self) -> bool:
        has_next = bool(self._loaded or (self.waiting and not self._short_of_blocks))
        return has_next and len(self._decoding) < self._max_running

    def _enqueue(self, request: EngineRequest) -> None:
        waiting = self.waiting
        if not waiting or waiting[-1].place_in_line < request.place_in_line:
            waiting.append(request)
            return
        insort(waiting, request, key=_place_in_line)
        if waiting[0] is request:
            self._short_of_blocks = False

    def _decode(self, count: int) -> list[EngineRequest]:
        """Advances the decoding requests, and returns those that reached a stop."""
        due = []
        # Preemption shortens the list from its end, which the loop has not reached yet.
        for request in self._decoding:
            computed = request.computed_tokens + count
            if computed >= request.next_stop:
                if not self._grow_or_preempt(request, computed):
                    break
                due.append(request)
            request.computed_tokens = computed
            request.generated_tokens += count
        self._context_tokens += count * len(self._decoding)
        return due

    def _prefill(self, budget: int) -> tuple[int, float]:
        """Spends the budget on prompts, and returns the tokens and the token pairs computed."""
        tokens, pairs = 0, 0.0
        while tokens < budget and (request := self._prefilling or self._admit()):
            goal = request.prompt_tokens + request.generated_tokens
            chunk = min(goal - request.computed_tokens, budget - tokens)
            if not self._grow_or_preempt(request, request.computed_tokens + chunk):
                break
            tokens += chunk
            pairs += chunk * (request.computed_tokens + chunk / 2)
            request.computed_tokens += chunk
            if request.computed_tokens == goal:
                request.generated_tokens += 1
                self._prefilling = None
                self._decoding.append(request)
                self._context_tokens += goal
                if self.tier:
                    self.tier.store(request, request.first_tier_block, self._tier_hashes(request))
        return tokens, pairs

    def _admit(self) -> EngineRequest | None:
        """The next request to compute, if there is one that needs no load or has had it."""
        while self._prefilling is None and self._can_admit:
            if self._loaded:
                self._prefilling = self._loaded.popleft()
            else:
                self._start(self.waiting[0])
        return self._prefilling

    def _start(self, request: EngineRequest) -> None:
        """Takes the first waiting request out of the line, if its whole prompt fits."""
        goal = request.prompt_tokens + request.generated_tokens
        # The last token is always recomputed, since its logits are needed.
        reusable = (goal - 1) // self.block_tokens if request.reads_cache else 0
        hits = self.pool.match(request.block_hashes[:reusable])
        needed = -(-goal // self.block_tokens)
        free = self.pool.free_blocks
        if needed > free and needed - len([block for block in hits if block.holders]) > free:
            self._short_of_blocks = True
            return
        self.waiting.popleft()
        load = self._plan_load(request, len(hits))
        if load and self._load:
            self._awaiting_load.append(request)
            return
        self.pool.hold(hits)
        request.hashed_blocks = hits
        request.allocated_blocks = len(hits)
        request.computed_tokens = len(hits) * self.block_tokens
        if request.cached_tokens is None:
            request.loaded_tokens = load.tokens if load else 0
            from_tier = 0 if request.handed_over else request.loaded_tokens
            request.cached_tokens = request.computed_tokens + from_tier
        request.first_tier_block = len(hits) if load and not request.handed_over else 0
        if load:
            self.pool.allocate(needed - len(hits))
            request.allocated_blocks, self._load = needed, load
        else:
            self._prefilling = request

    def _plan_load(self, request: EngineRequest, gpu_blocks: int) -> Load | None:
        """Unlike a hit on the GPU, a load can cover the prompt's last token."""
        if request.handed_over and request.cached_tokens is None:
            tokens = request.prompt_tokens - gpu_blocks * self.block_tokens
            return Load(request, tokens, tokens * self.times.peer_token_s)
        if self.tier is None or not request.reads_cache:
            return None
        hashes = request.block_hashes[gpu_blocks : request.prompt_tokens // self.block_tokens]
        tokens = self.tier.count(hashes) * self.block_tokens
        return Load(request, tokens, tokens * self.times.tier_token_s) if tokens else None

    def _tier_hashes(self, request: EngineRequest) -> Sequence[int]:
        """Generated tokens are not offloaded."""
        return request.block_hashes[request.first_tier_block : request.prompt_tokens // self.block_tokens]

    def _grow_or_preempt(self, request: EngineRequest, tokens: int) -> bool:
        """Gives a request the blocks for `tokens`, preempting the last in line. False if it was one."""
        size = self.block_tokens
        extra = -(-tokens // size) - request.allocated_blocks
        if extra > 0:
            while extra > self.pool.free_blocks:
                if self._preempt_last(request) is request:
                    return False
            self.pool.allocate(extra)
            request.allocated_blocks += extra
        first = len(request.hashed_blocks)
        if hashes := request.block_hashes[first : tokens // size]:
            request.hashed_blocks += self.pool.store(request, first, hashes)
        block_edge = tokens + (-tokens % size or 1)
        request.next_stop = min(block_edge, request.prompt_tokens + request.output_tokens - 1)
        return True

    def _preempt_last(self, claimant: EngineRequest) -> EngineRequest:
        request = self._prefilling or self._decoding[-1]
        if self.priority_policy and claimant is not self._prefilling:
            request = max(request, self._decoding[-1], key=_place_in_line)
        self._stop(request)
        self._enqueue(request)
        self.preemptions += 1
        return request

    def _finish(self, request: EngineRequest) -> None:
        if self.tier:
            self.tier.touch(self._tier_hashes(request))
        self._stop(request, keep_blocks=request.keeps_blocks)

    def _stop(self, request: EngineRequest, *, keep_blocks: bool = False) -> None:
        if request is self._prefilling:
            self._prefilling = None
        else:
            self._decoding.remove(request)
            self._context_tokens -= request.computed_tokens
        if not keep_blocks:
            self.release(request)
