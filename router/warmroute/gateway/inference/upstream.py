"""Generating on an upstream model: the conversation's own endpoint first, and then the others."""

import asyncio
import time

import msgspec

from warmroute.api.truncation import with_fewer_turns
from warmroute.errors import Fault, LongWaitError, RequestError
from warmroute.fleet.client.failures import FailureKind, WorkerError
from warmroute.fleet.engines.openai.engine import Sender
from warmroute.fleet.engines.openai.remedies import Remedy, cap_of, ran_out_of_tokens, remedies_for
from warmroute.fleet.engines.openai.reply import cut_reply
from warmroute.fleet.engines.openai.request import CACHE_FIELDS, single_prompts
from warmroute.fleet.reply_reader import Events, as_events, is_possible
from warmroute.fleet.upstream import Upstream
from warmroute.fleet.upstream_reader import UpstreamReader
from warmroute.gateway.context import RequestContext
from warmroute.gateway.inference.continuation import Received
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.generation import Generation
from warmroute.gateway.inference.swallowed import was_swallowed
from warmroute.gateway.models.affinity import conversation_key
from warmroute.gateway.models.upstream_pool import UpstreamPool
from warmroute.reply import Usage, WorkerUsage
from warmroute.request import Conversation, Request, WorkerRoute
from warmroute.tenants.access import Tenant

_MAX_RESENDS = 8  # most providers name only one refused field at a time
_TOKENS_PER_S = 50  # what a hosted model is taken to write while we wait for its whole reply
# The time limits if first_token_timeout_s is not set. They are long, since a reasoning model may think in
# silence for minutes, and a whole reply shows no token until it ends. The longest is for the last endpoint of
# a model without a fallback, where giving up gains nothing unless it hangs.
_FIRST_TOKEN_S, _WHOLE_REPLY_S, _LAST_RESORT_S = 300.0, 600.0, 1800.0


class ForwardedRequest:
    """A request that is ready for an upstream: written as text, since its tokenizer is not known."""

    def __init__(self, pool: UpstreamPool, request: Request, tenant: Tenant) -> None:
        self.pool = pool
        self.request = request
        self.worker_model = pool.model_name
        self.reply_cap = request.max_tokens, False  # as `RenderedRequest.reply_cap`
        self.conversation_key = conversation_key(request, tenant.name)
        salted = msgspec.structs.replace(request, cache_salt=tenant.salt(request.cache_salt))
        self.prompts = single_prompts(salted)  # each is one request to an endpoint
        self._sender = Sender(tenant.name, tenant.cache_scope)
        self.bodies = [pool.engine.write(prompt, self._sender) for prompt in self.prompts]
        self.billed_tokens = sum(body.estimated_tokens for body in self.bodies)  # until the endpoint counts

    def lower_cap(self, max_tokens: int) -> None:
        for request in (self.request, *self.prompts):
            request.max_tokens = max_tokens
        self.reply_cap = max_tokens, False
        self.bodies = [self.pool.engine.write(prompt, self._sender) for prompt in self.prompts]


class UpstreamGeneration(Generation[Upstream]):
    _server_word = "upstream"

    def __init__(
        self, ctx: RequestContext, prepared: ForwardedRequest, position: int, delivery: Delivery | None
    ) -> None:
        super().__init__(ctx, position, delivery)
        self._pool = prepared.pool
        self._request, self._sent = prepared.prompts[position], prepared.bodies[position]
        self._conversation_key = prepared.conversation_key
        # Changes that answer the endpoint's refusals. The engine remembers them if the reply then succeeds.
        self._remedies: list[Remedy] = []
        self._has_noted_repairs = position > 0  # all prompts of a request have the same repairs
        self._hides_cached_tokens = False

    async def run(self) -> Usage:
        usage = await super().run()
        if not self._hides_cached_tokens:
            return usage
        assert self._ctx.bill is not None
        self._ctx.bill.hides_cached_tokens = True
        return msgspec.structs.replace(usage, cached_tokens=None)

    async def _choose(self) -> tuple[str, Upstream]:
        sender, endpoints = self._sent.sender, self._pool.in_order(self._conversation_key)
        if left := [
            each for each in endpoints if each.url not in self._failures and not each.limited_for_s(sender)
        ]:
            endpoint = min(left, key=lambda each: each.seems_hung(sender))
            if self._ctx.has_fallback and endpoint.seems_hung(sender):
                raise LongWaitError(f"The upstream of {self._pool.name} has lately sent no token in time.")
            self._ctx.note_worker(endpoint.url)
            return endpoint.url, endpoint
        waits_s = [wait_s for each in endpoints if (wait_s := each.limited_for_s(sender))]
        if waits_s or self._has_failed_as(FailureKind.BUSY):
            message = f"The upstream of {self._pool.name} is full, or limits our rate."
            raise RequestError(message, Fault.OVERLOADED, retry_after_s=min(waits_s, default=1))
        if self._has_failed_as(FailureKind.NO_CREDIT):
            raise self._failed("The router's operator has to add credit there.", Fault.NO_CREDIT)
        raise self._none_left()

    async def _ask(self, endpoint: Upstream) -> WorkerUsage:
        resend_count = 0
        while True:
            try:
                usage = await self._send(endpoint)
                break
            except RequestError as error:
                if self.output_tokens or error.fault not in (Fault.INVALID, Fault.CONTEXT_OVERFLOW):
                    raise
                if resend_count < _MAX_RESENDS and self._rewrite_for(error):
                    resend_count += 1
                elif ran_out_of_tokens(error) and self._request.route is WorkerRoute.CHAT:
                    self._deliver_cut_reply()
                    self._ctx.note_repair("estimated_usage")
                    return WorkerUsage(self._sent.estimated_tokens, cap_of(self._sent.fields))
                else:
                    raise
        if self._remedies:
            self._pool.engine.remember(self._sent.sender, self._remedies)
        return usage

    def _rewrite_for(self, refusal: RequestError) -> bool:
        """Returns False if no change is left that might get the request accepted."""
        refused = self._sent
        remedies = [each for each in remedies_for(refusal, refused.fields) if each not in self._remedies]
        if remedies:
            self._remedies += remedies
        elif refusal.fault is not Fault.CONTEXT_OVERFLOW or not self._drop_old_turns():
            return False
        self._sent = self._pool.engine.write(self._request, refused.sender, self._remedies)
        return self._sent.content != refused.content

    def _drop_old_turns(self) -> bool:
        asked = self._request.input
        if not (
            isinstance(asked, Conversation) and asked.drops_old_turns and (shorter := with_fewer_turns(asked))
        ):
            return False
        self._request = msgspec.structs.replace(self._request, input=shorter)
        self._ctx.note_repair("skipped_old_turns")
        return True

    async def _send(self, endpoint: Upstream) -> WorkerUsage:
        def on_events(events: Events) -> None:
            self._ctx.note_first_token()
            self.output_tokens = reply.normalizer.estimated_tokens
            (held.extend if may_pass_cap else self._deliver)(events)

        sent, cap, started_s = self._sent, self._request.max_tokens, time.monotonic()
        # Some endpoints refuse a very small cap, and were sent a larger one. Their reply is held and checked.
        may_pass_cap = cap is not None and (cap_of(sent.fields) or 0) > cap
        held: Events = []
        reply = UpstreamReader(sent, on_events if self._buffer else None)
        self.charged_prompt_tokens = sent.estimated_tokens
        try:
            await endpoint.run(self._pool.session, sent, reply, self._first_token_timeout_s())
        except WorkerError:
            if not (self._buffer and self._buffer.has_reached_client):
                self.charged_prompt_tokens = self.output_tokens = 0
            raise
        except RequestError:
            if not self.output_tokens:
                self.charged_prompt_tokens = 0
            raise
        except asyncio.CancelledError:
            if "stream" not in sent.fields and self._request.route.generates:
                written_tokens = int((time.monotonic() - started_s) * _TOKENS_PER_S)
                self.output_tokens = min(written_tokens, cap or written_tokens) * self._request.choice_count
            raise
        self.body, usage = reply.body, self._usage_of(reply)
        if may_pass_cap and cap and (usage.completion_tokens or 0) > cap * self._request.choice_count:
            self._deliver_cut_reply()
        else:
            self._deliver(held)
            self._check_not_swallowed(usage)
        return usage

    def _first_token_timeout_s(self) -> float:
        if timeout_s := self._pool.settings.first_token_timeout_s:
            return timeout_s
        if not self._ctx.has_fallback and len(self._failures) + 1 == len(self._pool.endpoints):
            return _LAST_RESORT_S
        return _FIRST_TOKEN_S if "stream" in self._sent.fields else _WHOLE_REPLY_S

    def _usage_of(self, reply: UpstreamReader) -> WorkerUsage:
        sent, read = self._sent, reply.normalizer
        if read.cache_field is not None:
            self._pool.engine.cache_field = read.cache_field
        # In a cache that tenants share, the count would tell one of them what another has sent.
        key_fields = CACHE_FIELDS if read.cache_field is None else [read.cache_field]
        self._hides_cached_tokens = bool(sent.sender.cache_scope) and sent.fields.keys().isdisjoint(
            key_fields
        )
        usage = read.usage if read.usage and is_possible(read.usage) else WorkerUsage(0)
        if not usage.prompt_tokens or (read.estimated_tokens and not usage.completion_tokens):
            self._ctx.note_repair("estimated_usage")
            usage.prompt_tokens = usage.prompt_tokens or sent.estimated_tokens
            usage.completion_tokens = usage.completion_tokens or read.estimated_tokens
        return usage

    def _deliver(self, events: Events) -> None:
        if not self._has_noted_repairs:  # a stream's headers go out with its first event
            self._has_noted_repairs = True
            self._ctx.note_repair(*self._sent.repairs)
        if self._buffer and events:
            self._buffer.add(events)

    def _deliver_cut_reply(self) -> None:
        self.body = cut_reply(self._request.choice_count)
        self._deliver(as_events(self.body))

    def _continue_from(self, received: Received, error: WorkerError) -> str:
        return "an upstream's tokens are not known"

    async def _note_success(self, endpoint: Upstream, usage: Usage) -> None:
        if usage.cached_tokens is not None:
            self._ctx.record.cached_tokens = (self._ctx.record.cached_tokens or 0) + usage.cached_tokens

    def _check_not_swallowed(self, usage: WorkerUsage) -> None:
        """An empty reply is right if hidden reasoning used up the cap, or a stop string came first."""
        buffer, request = self._buffer, self._request
        if not (buffer and buffer.unseen) or buffer.finish_reason != "stop" or request.options.get("stop"):
            return
        if was_swallowed(request, buffer.unseen, usage):
            message = f"The upstream counts {usage.completion_tokens} tokens, and sent none of them."
            raise RequestError(message, Fault.WORKER_FAILED)
