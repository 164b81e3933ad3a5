"""One prompt on one worker. Whatever happens, the lease is released here, and the worker judged."""

from collections.abc import Callable

import msgspec

from warmroute.errors import RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.call import Ask
from warmroute.fleet.exchange import Events
from warmroute.fleet.worker import Worker
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.inference.prepared import PreparedRequest
from warmroute.gateway.inference.stream_buffer import StreamBuffer
from warmroute.gateway.inference.swallowed import as_events, lost_reply, was_swallowed
from warmroute.reply import WorkerUsage
from warmroute.request import Prompt, PromptMode
from warmroute.routing.scheduler import Lease

_REFUSALS = (FailureKind.UNREACHABLE, FailureKind.BUSY, FailureKind.OTHER_VERSION)


class Attempt:
    """Without a stream buffer the worker is asked for a whole reply, which is left in `body`."""

    def __init__(
        self, visit: RequestContext, order: PreparedRequest, lease: Lease, passage: StreamBuffer | None
    ) -> None:
        self.lease = lease
        self.body = b""
        self.event_count = 0
        self.has_reached_worker = False  # it was sent and not refused, so the worker may have done the work
        self.failure: WorkerError | None = None
        self._visit = visit
        self._order = order
        self._pool = order.pool
        self._buffer = passage

    @property
    def has_run(self) -> bool:
        return bool(self.event_count or self.body)

    @property
    def output_tokens(self) -> int:
        """As far as events tell, for a reply whose usage never came."""
        return self.event_count

    async def run(self, prompt: Prompt, generated_tokens: int, request_id: str) -> WorkerUsage:
        """`generated_tokens` of the prompt are the reply so far, from a worker that failed."""
        usage = None
        try:
            worker = self._pool.worker_of(self.lease)
            ask = self._order.ask(prompt, worker.model_name, generated_tokens, request_id)
            ask.rank, ask.priority = self.lease.target.rank, self.lease.job.priority
            ask.trace_headers = self._visit.trace_headers
            usage, self.body = await self._exchange(worker, ask, self._on_events if self._buffer else None)
            if self._buffer and (unseen := self._buffer.unseen) and was_swallowed(ask.request, unseen, usage):
                usage = await self._ask_for_it_whole(worker, ask, self._buffer, usage)
            return usage
        finally:
            self._pool.release(
                self.lease,
                ran=self.has_run,
                output_tokens=(usage and usage.completion_tokens) or 0,
                cached_tokens=usage.cached_tokens if usage and self._order.reads_cache else None,
            )

    def note_served_elsewhere(self) -> None:
        """Another worker has answered, so this one's failure was its own and not the request's."""
        worker, failure = self._pool.fleet.workers.get(self.lease.target.worker), self.failure
        if worker and failure and failure.kind in (FailureKind.BROKEN, FailureKind.UNREACHABLE):
            worker.note_served_elsewhere(failure.judgement)

    async def _ask_for_it_whole(
        self, worker: Worker, ask: Ask, buffer: StreamBuffer, first: WorkerUsage
    ) -> WorkerUsage:
        self._visit.note_repair("swallowed_reply")
        request = msgspec.structs.replace(ask.request, unstreamable=True)
        usage, body = await self._exchange(
            worker, msgspec.structs.replace(ask, request=request, kv_move=None), None
        )
        events = as_events(body)
        if was_swallowed(request, events, usage):
            raise lost_reply(usage)
        buffer.rewind()
        buffer.add(events)
        usage.prompt_tokens_details = (
            first.prompt_tokens_details
        )  # the second run hit what the first computed
        return usage

    async def _exchange(
        self, worker: Worker, ask: Ask, on_events: Callable[[Events], None] | None
    ) -> tuple[WorkerUsage, bytes]:
        call, prompt = worker.engine.write(ask), ask.prompt
        exchange = self._pool.exchange(worker, ask.request.choice_count, on_events)
        self.has_reached_worker = True
        try:
            usage = await exchange.run(call.path, call.headers, call.body)
            if prompt.mode is PromptMode.IDS and usage.prompt_tokens != len(prompt.ids):
                reason = f"executed {usage.prompt_tokens} prompt tokens where it was sent {len(prompt.ids)}"
                raise WorkerError(FailureKind.WRONG_PROMPT, reason)
        except RequestError:
            self.has_reached_worker = self.has_run
            raise
        except WorkerError as error:
            self.has_reached_worker = self.has_run or error.kind not in _REFUSALS
            self.failure, error.judgement = error, worker.judgement_count
            if error.kind in (FailureKind.OTHER_VERSION, FailureKind.WRONG_PROMPT):
                worker.note_mismatch(f"it {error.reason}")
            elif not exchange.was_aborted:
                worker.note_failure(error.reason)
            raise
        worker.note_success()
        return usage, exchange.body

    def _on_events(self, events: Events) -> None:
        if not self.event_count:
            self._pool.first_token(self.lease)
            self._visit.note_first_token()
        self.event_count += len(events)
        assert self._buffer is not None
        self._buffer.add(events)
