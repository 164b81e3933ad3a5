"""One prompt's way through the fleet: lease a worker, relay its reply, and go elsewhere if it fails."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from warmroute.errors import Fault, RequestError, without_frames
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.attempt import Attempt
from warmroute.gateway.inference.continuation import Received, obstacle
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.prepared import PreparedRequest
from warmroute.gateway.inference.stream_buffer import StreamBuffer
from warmroute.reply import Usage, WorkerUsage
from warmroute.request import Prompt, PromptMode
from warmroute.routing.misses import Sighting
from warmroute.routing.scheduler import Lease

_MAX_BROKEN_WORKERS = 2  # a request that two workers fail on may be what breaks them
_PROMPTS_AT_ONCE = 32  # of one request's list, so that it cannot fill the queue by itself
_MESSAGES_EXPLAINED_INLINE = 64  # finding the one that changed costs some 40 µs for each
_HARMFUL = (FailureKind.BROKEN, FailureKind.WRONG_PROMPT)


class Generation:
    """Without a delivery the worker is asked for a whole reply, which is left in `body`."""

    def __init__(
        self, ctx: RequestContext, prepared: PreparedRequest, position: int, delivery: Delivery | None
    ) -> None:
        self._ctx = ctx
        self._prepared = prepared
        self._position = position
        self._prompt = self._original = prepared.prompts[position]
        tool_names = [tool["function"]["name"] for tool in self._prompt.worker_fields.get("tools", ())]
        self._buffer = StreamBuffer(delivery, prepared, position, tool_names) if delivery else None
        self._attempts: list[Attempt] = []
        self._failures: dict[str, WorkerError] = {}
        self._sighting: Sighting | None = None
        self._usage: Usage | None = None

    async def run(self) -> Usage:
        request_id = f"{self._ctx.reply_id}-{self._position}" if self._position else self._ctx.reply_id
        while True:
            attempt = self._begin(await self._acquire())
            try:
                usage = await attempt.run(self._prompt, self._generated_tokens, request_id)
            except WorkerError as error:
                self._recover(attempt.lease.target.worker, error)
            else:
                return await self._conclude(attempt.lease, usage)

    @property
    def body(self) -> bytes:
        return self._attempts[-1].body

    @property
    def has_run(self) -> bool:
        return any(attempt.has_run for attempt in self._attempts)

    @property
    def output_tokens(self) -> int:
        if self._usage:
            return self._usage.completion_tokens
        return sum(attempt.output_tokens for attempt in self._attempts)

    @property
    def charged_prompt_tokens(self) -> int:
        """A prompt that reached a worker counts, whether or not its client waited for the answer."""
        if self._usage:
            return self._usage.prompt_tokens  # only a worker can count media
        return self._original.billed_tokens() * any(attempt.has_reached_worker for attempt in self._attempts)

    @property
    def _generated_tokens(self) -> int:
        """Tokens of the reply that earlier workers made, which are now part of the prompt."""
        return len(self._prompt.ids) - len(self._original.ids)

    async def _acquire(self) -> Lease:
        prepared, pool = self._prepared, self._prepared.pool
        only = pool.quarantine.workers_for(
            prepared.request, self._original, self._ctx.now_s(), prepared.tenant.name
        )
        max_tokens, _ = prepared.token_cap(self._prompt, self._generated_tokens)
        if prepared.adapter:
            await pool.fleet.adapters.place(prepared.adapter, self._failures)
        try:
            return await pool.acquire(prepared.job(self._prompt, max_tokens, set(self._failures), only))
        except RequestError as error:
            if error.fault is not Fault.UNAVAILABLE:
                raise
            raise self._why_no_worker(is_quarantined=only is not None) from None

    def _begin(self, lease: Lease) -> Attempt:
        prepared = self._prepared
        self._attempts.append(Attempt(self._ctx, prepared, lease, self._buffer))
        if self._position == 0:
            self._ctx.note_placement(lease, self._original)
        if self._sighting is None and prepared.reads_cache:
            self._sighting = prepared.pool.misses.observe(
                lease, prepared.conversation.messages if prepared.conversation else ()
            )
        if self._sighting:
            self._sighting.note_placement(lease)
        return self._attempts[-1]

    def _recover(self, url: str, error: WorkerError) -> None:
        """Make ready for another worker, or raise what the client is told."""
        prepared = self._prepared
        self._failures[url] = without_frames(error)
        self._ctx.note_worker_failure(url, error.kind.value, error.reason)
        broken = frozenset(url for url, each in self._failures.items() if each.kind in _HARMFUL)
        if len(broken) >= _MAX_BROKEN_WORKERS:
            prepared.pool.quarantine.confine(
                prepared.request, self._original, broken, self._ctx.now_s(), prepared.tenant.name
            )
            raise self._failed("It is not tried on more workers, in case it is what breaks them.")
        if self._buffer and (received := self._buffer.rewind()):
            self._prompt = self._resumed_prompt(received, error)
            self._buffer.resume()
            self._ctx.note_continuation()

    def _resumed_prompt(self, received: Received, error: WorkerError) -> Prompt:
        prepared = self._prepared
        why_not = obstacle(prepared, received)
        if error.kind is FailureKind.WRONG_PROMPT:
            why_not = "what was sent so far answers another prompt"
        if why_not is None:
            reasoning, content = "".join(received.reasoning), "".join(received.content)
            prompt = prepared.pool.renderer.resume(prepared.conversation, self._original, reasoning, content)
            if prompt and prepared.has_room(prompt, len(prompt.ids) - len(self._original.ids)):
                return prompt
            why_not = "it has no tokens left" if prompt else "its prompt cannot be extended exactly"
        raise self._failed(f"The stream cannot go on elsewhere, because {why_not}.")

    async def _conclude(self, lease: Lease, usage: WorkerUsage) -> Usage:
        if self._buffer:
            self._buffer.flush()
        for url, error in self._failures.items():
            worker = self._prepared.pool.fleet.workers.get(url)
            if worker and error.kind in (FailureKind.BROKEN, FailureKind.UNREACHABLE):
                worker.note_served_elsewhere(error.health_changes)
        self._usage = billed = self._billed(usage)
        if (pool := self._prepared.pool).capture and self._prepared.reads_cache:
            pool.capture.record(
                pool.name,
                pool.scheduler.targets,
                lease,
                output_tokens=billed.completion_tokens,
                cached_tokens=billed.cached_tokens,
                finish_reason=self._buffer.finish_reason if self._buffer else None,
            )
        if self._sighting and billed.cached_tokens is not None:
            starts, conversation = (
                partial(self._prepared.message_starts, self._original),
                self._prepared.conversation,
            )
            explain = partial(
                self._sighting.explain, lease, billed.prompt_tokens, billed.cached_tokens, starts
            )
            is_long = conversation is not None and len(conversation.messages) > _MESSAGES_EXPLAINED_INLINE
            miss = (
                await asyncio.to_thread(explain) if is_long and self._sighting.may_have_changed else explain()
            )
            predicted_tokens = min(lease.predicted_cached_tokens, billed.prompt_tokens)
            self._ctx.note_cache_use(predicted_tokens, billed.cached_tokens, miss)
        return billed

    def _billed(self, usage: WorkerUsage) -> Usage:
        is_ours = self._original.mode is PromptMode.IDS
        prompt_tokens = self._original.billed_tokens(None if is_ours else usage.prompt_tokens)
        details = None if self._generated_tokens else usage.completion_tokens_details
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=self._generated_tokens + (usage.completion_tokens or 0),
            cached_tokens=None if usage.cached_tokens is None else min(usage.cached_tokens, prompt_tokens),
            reasoning_tokens=details.reasoning_tokens if details else None,
            system_fingerprint=usage.system_fingerprint,
        )

    def _why_no_worker(self, *, is_quarantined: bool) -> RequestError:
        fleet, kinds = self._prepared.pool.fleet, {error.kind for error in self._failures.values()}
        if FailureKind.BUSY in kinds:
            return RequestError("Every worker is full.", Fault.OVERLOADED, retry_after_s=2)
        if FailureKind.BROKEN in kinds:
            return self._failed("No other worker can take the request.")
        if not fleet.ready:
            return fleet.refusal()
        if kinds:
            return self._failed("No other worker can take the request.", Fault.UNAVAILABLE)
        if is_quarantined:
            message = "Two workers have just failed on this very request, and it is kept from the others."
            return RequestError(message, Fault.UNAVAILABLE, retry_after_s=30)
        return RequestError("No worker that has this adapter can take traffic.", Fault.UNAVAILABLE)

    def _failed(self, consequence: str, fault: Fault = Fault.WORKER_FAILED) -> RequestError:
        causes = " ".join(f"Worker {url} failed: {error.reason}." for url, error in self._failures.items())
        return RequestError(f"{causes} {consequence}", fault)


async def run_together(runs: list[Callable[[], Awaitable[Usage]]]) -> Usage:
    """The prompts of one request, and the sum of their usage."""
    waiting, usages = iter(runs), []

    async def run_some() -> None:
        for run in waiting:
            usages.append(await run())

    try:
        async with asyncio.TaskGroup() as group:
            for _ in runs[:_PROMPTS_AT_ONCE]:
                group.create_task(run_some())
    except* RequestError as errors:
        raise errors.exceptions[0] from None
    cached = [usage.cached_tokens for usage in usages if usage.cached_tokens is not None]
    return Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        cached_tokens=sum(cached) if cached else None,
        system_fingerprint=usages[0].system_fingerprint,
    )
