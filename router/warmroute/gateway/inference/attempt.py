"""One prompt on one worker. Whatever happens, the lease is released here, and the worker judged."""

from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.exchange import Events
from warmroute.fleet.worker import Worker
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.inference.prepared import PreparedRequest
from warmroute.gateway.inference.stream_buffer import StreamBuffer
from warmroute.reply import WorkerUsage
from warmroute.request import Prompt, PromptMode
from warmroute.routing.scheduler import Lease


class Attempt:
    """Without a passage the worker is asked for a whole reply, which is left in `body`."""

    def __init__(
        self, visit: RequestContext, order: PreparedRequest, lease: Lease, passage: StreamBuffer | None
    ) -> None:
        self.lease = lease
        self.body = b""
        self.event_count = 0
        self._visit = visit
        self._order = order
        self._passage = passage

    @property
    def has_run(self) -> bool:
        return bool(self.event_count or self.body)

    async def run(self, prompt: Prompt, generated_tokens: int, request_id: str) -> WorkerUsage:
        """`generated_tokens` of the prompt are the reply so far, from a worker that failed."""
        pool, usage = self._order.pool, None
        try:
            worker = pool.fleet.workers.get(self.lease.target.worker)
            if worker is None:
                raise WorkerError(FailureKind.UNREACHABLE, "has left the fleet")
            body = self._order.worker_body(prompt, worker.model_name, generated_tokens)
            usage = await self._exchange(worker, prompt, self._headers(request_id), body)
            return usage
        finally:
            pool.release(
                self.lease,
                ran=self.has_run,
                output_tokens=(usage and usage.completion_tokens) or 0,
                cached_tokens=usage.cached_tokens if usage and self._order.reads_cache else None,
            )

    async def _exchange(
        self, worker: Worker, prompt: Prompt, headers: dict[str, str], body: list[bytes]
    ) -> WorkerUsage:
        request = self._order.request
        exchange = self._order.pool.exchange(
            worker, request.choice_count, self._on_events if self._passage else None
        )
        try:
            usage = await exchange.run(request.route, headers, body)
            if prompt.mode is PromptMode.IDS and usage.prompt_tokens != len(prompt.ids):
                reason = f"executed {usage.prompt_tokens} prompt tokens where it was sent {len(prompt.ids)}"
                raise WorkerError(FailureKind.WRONG_PROMPT, reason)
        except WorkerError as error:
            error.judgement = worker.judgement_count
            if error.kind in (FailureKind.OTHER_VERSION, FailureKind.WRONG_PROMPT):
                worker.note_mismatch(f"it {error.reason}")
            elif not exchange.was_aborted:
                worker.note_failure(error.reason)
            raise
        worker.note_success()
        self.body = exchange.body
        return usage

    def _headers(self, request_id: str) -> dict[str, str]:
        headers = {
            "x-request-id": request_id,
            "x-warmroute-render-version": self._order.pool.renderer.render_version,
            **self._visit.trace_headers,
        }
        if self.lease.target.rank is not None:
            headers["x-data-parallel-rank"] = str(self.lease.target.rank)
        return headers

    def _on_events(self, events: Events) -> None:
        if not self.event_count:
            self._order.pool.first_token(self.lease)
            self._visit.note_first_token()
        self.event_count += len(events)
        assert self._passage is not None
        self._passage.add(events)
