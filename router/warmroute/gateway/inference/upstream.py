"""Generating on an upstream model: the conversation's own endpoint first, and then the others."""

from warmroute.errors import Fault, RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.openai import Body, single_prompts
from warmroute.fleet.reply_reader import Events, is_possible
from warmroute.fleet.upstream import Upstream
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.continuation import Received
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.generation import Generation
from warmroute.gateway.inference.swallowed import was_swallowed
from warmroute.gateway.models.affinity import conversation_key
from warmroute.gateway.models.upstream_pool import UpstreamPool
from warmroute.reply import Usage, WorkerUsage
from warmroute.request import Request

_BYTES_PER_TOKEN = 4


class ForwardedRequest:
    """A request that is ready for an upstream: written as text, since its tokenizer is not known."""

    def __init__(self, pool: UpstreamPool, request: Request, tenant_name: str) -> None:
        self.pool = pool
        self.request = request
        self.worker_model = pool.model_name
        self.reply_cap = request.max_tokens, False  # as `RenderedRequest.reply_cap`
        self.conversation_key = conversation_key(request, tenant_name)
        self.prompts = single_prompts(request)  # each is one request to an endpoint
        self.bodies = [pool.engine.write(prompt) for prompt in self.prompts]
        self.billed_tokens = sum(map(_estimated_tokens, self.bodies))  # until the endpoint has counted

    def lower_cap(self, max_tokens: int) -> None:
        for request in (self.request, *self.prompts):
            request.max_tokens = max_tokens
        self.reply_cap = max_tokens, False
        self.bodies = [self.pool.engine.write(prompt) for prompt in self.prompts]


class UpstreamGeneration(Generation[Upstream]):
    _server_word = "upstream"

    def __init__(
        self, ctx: RequestContext, prepared: ForwardedRequest, position: int, delivery: Delivery | None
    ) -> None:
        super().__init__(ctx, position, delivery)
        self._pool = prepared.pool
        self._request, self._sent = prepared.prompts[position], prepared.bodies[position]
        self._conversation_key = prepared.conversation_key

    async def _choose(self) -> tuple[str, Upstream]:
        for endpoint in self._pool.in_order(self._conversation_key):
            if endpoint.url not in self._failures and not endpoint.limited_for_s():
                self._ctx.note_worker(endpoint.url)
                return endpoint.url, endpoint
        waits_s = [wait_s for each in self._pool.endpoints.values() if (wait_s := each.limited_for_s())]
        if waits_s or self._has_failed_as(FailureKind.BUSY):
            message = f"The upstream of {self._pool.name} is full, or limits our rate."
            raise RequestError(message, Fault.OVERLOADED, retry_after_s=min(waits_s, default=1))
        raise self._none_left()

    async def _ask(self, endpoint: Upstream) -> WorkerUsage:
        pool, on_events = self._pool, self._on_events if self._buffer else None
        self.charged_prompt_tokens = _estimated_tokens(self._sent)
        try:
            reply = await endpoint.run(pool.session, self._request, self._sent.content, on_events)
        except WorkerError:
            if not (self._buffer and self._buffer.has_reached_client):
                self.charged_prompt_tokens = self.output_tokens = 0
            raise
        except RequestError as error:
            if self.output_tokens:
                raise
            self.charged_prompt_tokens = 0
            if not pool.engine.gives_up_field(self._sent, error):
                raise
            self._sent = pool.engine.write(self._request)
            return await self._ask(endpoint)
        self.body = reply.body
        for kind in self._sent.repairs:
            self._ctx.note_repair(kind)
        if reply.usage is None or not is_possible(reply.usage):
            self._ctx.note_repair("estimated_usage")
            return WorkerUsage(self.charged_prompt_tokens, self.output_tokens)
        self._check_not_swallowed(reply.usage)
        return reply.usage

    def _continue_from(self, received: Received, error: WorkerError) -> str:
        return "an upstream's tokens are not known"

    async def _note_success(self, endpoint: Upstream, usage: Usage) -> None:
        if usage.cached_tokens is not None:
            self._ctx.record.cached_tokens = (self._ctx.record.cached_tokens or 0) + usage.cached_tokens

    def _on_events(self, events: Events) -> None:
        self._ctx.note_first_token()
        self.output_tokens += len(events)
        assert self._buffer is not None
        self._buffer.add(events)

    def _check_not_swallowed(self, usage: WorkerUsage) -> None:
        """An empty reply is right if hidden reasoning used up the cap, or a stop string came first."""
        buffer, request = self._buffer, self._request
        if not (buffer and buffer.unseen) or buffer.finish_reason != "stop" or request.options.get("stop"):
            return
        if was_swallowed(request, buffer.unseen, usage):
            message = f"The upstream counts {usage.completion_tokens} tokens, and sent none of them."
            raise RequestError(message, Fault.WORKER_FAILED)


def _estimated_tokens(body: Body) -> int:
    return len(body.content) // _BYTES_PER_TOKEN
