"""A request's way to an upstream model: its conversation's endpoint, and another if that one fails."""

import msgspec

from warmroute.errors import Fault, RequestError, without_frames
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.openai import Body, single_prompts
from warmroute.fleet.reply_reader import Events, is_possible
from warmroute.fleet.upstream import Upstream
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.stream_buffer import StreamBuffer
from warmroute.gateway.inference.swallowed import was_swallowed
from warmroute.gateway.models.affinity import conversation_key
from warmroute.gateway.models.upstream_pool import UpstreamPool
from warmroute.reply import Usage, WorkerUsage
from warmroute.request import Request
from warmroute.tenants.access import Tenant

_BYTES_PER_TOKEN = 4
_MAX_BROKEN_ENDPOINTS = 2  # a request that two fail on may be what breaks them


class ForwardedRequest(msgspec.Struct, kw_only=True):
    request: Request
    pool: UpstreamPool
    conversation_key: int
    prompts: list[Request]  # each is one request to an endpoint
    bodies: list[Body]

    @property
    def billed_tokens(self) -> int:
        """An estimate, for quotas, until the endpoint tells."""
        return sum(map(_estimated_tokens, self.bodies))


def prepare_forwarding(pool: UpstreamPool, request: Request, tenant: Tenant) -> ForwardedRequest:
    prompts = single_prompts(request)
    return ForwardedRequest(
        request=request,
        pool=pool,
        conversation_key=conversation_key(request, tenant.name),
        prompts=prompts,
        bodies=[pool.engine.write(prompt) for prompt in prompts],
    )


class Forwarding:
    """As `Generation` is for workers. A stream that breaks cannot go on, since its tokens are not known."""

    def __init__(
        self, ctx: RequestContext, prepared: ForwardedRequest, position: int, delivery: Delivery | None
    ) -> None:
        self.body = b""
        self.output_tokens = self.charged_prompt_tokens = 0
        self._ctx = ctx
        self._prepared = prepared
        self._request, self._sent = prepared.prompts[position], prepared.bodies[position]
        self._buffer = StreamBuffer(delivery, prepared, position) if delivery else None
        self._failures: dict[str, WorkerError] = {}

    async def run(self) -> Usage:
        for endpoint in self._prepared.pool.in_order(self._prepared.conversation_key):
            if endpoint.limited_for_s():
                continue
            self._ctx.note_endpoint(endpoint.url)
            try:
                return self._conclude(await self._ask(endpoint))
            except WorkerError as error:
                self._recover(endpoint.url, error)
        raise self._why_no_endpoint()

    async def _ask(self, endpoint: Upstream) -> WorkerUsage | None:
        pool, on_events = self._prepared.pool, self._on_events if self._buffer else None
        while True:
            self.charged_prompt_tokens = _estimated_tokens(self._sent)
            try:
                reply = await endpoint.run(pool.session, self._request, self._sent.content, on_events)
                self.body = reply.body
                return reply.usage if reply.usage and is_possible(reply.usage) else None
            except (RequestError, WorkerError) as error:
                if self.output_tokens:
                    raise
                self.charged_prompt_tokens = 0
                if isinstance(error, WorkerError) or not pool.engine.gives_up_field(self._sent, error):
                    raise
                self._sent = pool.engine.write(self._request)

    def _on_events(self, events: Events) -> None:
        self._ctx.note_first_token()
        self.output_tokens += len(events)
        assert self._buffer is not None
        self._buffer.add(events)

    def _recover(self, url: str, error: WorkerError) -> None:
        self._failures[url] = without_frames(error)
        self._ctx.note_worker_failure(url, error.kind.value, error.reason)
        if self._buffer and self._buffer.rewind():
            raise self._failed("An upstream's stream cannot go on elsewhere.")
        self.output_tokens = self.charged_prompt_tokens = 0
        if sum(each.kind is FailureKind.BROKEN for each in self._failures.values()) >= _MAX_BROKEN_ENDPOINTS:
            raise self._failed("It is not tried on more, in case it is what breaks them.")

    def _conclude(self, usage: WorkerUsage | None) -> Usage:
        if self._buffer:
            if usage and self._is_empty_by_mistake(self._buffer, usage):
                message = f"The upstream counts {usage.completion_tokens} tokens, and sent none of them."
                raise RequestError(message, Fault.WORKER_FAILED)
            self._buffer.flush()
        for kind in (*self._sent.repairs, *([] if usage else ["estimated_usage"])):
            self._ctx.note_repair(kind)
        if usage is None:
            return Usage(self.charged_prompt_tokens, self.output_tokens)
        self.charged_prompt_tokens, self.output_tokens = usage.prompt_tokens, usage.completion_tokens or 0
        details = usage.completion_tokens_details
        if usage.cached_tokens is not None:
            self._ctx.note_upstream_hit(usage.cached_tokens)
        return Usage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=self.output_tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=details.reasoning_tokens if details else None,
            system_fingerprint=usage.system_fingerprint,
        )

    def _is_empty_by_mistake(self, buffer: StreamBuffer, usage: WorkerUsage) -> bool:
        """A hosted model may think unseen until it is cut, and names no stop string that it met."""
        if not buffer.unseen or buffer.finish_reason != "stop" or self._request.options.get("stop"):
            return False
        return was_swallowed(self._request, buffer.unseen, usage)

    def _why_no_endpoint(self) -> RequestError:
        pool, kinds = self._prepared.pool, {error.kind for error in self._failures.values()}
        waits_s = [wait_s for each in pool.endpoints.values() if (wait_s := each.limited_for_s())]
        if waits_s or FailureKind.BUSY in kinds:
            message = f"The upstream of {pool.name} is full, or limits our rate."
            return RequestError(message, Fault.OVERLOADED, retry_after_s=min(waits_s, default=1))
        fault = Fault.WORKER_FAILED if FailureKind.BROKEN in kinds else Fault.UNAVAILABLE
        return self._failed("No other upstream can take the request.", fault)

    def _failed(self, consequence: str, fault: Fault = Fault.WORKER_FAILED) -> RequestError:
        causes = " ".join(f"Upstream {url} failed: {error.reason}." for url, error in self._failures.items())
        return RequestError(f"{causes} {consequence}", fault)


def _estimated_tokens(body: Body) -> int:
    return len(body.content) // _BYTES_PER_TOKEN
