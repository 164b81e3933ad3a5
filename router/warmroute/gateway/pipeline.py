"""The life of a request for tokens, the same in every dialect: admit, prepare, generate, store, settle."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Generic, TypeVar

import msgspec
from aiohttp import web

from warmroute.api.allowed_calls import check_whole
from warmroute.api.dialect import Call, ReplyContext
from warmroute.api.openai import unstreamed
from warmroute.errors import RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.http.streaming import send_whole
from warmroute.gateway.inference.delivery import Delivery, OpenStream
from warmroute.gateway.inference.generation import Generation, run_together
from warmroute.gateway.inference.prepared import PreparedRequest, prepare_for
from warmroute.gateway.inference.upstream import ForwardedRequest, Forwarding, prepare_forwarding
from warmroute.gateway.models.catalog import Choice, pool_of
from warmroute.gateway.models.fallback import ModelChain
from warmroute.gateway.models.upstream_pool import UpstreamPool
from warmroute.gateway.responses.store import store_reply
from warmroute.gateway.state import Gateway
from warmroute.reply import Usage
from warmroute.request import PromptMode, Request
from warmroute.tenants.billing import Bill

_Call = TypeVar("_Call", bound=Call)
Prepared = PreparedRequest | ForwardedRequest
_charged_tokens, _output_tokens = attrgetter("charged_prompt_tokens"), attrgetter("output_tokens")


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


def admitted(
    gateway: Gateway, visit: RequestContext, *, counting: bool = False
) -> contextlib.AbstractContextManager[Bill]:
    """Admits the request, and settles its bill however it ends. Enter it before the body is read."""
    if visit.bill is not None:  # the handler has done so
        return contextlib.nullcontext(visit.bill)
    return _billed(gateway, visit, counting)


@contextlib.contextmanager
def _billed(gateway: Gateway, visit: RequestContext, counting: bool) -> Iterator[Bill]:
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
        models = ModelChain(gateway.catalog, visit.tenant)
        while True:
            try:
                result = await _run_on_one_model(gateway, visit, parse, models, open_stream)
                break
            except RequestError as error:
                if gateway.drain.has_begun or not models.move_on(error):
                    raise _first_error(visit, models, error) from None
                visit.note_fallback(models.failures[-1][0].model.name, error)
        if visit.record.outcome == "ok":
            await _store(gateway, visit, result)
        return result


async def _run_on_one_model(
    gateway: Gateway,
    visit: RequestContext,
    parse: Callable[[], _Call],
    models: ModelChain,
    open_stream: OpenStream | None,
) -> Result[_Call]:
    call, order = await gateway.lanes.run(visit.work_bytes, partial(_prepare, visit, parse, models))
    context = _reply_context(visit, order, is_fallback=bool(models.failures))
    if order.request.unstreamable:
        usage, bodies = await generate(gateway, visit, order, None)
        await gateway.lanes.run_if_huge(sum(map(len, bodies)), partial(check_whole, order.request, bodies))
        merge = partial(unstreamed.merge, bodies, context, usage)
        return Result(call, await gateway.lanes.run(sum(map(len, bodies)), merge))
    delivery = Delivery(visit, call, context, gateway.settings.server, open_stream)
    try:
        usage, _ = await generate(gateway, visit, order, delivery)
        return Result(call, delivery.finish(usage), delivery)
    except Exception as exception:
        return Result(call, _failed_ending(visit, delivery, exception), delivery)
    finally:
        delivery.close()


def _prepare(visit: RequestContext, parse: Callable[[], _Call], models: ModelChain) -> tuple[_Call, Prepared]:
    """It awaits nothing, so that a big request can run in a thread."""
    call = parse()
    order = prepare(visit, models.current(call.request), call.request, must_fit=True)
    if isinstance(order, PreparedRequest):
        order.check_fit()
        order.hash_blocks()
    return call, order


def prepare(visit: RequestContext, choice: Choice, request: Request, *, must_fit: bool) -> Prepared:
    started_s, (model, adapter) = visit.now_s(), choice
    request.repairs += visit.body_repairs
    visit.note_model(model.name, adapter)
    if isinstance(model, UpstreamPool):
        forwarded = prepare_forwarding(model, request, visit.tenant)
        visit.note_prompt(PromptMode.WORKER, forwarded.billed_tokens, request.repairs)
        return forwarded
    # Ids that need not fit are only counted, and go to no worker.
    order = prepare_for(model, adapter, request, visit.tenant, must_fit=must_fit, writes_json=must_fit)
    visit.note_prompt(order.prompts[0].mode, order.billed_tokens, request.repairs + order.prompts[0].repairs)
    visit.note_rendering(model.renderer.render_version, visit.now_s() - started_s)
    return order


def render(gateway: Gateway, visit: RequestContext, request: Request) -> PreparedRequest:
    """All of a prompt's ids, however many. An upstream model has none, and is refused."""
    model, adapter = gateway.catalog.choose(request, visit.tenant)
    order = prepare(visit, Choice(pool_of(model), adapter), request, must_fit=False)
    assert isinstance(order, PreparedRequest)
    return order


async def generate(
    gateway: Gateway, visit: RequestContext, order: Prepared, delivery: Delivery | None
) -> tuple[Usage, list[bytes]]:
    """Run every prompt, within the tenant's quota. Without a delivery the workers' bodies come back."""
    runs: list[Generation | Forwarding] = [
        Generation(visit, order, position, delivery)
        if isinstance(order, PreparedRequest)
        else Forwarding(visit, order, position, delivery)
        for position in range(len(order.prompts))
    ]
    with admitted(gateway, visit) as bill:
        bill.charge_prompt(order.billed_tokens)
        try:
            work = runs[0].run() if len(runs) == 1 else run_together([each.run for each in runs])
            usage = await gateway.drain.within(work)
        finally:
            visit.note_work(sum(map(_charged_tokens, runs)), sum(map(_output_tokens, runs)))
        visit.note_usage(usage)
    return usage, [each.body for each in runs]


async def _store(gateway: Gateway, visit: RequestContext, result: Result[_Call]) -> None:
    try:
        await store_reply(gateway, visit, result.call)
    except Exception as exception:
        result.last_bytes = _failed_ending(visit, result.delivery, exception)


def _failed_ending(visit: RequestContext, delivery: Delivery | None, exception: Exception) -> bytes:
    """Once the client has a status, only its stream can tell of a failure."""
    if delivery is None or not delivery.has_begun:
        raise exception
    return delivery.fail(visit.note_failure(exception))


def _first_error(visit: RequestContext, models: ModelChain, last: RequestError) -> RequestError:
    """If no fallback can answer either, the client hears of the model that it asked for."""
    if not models.failures:
        return last
    (model, adapter), first = models.failures[0]
    visit.note_fallback(visit.record.model or "", last)
    visit.note_model(model.name, adapter)
    return first


def _reply_context(visit: RequestContext, order: Prepared, *, is_fallback: bool) -> ReplyContext:
    if isinstance(order, PreparedRequest):
        worker_model = order.adapter or order.pool.name
        max_tokens, context_limited = order.token_cap(order.prompts[0])
    else:
        worker_model, max_tokens, context_limited = order.pool.model_name, order.request.max_tokens, False
    return ReplyContext(
        request_id=visit.reply_id,
        model=order.pool.name if is_fallback else order.request.model or order.pool.name,
        worker_model=worker_model,
        created_s=int(visit.record.started_unix_s),
        prompt_tokens=order.billed_tokens,
        prompt_count=len(order.prompts),
        max_tokens=max_tokens,
        context_limited=context_limited,
    )
