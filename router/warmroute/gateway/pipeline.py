"""The life of a request for tokens, the same in every dialect: admit, prepare, generate, store, settle."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

import msgspec
from aiohttp import web

from warmroute.api.dialect import Call, ReplyContext
from warmroute.api.openai import unstreamed
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.http.streaming import send_whole
from warmroute.gateway.inference.delivery import Delivery, OpenStream
from warmroute.gateway.inference.generation import Generation, run_together
from warmroute.gateway.inference.prepared import PreparedRequest, prepare_for
from warmroute.gateway.state import Gateway
from warmroute.gateway.storing import store_reply
from warmroute.reply import Usage
from warmroute.request import Request
from warmroute.tenants.billing import Bill

_Call = TypeVar("_Call", bound=Call)


class Result(msgspec.Struct, Generic[_Call]):
    """A request that has ended, and what its client has yet to be sent."""

    call: _Call
    last_bytes: bytes  # a whole reply, or a stream's end, which may tell of a failure
    delivery: Delivery | None = None


async def answer(
    gateway: Gateway,
    visit: RequestContext,
    parse: Callable[[], _Call],
    keep: Callable[[_Call], Awaitable[None]] | None = None,
) -> web.StreamResponse:
    """`run` and `send` in one. `keep` gets the finished call before the client has the reply's end."""
    result = await run(gateway, visit, parse)
    if keep and visit.record.outcome == "ok":
        await keep(result.call)
    return await send(gateway, visit, result)


async def send(gateway: Gateway, visit: RequestContext, result: Result[_Call]) -> web.StreamResponse:
    if result.delivery:
        return await result.delivery.send(result.last_bytes)
    return await send_whole(visit, result.last_bytes, gateway.settings.server.client_timeout_s)


@contextlib.contextmanager
def admitted(gateway: Gateway, visit: RequestContext, *, counting: bool = False) -> Iterator[Bill]:
    """Admits the request, and settles its bill however it ends. Enter it before the body is read."""
    if visit.bill is not None:  # the handler has done so
        yield visit.bill
        return
    visit.bill = bill = gateway.admit(visit, counting=counting)
    try:
        yield bill
    except (asyncio.CancelledError, ConnectionError):
        visit.note_hang_up()
        raise
    except Exception as exception:
        raise visit.note_failure(exception) from None
    finally:
        bill.reached_tokens = visit.record.charged_prompt_tokens
        bill.settle()


async def run(
    gateway: Gateway, visit: RequestContext, parse: Callable[[], _Call], open_stream: OpenStream | None = None
) -> Result[_Call]:
    """Raises RequestError if it fails before the client has a status. A stream goes to `open_stream`."""
    with admitted(gateway, visit):
        prepare = partial(_prepare, gateway, visit, parse)
        call, order = await gateway.lanes.run(visit.work_bytes, prepare, visit.opening)
        context = _reply_context(visit, order)
        if order.request.unstreamable:
            usage, bodies = await generate(gateway, visit, order, None)
            merge = partial(unstreamed.merge, bodies, context, usage)
            return Result(call, await gateway.lanes.run(sum(map(len, bodies)), merge))
        delivery = Delivery(visit, call, context, gateway.settings.server, open_stream)
        try:
            usage, _ = await generate(gateway, visit, order, delivery)
            last_bytes = delivery.finish(usage)
            await store_reply(gateway, visit, call)
        except Exception as exception:
            if not delivery.has_begun:
                raise
            last_bytes = delivery.fail(visit.note_failure(exception))
        finally:
            delivery.close()
        return Result(call, last_bytes, delivery)


def _prepare(
    gateway: Gateway, visit: RequestContext, parse: Callable[[], _Call]
) -> tuple[_Call, PreparedRequest]:
    """It awaits nothing, so that a big request can run in a thread."""
    call = parse()
    order = render(gateway, visit, call.request, must_fit=True)
    order.check_fit()
    order.hash_blocks()
    return call, order


def render(
    gateway: Gateway, visit: RequestContext, request: Request, *, must_fit: bool = False
) -> PreparedRequest:
    started_s = visit.now_s()
    request.repairs += visit.body_repairs
    order = prepare_for(
        *gateway.catalog.find(request.model, visit.tenant), request, visit.tenant, must_fit=must_fit
    )
    pool, prompt = order.pool, order.prompts[0]
    visit.note_model(pool.name, order.adapter, prompt.mode, request.repairs + prompt.repairs)
    visit.note_rendering(pool.renderer.render_version, order.billed_tokens, visit.now_s() - started_s)
    return order


async def generate(
    gateway: Gateway, visit: RequestContext, order: PreparedRequest, delivery: Delivery | None
) -> tuple[Usage, list[bytes]]:
    """Run every prompt, within the tenant's quota. Without a delivery the workers' bodies come back."""
    generations = [Generation(visit, order, position, delivery) for position in range(len(order.prompts))]
    with admitted(gateway, visit) as bill:
        bill.charge_prompt(order.billed_tokens)
        try:
            work = generations[0].run() if len(generations) == 1 else run_together(generations)
            usage = await gateway.drain.within(work)
        finally:
            visit.note_work(
                sum(generation.charged_prompt_tokens for generation in generations),
                sum(generation.output_tokens for generation in generations),
            )
        visit.note_usage(usage)
    return usage, [generation.body for generation in generations]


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
