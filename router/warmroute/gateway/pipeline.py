"""The life of a request for tokens, the same in every dialect."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiohttp import web

from warmroute.api.dialect import Call, ReplyContext
from warmroute.api.openai import unstreamed
from warmroute.errors import RequestError
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.http.streaming import send_whole
from warmroute.gateway.inference.delivery import Delivery
from warmroute.gateway.inference.generation import Generation
from warmroute.gateway.inference.prepared import PreparedRequest, prepare_request
from warmroute.gateway.state import Gateway
from warmroute.reply import Usage
from warmroute.request import Request

_Call = TypeVar("_Call", bound=Call)

_PROMPTS_AT_ONCE = 32  # of one request's list, so that it cannot fill the queue by itself


async def answer(
    gateway: Gateway,
    visit: RequestContext,
    parse: Callable[[], _Call],
    keep: Callable[[_Call], Awaitable[None]] | None = None,
) -> web.StreamResponse:
    """`keep` stores the finished reply, before the client can ask for it."""

    def prepare() -> tuple[_Call, PreparedRequest]:
        call = parse()
        order = render(gateway, visit, call.request)
        order.check_fit()
        order.hash_blocks()
        return call, order

    call, order = await gateway.lanes.run(visit.work_bytes, prepare, visit.opening)
    context, settings = _reply_context(visit, order), gateway.settings.server
    if order.request.unstreamable:
        usage, bodies = await generate(gateway, visit, order, None)
        body = await gateway.lanes.run(
            sum(map(len, bodies)), lambda: unstreamed.merge(bodies, context, usage)
        )
        return await send_whole(visit, body, settings.client_timeout_s)
    delivery = Delivery(visit, call, context, settings)
    try:
        usage, _ = await generate(gateway, visit, order, delivery)
        last_bytes = delivery.finish(usage)
        if keep:
            await keep(call)
    except Exception as exception:
        if not delivery.has_begun:
            raise
        last_bytes = delivery.fail(visit.note_failure(exception))
    finally:
        delivery.close()
    return await delivery.send(last_bytes)


def render(gateway: Gateway, visit: RequestContext, request: Request) -> PreparedRequest:
    started_s = visit.now_s()
    request.repairs += visit.body_repairs
    order = prepare_request(request, visit.tenant, gateway.catalog)
    record, mode = visit.record, order.prompts[0].mode
    record.render_s = visit.now_s() - started_s
    record.model, record.prompt_mode, record.prompt_tokens = order.pool.name, mode.value, order.billed_tokens
    record.repairs = Counter(repairs) if (repairs := request.repairs + order.prompts[0].repairs) else {}
    visit.reply_headers["x-warmroute-prompt-mode"] = mode.value
    visit.reply_headers["x-warmroute-render-version"] = order.pool.renderer.render_version
    return order


async def generate(
    gateway: Gateway, visit: RequestContext, order: PreparedRequest, delivery: Delivery | None
) -> tuple[Usage, list[bytes]]:
    """Run every prompt, within the tenant's quota. Without a delivery the workers' bodies come back."""
    generations = [Generation(visit, order, position, delivery) for position in range(len(order.prompts))]
    ticket = gateway.quotas.admit(order.tenant, order.billed_tokens, visit.now_s())
    gateway.replication.changed()
    try:
        work = generations[0].run() if len(generations) == 1 else _run_together(generations)
        usage = await gateway.drain.within(work)
        visit.record.prompt_tokens = usage.prompt_tokens
        return usage, [generation.body for generation in generations]
    finally:
        visit.record.completion_tokens = sum(generation.output_tokens for generation in generations)
        ran = any(generation.has_run for generation in generations)
        unforeseen_tokens = visit.record.prompt_tokens - order.billed_tokens  # only a worker can count media
        ticket.close(visit.record.completion_tokens + unforeseen_tokens, visit.now_s(), ran=ran)
        gateway.replication.changed()


async def _run_together(generations: list[Generation]) -> Usage:
    waiting, usages = iter(generations), []

    async def run_some() -> None:
        for generation in waiting:
            usages.append(await generation.run())

    try:
        async with asyncio.TaskGroup() as group:
            for _ in generations[:_PROMPTS_AT_ONCE]:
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


def _reply_context(visit: RequestContext, order: PreparedRequest) -> ReplyContext:
    max_tokens, context_limited = order.token_cap(order.prompts[0])
    return ReplyContext(
        request_id=visit.reply_id,
        model=order.request.model or order.pool.name,
        worker_model=order.adapter or order.pool.name,
        created_s=int(visit.record.started_unix_s),
        prompt_tokens=order.billed_tokens,
        prompt_count=len(order.prompts),
        max_tokens=max_tokens,
        context_limited=context_limited,
    )
