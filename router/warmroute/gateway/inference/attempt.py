"""One try of one prompt on one leased worker. Whatever happens, the lease is released here."""

import asyncio
import time

import msgspec

from warmroute.api.sampled import wants_ids
from warmroute.errors import Fault, RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.worker_request import WorkerCall, WorkerRequest
from warmroute.fleet.reply_reader import Events, as_events
from warmroute.fleet.worker import Worker
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.kv_move import KvMove
from warmroute.gateway.inference.rendered import RenderedRequest
from warmroute.gateway.inference.stray_mark import StrayMark
from warmroute.gateway.inference.stream_buffer import StreamBuffer
from warmroute.gateway.inference.swallowed import was_swallowed
from warmroute.reply import WorkerUsage
from warmroute.request import Prompt, PromptMode, WorkerRoute
from warmroute.routing.lease import Lease

_REFUSALS = (FailureKind.UNREACHABLE, FailureKind.BUSY, FailureKind.OTHER_VERSION)
_SLOW_TO_WRITE_BYTES = 4 << 20  # a worker that renders gets all of the request, with its images


class Attempt:
    """Without a stream buffer the worker is asked for a whole reply, which is left in `body`."""

    def __init__(
        self, ctx: RequestContext, prepared: RenderedRequest, lease: Lease, buffer: StreamBuffer | None
    ) -> None:
        self._lease = lease
        self.body = b""
        self._event_count = 0
        self._finished_count = 0  # of the choices
        self._ctx = ctx
        self._prepared = prepared
        self._pool = prepared.pool
        self._buffer = buffer
        self._move = lease.plan and KvMove(ctx, prepared, lease, lease.plan)
        self._was_taken = False  # sent and not refused
        self._tokens_per_event = 1
        self._first_event_s = 0.0
        self._stray_mark: StrayMark | None = None

    @property
    def _has_run(self) -> bool:
        return bool(self._event_count or self.body)

    @property
    def has_reached_worker(self) -> bool:
        """Whether a worker may have done the prompt's work, even if nothing came back."""
        return self._has_run or self._was_taken or bool(self._move and self._move.has_reached_worker)

    @property
    def output_tokens(self) -> int:
        """An estimate from the count of events, for a reply whose usage never came."""
        request, more_each = self._prepared.request, self._tokens_per_event - 1
        # Whatever the interval, a chat's role and the first token come alone, and the last event is not full.
        short_count = (
            request.choice_count * (2 if request.route is WorkerRoute.CHAT else 1) + self._finished_count
        )
        sent_tokens = self._event_count + max(self._event_count - short_count, 0) * more_each
        if request.stream or not self._event_count:
            return sent_tokens
        # The worker may hold seconds of tokens for its next event.
        open_count = request.choice_count - self._finished_count
        paced_tokens = self._pool.pace.tokens_in(
            self._lease.target.worker, time.monotonic() - self._first_event_s
        )
        return min(max(sent_tokens, paced_tokens * open_count), sent_tokens + more_each * open_count)

    async def run(self, prompt: Prompt, generated_tokens: int, request_id: str) -> WorkerUsage:
        """`generated_tokens` of the prompt are the reply so far, from a worker that failed."""
        usage, pool, buffer = None, self._pool, self._buffer
        try:
            if self._lease.primer:
                await pool.foresight.send_primer(
                    self._lease, prompt, self._prepared.request.route, self._prepared.scope
                )
            worker = pool.worker_of(self._lease)
            outgoing = self._request_for(worker, prompt, generated_tokens, request_id)
            usage = self._move and await self._with_moved_kv(worker, outgoing, self._move)
            usage = usage or await self._exchange(worker, outgoing, await self._write(worker, outgoing))
            if (
                buffer
                and (unseen := buffer.unseen)
                and was_swallowed(outgoing.request, unseen, usage, buffer.tool_names)
            ):
                usage = await self._ask_for_whole_reply(worker, outgoing, buffer, usage)
            elif self._event_count:
                output_tokens = (usage.completion_tokens or 0) // outgoing.request.choice_count
                pool.pace.observe(worker.url, output_tokens, time.monotonic() - self._first_event_s)
            return usage
        finally:
            pool.release(
                self._lease,
                ran=self._has_run,
                output_tokens=(usage and usage.completion_tokens) or 0,
                cached_tokens=usage.cached_tokens if usage and self._prepared.reads_cache else None,
                finish_reason=buffer.finish_reason if buffer and usage else None,
            )

    def _request_for(
        self, worker: Worker, prompt: Prompt, generated_tokens: int, request_id: str
    ) -> WorkerRequest:
        prepared, pool = self._prepared, self._pool
        return WorkerRequest(
            request=prepared.request,
            prompt=prompt,
            model_name=worker.model_name,
            request_id=request_id,
            render_version=pool.renderer.render_version,
            adapter=prepared.adapter,
            max_tokens=prepared.token_cap(prompt, generated_tokens)[0],
            generated_tokens=generated_tokens,
            salt=prepared.salt,
            stop_ids=pool.renderer.stop_ids,
            rank=self._lease.target.rank,
            priority=self._lease.job.priority,
            stream_interval=pool.pace.tokens_per_event(
                worker.url, pool.settings, streams=prepared.request.stream
            ),
            trace_headers=self._ctx.trace_headers,
        )

    async def _write(self, worker: Worker, outgoing: WorkerRequest) -> WorkerCall:
        if outgoing.prompt.mode is PromptMode.WORKER and self._ctx.body_bytes > _SLOW_TO_WRITE_BYTES:
            return await asyncio.to_thread(worker.engine.write, outgoing)
        return worker.engine.write(outgoing)

    async def _with_moved_kv(self, worker: Worker, plain: WorkerRequest, move: KvMove) -> WorkerUsage | None:
        """Returns None if the move failed before the client saw a token. The worker then computes it all."""
        if (source := await move.begin(plain)) is None:
            return None
        outgoing = msgspec.structs.replace(plain, kv_move=source)
        call = worker.engine.write(outgoing)
        if not call.moves_kv:
            move.drop()
            return None
        try:
            usage = await self._exchange(worker, outgoing, call)
        except (RequestError, WorkerError) as error:
            is_refusal = isinstance(error, RequestError) and error.fault is Fault.INVALID
            may_be_the_move = is_refusal or (
                isinstance(error, WorkerError) and error.kind is FailureKind.BROKEN
            )
            if not (may_be_the_move and worker.is_sound) or (self._buffer and self._buffer.unseen is None):
                raise
            if self._buffer:
                self._buffer.rewind()
            move.drop()
            return None
        move.conclude(usage)
        return usage

    async def _ask_for_whole_reply(
        self, worker: Worker, streamed: WorkerRequest, buffer: StreamBuffer, first: WorkerUsage
    ) -> WorkerUsage:
        """The worker's stream parser let nothing through, so use its parser of whole replies."""
        self._ctx.note_repair("swallowed_reply")
        outgoing = msgspec.structs.replace(streamed, whole_reply=True)
        usage = await self._exchange(worker, outgoing, await self._write(worker, outgoing))
        conversation = self._prepared.conversation
        events = as_events(
            self.body, continues_text=bool(conversation and conversation.continue_final_message)
        )
        if was_swallowed(outgoing.request, events, usage):
            raise RequestError(
                f"The model wrote {usage.completion_tokens} tokens, but the worker's parser let none of it "
                "through. The worker's --tool-call-parser or --reasoning-parser does not fit this model.",
                Fault.WORKER_FAILED,
            )
        buffer.rewind()
        buffer.add(events)
        usage.prompt_tokens_details = first.prompt_tokens_details  # the second run hit what the first left
        return usage

    async def _exchange(self, worker: Worker, outgoing: WorkerRequest, call: WorkerCall) -> WorkerUsage:
        on_events = self._on_events if self._buffer and not outgoing.whole_reply else None
        self._stray_mark = StrayMark(mark) if (mark := worker.engine.stray_mark) else None
        exchange = self._pool.exchange(worker, outgoing.request.choice_count, on_events)
        self._tokens_per_event, was_refused = call.tokens_per_event, False
        try:
            usage = await exchange.run_and_judge(call, outgoing.prompt, wants_ids=wants_ids(outgoing.request))
        except (RequestError, WorkerError) as error:
            was_refused = isinstance(error, RequestError) or error.kind in _REFUSALS
            raise
        finally:
            self._finished_count = exchange.finished_count
            self._was_taken |= exchange.was_sent and not was_refused
        self.body = exchange.body
        return usage

    def _on_events(self, events: Events) -> None:
        if not self._event_count:
            self._first_event_s = time.monotonic()
            self._pool.first_token(self._lease)
            self._ctx.note_first_token()
        self._event_count += len(events)
        assert self._buffer is not None
        self._buffer.add(self._stray_mark.remove_from(events) if self._stray_mark else events)
