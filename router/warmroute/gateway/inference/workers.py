"""Generating on workers: the scheduler leases one, and a stream that breaks can go on elsewhere."""

import asyncio
import time

from warmroute.errors import Fault, PausedError, RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError, WorkerPausedError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.attempt import Attempt
from warmroute.gateway.inference.continuation import Received, obstacle
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.generation import Generation
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.gateway.models.foresight import Answered
from warmroute.reply import Usage, WorkerUsage
from warmroute.request import PromptMode
from warmroute.routing.lease import Lease
from warmroute.routing.misses import Sighting


class WorkerGeneration(Generation[Lease]):
    _server_word = "worker"

    def __init__(
        self, ctx: RequestContext, prepared: RenderedRequest, position: int, delivery: Delivery | None
    ) -> None:
        self._prepared = prepared
        self._pool = prepared.pool
        self._position = position
        self._original = prepared.prompts[position]
        self._prompt = self._original  # after a broken stream, followed by the reply so far
        self._sighting: Sighting | None = None
        self._message_starts: asyncio.Future[list[int]] | None = None
        tool_names = [tool["function"]["name"] for tool in self._prompt.worker_fields.get("tools", ())]
        super().__init__(ctx, position, delivery, tool_names)

    @property
    def _generated_tokens(self) -> int:
        """Tokens of the reply that earlier workers made, which are now part of the prompt."""
        return len(self._prompt.ids) - len(self._original.ids)

    async def _choose(self) -> tuple[str, Lease]:
        prepared, pool = self._prepared, self._pool
        if self._failures and not pool.fleet.has_unpaused_worker and (refusal := self._pause_refusal()):
            raise refusal
        only = pool.quarantine.workers_for(
            prepared.request, self._original, time.monotonic(), prepared.tenant.name
        )
        max_tokens, _ = prepared.token_cap(self._prompt, self._generated_tokens)
        if prepared.adapter:
            await pool.fleet.adapters.place(prepared.adapter, self._failures)
        pool.foresight.note_request(prepared.tenant.owners[0], prepared.messages)
        job = prepared.job(self._prompt, max_tokens, set(self._failures), only)
        wait_limit = self._ctx.wait_limit
        try:
            lease = await pool.acquire(job, wait_limit.left_s)
        except RequestError as error:
            if error.fault is not Fault.UNAVAILABLE:
                raise
            raise self._why_no_worker(is_quarantined=only is not None) from None
        if self._buffer:
            wait_limit.allow_for_prefill(lease)
        else:  # a whole reply shows no first token
            wait_limit.lift()
        if self._position == 0:
            self._ctx.note_placement(lease, self._original)
            self._ctx.record.rank_count = len(pool.scheduler.targets)
            self._ctx.record.is_follow_up = any(each.get("role") == "assistant" for each in prepared.messages)
        if self._sighting is None and prepared.reads_cache:
            self._sighting = pool.misses.observe(lease, prepared.messages)
            if self._sighting.may_have_changed:  # the search is slow, so it runs while the worker does
                self._message_starts = asyncio.get_running_loop().run_in_executor(
                    None, prepared.message_starts, self._original
                )
        if self._sighting:
            self._sighting.note_placement(lease)
        return lease.target.worker, lease

    async def _ask(self, lease: Lease) -> WorkerUsage:
        attempt, reply_id = Attempt(self._ctx, self._prepared, lease, self._buffer), self._ctx.reply_id
        request_id = f"{reply_id}-{self._position}" if self._position else reply_id
        try:
            usage = await attempt.run(self._prompt, self._generated_tokens, request_id)
        finally:
            self.output_tokens += attempt.output_tokens
            if attempt.has_reached_worker:  # whether or not the client waited for the answer
                self.charged_prompt_tokens = self._original.billed_tokens()
        self.body = attempt.body
        is_ours = self._original.mode is PromptMode.IDS  # otherwise only the worker can count it
        usage.prompt_tokens = self._original.billed_tokens(None if is_ours else usage.prompt_tokens)
        if generated_tokens := self._generated_tokens:
            usage.completion_tokens = generated_tokens + (usage.completion_tokens or 0)
            usage.completion_tokens_details = None
        return usage

    def _continue_from(self, received: Received, error: WorkerError) -> str | None:
        prepared = self._prepared
        if error.kind is FailureKind.WRONG_PROMPT:
            return "what was sent so far answers another prompt"
        if why_not := obstacle(prepared, received):
            return why_not
        reasoning, content = "".join(received.reasoning), "".join(received.content)
        prompt = self._pool.renderer.resume(prepared.conversation, self._original, reasoning, content)
        if prompt is None:
            return "its prompt cannot be extended exactly"
        self._prompt = prompt
        return None if prepared.has_room(prompt, self._generated_tokens) else "it has no tokens left"

    def _quarantine(self, broken_urls: frozenset[str]) -> None:
        request, tenant = self._prepared.request, self._prepared.tenant
        self._pool.quarantine.confine(request, self._original, broken_urls, time.monotonic(), tenant.name)

    async def _note_success(self, lease: Lease, usage: Usage) -> None:
        prepared, pool = self._prepared, self._pool
        # This worker has answered, so the others' failures were their own and not the request's.
        for url, error in self._failures.items():
            worker = pool.fleet.workers.get(url)
            if worker and error.kind in (FailureKind.BROKEN, FailureKind.UNREACHABLE):
                worker.note_served_elsewhere(error.health_changes)
        if pool.scheduler.works_ahead:
            self._look_ahead(lease, usage)
        predicted_tokens = min(lease.predicted_cached_tokens, usage.prompt_tokens)
        worker, counted_tokens = pool.fleet.workers.get(lease.target.worker), usage.cached_tokens
        if counted_tokens is None and worker and worker.info and not worker.info.cache.prefix_caching:
            counted_tokens = 0
        cached_tokens = predicted_tokens if counted_tokens is None else counted_tokens
        # Tokens that were computed ahead count as missed, with the cause that they would have had.
        hit_tokens = max(cached_tokens - lease.ahead_tokens, 0)
        miss = None
        if self._sighting:
            starts = await self._message_starts if self._message_starts else []
            miss = self._sighting.explain(lease, usage.prompt_tokens, hit_tokens, starts)
            self._ctx.record.add_cache_use(predicted_tokens, counted_tokens, miss)
            self._ctx.record.ahead_tokens += cached_tokens - hit_tokens
        if pool.capture and prepared.reads_cache:
            pool.capture.record(
                pool.name,
                pool.scheduler.targets,
                lease,
                output_tokens=usage.completion_tokens,
                cached_tokens=None if counted_tokens is None else hit_tokens,
                finish_reason=self._buffer.finish_reason if self._buffer else None,
                miss=miss,
                messages=prepared.messages,
            )

    def _look_ahead(self, lease: Lease, usage: Usage) -> None:
        prepared, conversation = self._prepared, self._prepared.conversation
        # A session keeps the sampled ids, so no template rewrites its history.
        if self._ctx.session or not (self._buffer and conversation and prepared.request.choice_count == 1):
            return
        reply, tenant = self._buffer.received.as_message(), prepared.tenant.owners[0]
        self._pool.foresight.note_reply(
            Answered(
                conversation,
                self._original,
                reply,
                usage.completion_tokens,
                lease.target,
                tenant,
                prepared.scope,
            )
        )

    def _pause_refusal(self) -> PausedError | None:
        refusals = (each.refusal for each in self._failures.values() if isinstance(each, WorkerPausedError))
        return next(map(PausedError, refusals), None)

    def _why_no_worker(self, *, is_quarantined: bool) -> RequestError:
        fleet = self._pool.fleet
        if refusal := self._pause_refusal():
            return refusal
        if self._has_failed_as(FailureKind.BUSY):
            return RequestError("Every worker is full.", Fault.OVERLOADED, retry_after_s=2)
        if not fleet.ready and not self._has_failed_as(FailureKind.BROKEN):
            return fleet.refusal()
        if self._failures:
            return self._none_left()
        if is_quarantined:
            message = "Two workers have just failed on this very request, and it is kept from the others."
            return RequestError(message, Fault.UNAVAILABLE, retry_after_s=30)
        return RequestError("No worker that has this adapter can take traffic.", Fault.UNAVAILABLE)
