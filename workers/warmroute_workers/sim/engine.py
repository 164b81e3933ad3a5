"""A model of vLLM's scheduler in virtual time: continuous batching, chunked prefill and preemption.

Each step gives one token to every decoding request, then spends the rest of its token budget on
prompts in arrival order. So at most one prompt is ever half done, and it is the newest running request.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from warmroute_workers.sim.block_pool import Block, BlockPool, CacheEvent
from warmroute_workers.sim.step_times import StepTimes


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


class Step(Struct):
    duration_s: float
    started: list[EngineRequest]  # these gave their first token
    finished: list[EngineRequest]
    events: list[CacheEvent]


class Engine:
    def __init__(
        self,
        *,
        block_tokens: int,
        block_count: int,
        times: StepTimes | None = None,
        max_step_tokens: int = 8192,
        max_running: int = 1024,
    ) -> None:
        self.block_tokens = block_tokens
        self.times = times or StepTimes()
        self.pool = BlockPool(block_count - 1)  # vLLM reserves a null block
        self.waiting: deque[EngineRequest] = deque()
        self.preemptions = 0
        self._max_step_tokens = max_step_tokens
        self._max_running = min(max_running, max_step_tokens)
        self._decoding: list[EngineRequest] = []
        self._prefilling: EngineRequest | None = None
        self._context_tokens = 0  # of the decoding requests together
        self._short_of_blocks = False  # the head of `waiting` did not fit, and nothing was freed since

    @property
    def running(self) -> list[EngineRequest]:
        return [*self._decoding, self._prefilling] if self._prefilling else list(self._decoding)

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self._prefilling or self.waiting)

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
        self.waiting.append(request)

    def abort(self, request: EngineRequest) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            self._short_of_blocks = False
        elif request is self._prefilling or request in self._decoding:
            self._stop(request)

    def reset_cache(self) -> bool:
        """Fails while requests run. As in vLLM, the event goes out with the next step."""
        return self.pool.clear()

    def quiet_steps(self) -> int:
        """How many of the next steps only decode, up to and including the first that ends a request."""
        decoding = self._decoding
        can_admit = self.waiting and not self._short_of_blocks and len(decoding) < self._max_running
        if not decoding or self._prefilling or can_admit:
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
        preemptions = self.preemptions
        due = self._decode(count)
        batch = len(self._decoding)
        context_tokens = self._context_tokens - batch * (count - 1) / 2
        tokens, pairs = 0, 0.0
        if count == 1 and preemptions == self.preemptions:
            tokens, pairs = self._prefill(self._max_step_tokens - batch)
        prefilled = self._decoding[batch:]
        started = [request for request in prefilled if request.generated_tokens == 1]
        finished = [each for each in due + prefilled if each.generated_tokens == each.output_tokens]
        for request in finished:
            self._stop(request)
        duration_s = count * self.times.duration_s(batch + tokens, context_tokens, pairs)
        return Step(duration_s, started, finished, self.pool.take_events())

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
        return tokens, pairs

    def _admit(self) -> EngineRequest | None:
        """Starts the oldest waiting request, if its whole prompt fits."""
        if not self.waiting or self._short_of_blocks or len(self._decoding) >= self._max_running:
            return None
        request = self.waiting[0]
        goal = request.prompt_tokens + request.generated_tokens
        # The last token is always recomputed, since its logits are needed.
        reusable = (goal - 1) // self.block_tokens if request.reads_cache else 0
        hits = self.pool.match(request.block_hashes[:reusable])
        needed = -(-goal // self.block_tokens)
        free = self.pool.free_blocks
        if needed > free and needed - len([block for block in hits if block.holders]) > free:
            self._short_of_blocks = True
            return None
        self.pool.hold(hits)
        request.hashed_blocks = hits
        request.allocated_blocks = len(hits)
        request.computed_tokens = len(hits) * self.block_tokens
        if request.cached_tokens is None:
            request.cached_tokens = request.computed_tokens
        self._prefilling = self.waiting.popleft()
        return request

    def _grow_or_preempt(self, request: EngineRequest, tokens: int) -> bool:
        """Gives a request the blocks for `tokens`, preempting the newest requests. False if it was one."""
        size = self.block_tokens
        extra = -(-tokens // size) - request.allocated_blocks
        if extra > 0:
            while extra > self.pool.free_blocks:
                if self._preempt_newest() is request:
                    return False
            self.pool.allocate(extra)
            request.allocated_blocks += extra
        first = len(request.hashed_blocks)
        if hashes := request.block_hashes[first : tokens // size]:
            request.hashed_blocks += self.pool.store(request, first, hashes)
        block_edge = tokens + (-tokens % size or 1)
        request.next_stop = min(block_edge, request.prompt_tokens + request.output_tokens - 1)
        return True

    def _preempt_newest(self) -> EngineRequest:
        request = self._prefilling or self._decoding[-1]
        self._stop(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
        return request

    def _stop(self, request: EngineRequest) -> None:
        if request is self._prefilling:
            self._prefilling = None
        else:
            self._decoding.remove(request)
            self._context_tokens -= request.computed_tokens
        self.pool.release(request.hashed_blocks, request.allocated_blocks - len(request.hashed_blocks))
        request.hashed_blocks = []
        request.allocated_blocks = request.computed_tokens = 0
        self._short_of_blocks = False
