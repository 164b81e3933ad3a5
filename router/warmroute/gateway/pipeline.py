"""From a parsed request to its reply, the same for every dialect and back end: prepare, generate, fall back.

The dispatcher has admitted the request before this, and afterwards settles its bill and sends the last bytes.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from warmroute.api.allowed_calls import check_whole
from warmroute.api.dialect import ParsedRequest, ReplyContext
from warmroute.api.openai import unstreamed
from warmroute.errors import LongWaitError, RequestError
from warmroute.gateway import media
from warmroute.gateway.context import NeedsThreadError, RequestContext
from warmroute.gateway.http.streaming import EventStream
from warmroute.gateway.inference import backend, recording
from warmroute.gateway.inference.backend import PreparedRequest
from warmroute.gateway.inference.delivery import Delivery, NewStream
from warmroute.gateway.inference.generation import run_together
from warmroute.gateway.models.fallback import ModelChain
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.state import Gateway
from warmroute.reply import Usage

_Parsed = TypeVar("_Parsed", bound=ParsedRequest)
_Result = TypeVar("_Result")


async def run(
    gateway: Gateway, ctx: RequestContext, parse: Callable[[], _Parsed], new_stream: NewStream | None = None
) -> tuple[_Parsed, bytes]:
    """Returns the request and what is still to be sent: its whole reply, or the end of its stream.

    `parse` is called again for each fallback model, since preparing changes a request. A stream falls back
    until the client has a token of it.
    """
    models = ModelChain(gateway.catalog, ctx.tenant, falls_back=ctx.session is None)
    new_stream = new_stream or partial(EventStream, ctx, gateway.settings.server)
    first: _Parsed | None = None

    def parse_for_same_reply() -> _Parsed:
        nonlocal first
        parsed = parse()
        first = first or parsed
        parsed.keep_id_of(first)
        return parsed

    try:
        while True:
            try:
                parsed, rest = await _run_on_one_model(gateway, ctx, parse_for_same_reply, models, new_stream)
                ctx.record.note_reply(ctx.stream.head if ctx.stream else rest)
                return parsed, rest
            except RequestError as error:
                if ctx.stream and ctx.stream.has_tokens:
                    raise
                is_leaving = gateway.drain.has_begun and not isinstance(error, LongWaitError)
                if is_leaving or not models.move_on(error):
                    raise _first_error(ctx, models, error) from None
                ctx.note_fallback(models.failures[-1][0].model.name, error)
    finally:
        if ctx.stream:
            ctx.stream.stop()
            ctx.record.note_reply(ctx.stream.head)


async def execute(gateway: Gateway, ctx: RequestContext, work: Callable[[], _Result]) -> _Result:
    """Runs work that chooses a model and uses its renderer. It starts again if that turns out to be slow."""
    with contextlib.suppress(NeedsThreadError):
        return await gateway.executor.run(ctx.work_bytes, work)
    return await gateway.executor.run(ctx.work_bytes, work)


async def _run_on_one_model(
    gateway: Gateway,
    ctx: RequestContext,
    parse: Callable[[], _Parsed],
    models: ModelChain,
    new_stream: NewStream,
) -> tuple[_Parsed, bytes]:
    def parse_and_prepare() -> tuple[_Parsed, PreparedRequest]:
        parsed = parse()
        session = ctx.session if ctx.session and parsed.request.route.generates else None
        if session:
            recording.overrule(parsed.request, session)
        prepared = backend.prepare(ctx, models.current(parsed.request), parsed.request, counting=False)
        if session:
            recording.begin_turn(gateway.sessions, ctx, parsed, prepared)
        return parsed, prepared

    parsed, prepared = await execute(gateway, ctx, parse_and_prepare)
    ctx.has_fallback = models.has_next
    await media.resolve_urls(gateway, ctx, prepared)
    await charge(gateway, ctx, prepared)
    context = _reply_context(ctx, prepared, is_fallback=bool(models.failures))
    if prepared.request.unstreamable:
        usage, bodies = await generate(gateway, ctx, prepared, None)
        if prepared.request.route.passes_ids:
            return parsed, bodies[0]
        size_bytes = sum(map(len, bodies))
        await gateway.executor.run_if_huge(size_bytes, partial(check_whole, prepared.request, bodies))
        return parsed, await gateway.executor.run(
            size_bytes, partial(unstreamed.merge, bodies, context, usage)
        )
    delivery = Delivery(parsed, context, ctx.stream, new_stream)
    ctx.stream = delivery.stream
    usage, _ = await generate(gateway, ctx, prepared, delivery)
    return parsed, delivery.finish(usage)


async def charge(gateway: Gateway, ctx: RequestContext, prepared: PreparedRequest) -> None:
    assert ctx.bill is not None
    cap = await ctx.bill.charge(backend.requested_work(prepared))
    if cap is not None and cap != prepared.request.max_tokens:
        ctx.note_repair("budget_cap")
        await gateway.executor.run_if_huge(ctx.body_bytes, partial(prepared.lower_cap, cap))


async def generate(
    gateway: Gateway, ctx: RequestContext, prepared: PreparedRequest, delivery: Delivery | None
) -> tuple[Usage, list[bytes]]:
    """Runs every prompt, at the tenant's cost. Without a delivery, the replies come back whole."""
    assert ctx.bill is not None
    generations, record = backend.generations(ctx, prepared, delivery), ctx.record
    limit: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
    if ctx.has_fallback and isinstance(pool := prepared.pool, Pool):
        await pool.fleet.is_known.wait()  # workers that have not been looked at yet are not down
        limit = ctx.wait_limit.running(pool.settings.fallback_after_s)
    try:
        async with limit:
            work = generations[0].run() if len(generations) == 1 else run_together(generations)
            usage = await gateway.drain.within(work)
    finally:
        for generation in generations:
            record.charged_prompt_tokens += generation.charged_prompt_tokens
            record.completion_tokens += generation.output_tokens
    record.prompt_tokens, ctx.bill.has_usage = usage.prompt_tokens, True
    return usage, [generation.body for generation in generations]


def _first_error(ctx: RequestContext, models: ModelChain, last: RequestError) -> RequestError:
    """If no fallback can answer either, the client hears of the model that it asked for."""
    if not models.failures:
        return last
    asked, _ = models.failures[0]
    (model, adapter), first = [failure for failure in models.failures if failure[0] == asked][-1]
    ctx.note_fallback(ctx.record.model or "", last)
    ctx.note_model(model.name, adapter)
    return first


def _reply_context(ctx: RequestContext, prepared: PreparedRequest, *, is_fallback: bool) -> ReplyContext:
    pool, (max_tokens, context_limited) = prepared.pool, prepared.reply_cap
    return ReplyContext(
        request_id=ctx.reply_id,
        model=pool.name if is_fallback else prepared.request.model or pool.name,
        worker_model=prepared.worker_model,
        created_s=int(ctx.record.started_unix_s),
        prompt_tokens=prepared.billed_tokens,
        prompt_count=len(prepared.prompts),
        max_tokens=max_tokens,
        context_limited=context_limited,
        sampling_defaults=pool.renderer.checkpoint.sampling_defaults if isinstance(pool, Pool) else {},
    )
