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
from warmroute.api.dialect import ParsedRequest, ReplyContext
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

_Parsed = TypeVar("_Parsed", bound=ParsedRequest)
Prepared = PreparedRequest | ForwardedRequest
_charged_tokens, _output_tokens = attrgetter("charged_prompt_tokens"), attrgetter("output_tokens")


class Result(msgspec.Struct, Generic[_Parsed]):
    """A request that has ended, and what its client has yet to be sent."""

    parsed: _Parsed
    last_bytes: bytes  # a whole reply, or a stream's end, which may tell of a failure
    delivery: Delivery | None = None


async def answer(
    gateway: Gateway,
    ctx: RequestContext,
    parse: Callable[[], _Parsed],
    keep: Callable[[_Parsed], Awaitable[None]] | None = None,
) -> web.StreamResponse:
    """`run` and `send` in one. `keep` gets the finished call before the client has the reply's end."""
    result = await run(gateway, ctx, parse)
    if keep and ctx.record.outcome == "ok":
        await keep(result.parsed)
    return await send(gateway, ctx, result)


async def send(gateway: Gateway, ctx: RequestContext, result: Result[_Parsed]) -> web.StreamResponse:
    if result.delivery:
        return await result.delivery.send(result.last_bytes)
    return await send_whole(ctx, result.last_bytes, gateway.settings.server.client_timeout_s)


def admitted(
    gateway: Gateway, ctx: RequestContext, *, counting: bool = False
) -> contextlib.AbstractContextManager[Bill]:
    """Admits the request, and settles its bill however it ends. Enter it before the body is read."""
    if ctx.bill is not None:  # the handler has done so
        return contextlib.nullcontext(ctx.bill)
    return _billed(gateway, ctx, counting)


@contextlib.contextmanager
def _billed(gateway: Gateway, ctx: RequestContext, counting: bool) -> Iterator[Bill]:
    ctx.bill = bill = gateway.admit(ctx, counting=counting)
    try:
        yield bill
    except (asyncio.CancelledError, ConnectionError):
        ctx.note_hang_up()
        raise
    except Exception as exception:
        raise ctx.note_failure(exception) from None
    finally:
        bill.reached_tokens = ctx.record.charged_prompt_tokens
        bill.settle()


async def run(
    gateway: Gateway, ctx: RequestContext, parse: Callable[[], _Parsed], open_stream: OpenStream | None = None
) -> Result[_Parsed]:
    """Raises RequestError if it fails before the client has a status. A stream goes to `open_stream`."""
    with admitted(gateway, ctx):
        models = ModelChain(gateway.catalog, ctx.tenant)
        while True:
            try:
                result = await _run_on_one_model(gateway, ctx, parse, models, open_stream)
                break
            except RequestError as error:
                if gateway.drain.has_begun or not models.move_on(error):
                    raise _first_error(ctx, models, error) from None
                ctx.note_fallback(models.failures[-1][0].model.name, error)
        if ctx.record.outcome == "ok":
            await _store(gateway, ctx, result)
        return result


async def _run_on_one_model(
    gateway: Gateway,
    ctx: RequestContext,
    parse: Callable[[], _Parsed],
    models: ModelChain,
    open_stream: OpenStream | None,
) -> Result[_Parsed]:
    parsed, prepared = await gateway.executor.run(ctx.work_bytes, partial(_prepare, ctx, parse, models))
    context = _reply_context(ctx, prepared, is_fallback=bool(models.failures))
    if prepared.request.unstreamable:
        usage, bodies = await generate(gateway, ctx, prepared, None)
        await gateway.executor.run_if_huge(
            sum(map(len, bodies)), partial(check_whole, prepared.request, bodies)
        )
        merge = partial(unstreamed.merge, bodies, context, usage)
        return Result(parsed, await gateway.executor.run(sum(map(len, bodies)), merge))
    delivery = Delivery(ctx, parsed, context, gateway.settings.server, open_stream)
    try:
        usage, _ = await generate(gateway, ctx, prepared, delivery)
        return Result(parsed, delivery.finish(usage), delivery)
    except Exception as exception:
        return Result(parsed, _failed_ending(ctx, delivery, exception), delivery)
    finally:
        delivery.close()


def _prepare(
    ctx: RequestContext, parse: Callable[[], _Parsed], models: ModelChain
) -> tuple[_Parsed, Prepared]:
    """It awaits nothing, so that a big request can run in a thread."""
    parsed = parse()
    prepared = prepare(ctx, models.current(parsed.request), parsed.request, must_fit=True)
    if isinstance(prepared, PreparedRequest):
        prepared.check_fit()
        prepared.hash_blocks()
    return parsed, prepared


def prepare(ctx: RequestContext, choice: Choice, request: Request, *, must_fit: bool) -> Prepared:
    started_s, (model, adapter) = ctx.now_s(), choice
    request.repairs += ctx.body_repairs
    ctx.note_model(model.name, adapter)
    if isinstance(model, UpstreamPool):
        forwarded = prepare_forwarding(model, request, ctx.tenant)
        ctx.note_prompt(PromptMode.WORKER, forwarded.billed_tokens, request.repairs)
        return forwarded
    # Ids that need not fit are only counted, and go to no worker.
    prepared = prepare_for(model, adapter, request, ctx.tenant, must_fit=must_fit, writes_json=must_fit)
    ctx.note_prompt(
        prepared.prompts[0].mode, prepared.billed_tokens, request.repairs + prepared.prompts[0].repairs
    )
    ctx.note_rendering(model.renderer.render_version, ctx.now_s() - started_s)
    return prepared


def render(gateway: Gateway, ctx: RequestContext, request: Request) -> PreparedRequest:
    """All of a prompt's ids, however many. An upstream model has none, and is refused."""
    model, adapter = gateway.catalog.choose(request, ctx.tenant)
    prepared = prepare(ctx, Choice(pool_of(model), adapter), request, must_fit=False)
    assert isinstance(prepared, PreparedRequest)
    return prepared


async def generate(
    gateway: Gateway, ctx: RequestContext, prepared: Prepared, delivery: Delivery | None
) -> tuple[Usage, list[bytes]]:
    """Run every prompt, within the tenant's quota. Without a delivery the workers' bodies come back."""
    runs: list[Generation | Forwarding] = [
        Generation(ctx, prepared, position, delivery)
        if isinstance(prepared, PreparedRequest)
        else Forwarding(ctx, prepared, position, delivery)
        for position in range(len(prepared.prompts))
    ]
    with admitted(gateway, ctx) as bill:
        bill.charge_prompt(prepared.billed_tokens)
        try:
            work = runs[0].run() if len(runs) == 1 else run_together([each.run for each in runs])
            usage = await gateway.drain.within(work)
        finally:
            ctx.note_work(sum(map(_charged_tokens, runs)), sum(map(_output_tokens, runs)))
        ctx.note_usage(usage)
    return usage, [each.body for each in runs]


async def _store(gateway: Gateway, ctx: RequestContext, result: Result[_Parsed]) -> None:
    try:
        await store_reply(gateway, ctx, result.parsed)
    except Exception as exception:
        result.last_bytes = _failed_ending(ctx, result.delivery, exception)


def _failed_ending(ctx: RequestContext, delivery: Delivery | None, exception: Exception) -> bytes:
    """Once the client has a status, only its stream can tell of a failure."""
    if delivery is None or not delivery.has_begun:
        raise exception
    return delivery.fail(ctx.note_failure(exception))


def _first_error(ctx: RequestContext, models: ModelChain, last: RequestError) -> RequestError:
    """If no fallback can answer either, the client hears of the model that it asked for."""
    if not models.failures:
        return last
    (model, adapter), first = models.failures[0]
    ctx.note_fallback(ctx.record.model or "", last)
    ctx.note_model(model.name, adapter)
    return first


def _reply_context(ctx: RequestContext, prepared: Prepared, *, is_fallback: bool) -> ReplyContext:
    if isinstance(prepared, PreparedRequest):
        worker_model = prepared.adapter or prepared.pool.name
        max_tokens, context_limited = prepared.token_cap(prepared.prompts[0])
    else:
        worker_model, max_tokens, context_limited = (
            prepared.pool.model_name,
            prepared.request.max_tokens,
            False,
        )
    return ReplyContext(
        request_id=ctx.reply_id,
        model=prepared.pool.name if is_fallback else prepared.request.model or prepared.pool.name,
        worker_model=worker_model,
        created_s=int(ctx.record.started_unix_s),
        prompt_tokens=prepared.billed_tokens,
        prompt_count=len(prepared.prompts),
        max_tokens=max_tokens,
        context_limited=context_limited,
    )
