"""The routes of the Responses API, whose requests can refer to earlier responses."""

from collections.abc import Callable
from functools import partial

from aiohttp import web

from warmroute.api.openai import responses
from warmroute.api.openai import responses_history as history
from warmroute.api.openai.responses import ResponseCall
from warmroute.api.openai.responses_history import StoredTurn
from warmroute.errors import Fault, RequestError
from warmroute.gateway import pipeline
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache import dialects
from warmroute.gateway.handlers.bodies import read_body, read_json, send_json
from warmroute.gateway.handlers.counting import count_request
from warmroute.gateway.responses import store
from warmroute.gateway.responses.history import Parse, parse_after, parser_of
from warmroute.gateway.state import Gateway


async def create_response(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, ctx):
        body, earlier = await read_body(gateway, ctx, dialects.RESPONSES), list[StoredTurn]()
        if previous_id := responses.previous_response_id(body.fields):
            _, earlier = await store.stored_conversation(gateway, ctx, previous_id, "previous_response_id")
        result = await pipeline.run(gateway, ctx, await parser_of(gateway, ctx, body, earlier))
    return await pipeline.send(gateway, ctx, result)


async def compact(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, ctx):
        parse = await _read(gateway, ctx, responses.parse_compact, takes_head=True)
        result = await pipeline.run(gateway, ctx, parse)
    return await send_json(gateway, ctx, responses.compacted_reply(result.last_bytes))


async def count_input_tokens(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    with pipeline.admitted(gateway, ctx, counting=True):
        parse = await _read(gateway, ctx, responses.parse)
        input_tokens = await count_request(gateway, ctx, lambda: parse().request)
    return await send_json(gateway, ctx, responses.count_reply(input_tokens))


async def get_response(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    response_id, _, action = ctx.path_id.partition("/")
    if action == "input_items":
        record, turns = await store.stored_conversation(gateway, ctx, response_id)
        page = partial(history.input_items_reply, record, turns, ctx.http.query)
        return await send_json(gateway, ctx, await gateway.executor.run(ctx.body_bytes, page))
    if action:
        raise _no_such_route(ctx)
    if ctx.http.query.get("stream", "false").lower() != "false":
        raise RequestError("A stored response can only be fetched whole.", param="stream")
    record = await store.stored_record(gateway, ctx, response_id)
    response = await gateway.executor.run_if_huge(len(record), partial(responses.response_of, record))
    return await send_json(gateway, ctx, response)


async def delete_response(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    if "/" in ctx.path_id:
        raise _no_such_route(ctx)
    if not await gateway.replication.store.delete(ctx.tenant.name, ctx.path_id):
        raise store.no_such_response(ctx.path_id, None)
    return await send_json(gateway, ctx, responses.deleted_reply(ctx.path_id))


async def cancel_response(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    if ctx.path_id.partition("/")[2] != "cancel":
        ctx.reply_headers["allow"] = "GET, DELETE"
        raise RequestError("This route takes GET or DELETE.", Fault.WRONG_METHOD)
    raise RequestError(
        "`cancel` is for background responses, which are not supported: close the connection to stop a reply."
    )


async def _read(
    gateway: Gateway, ctx: RequestContext, parse: Parse, *, takes_head: bool = False
) -> Callable[[], ResponseCall]:
    """Reads the whole body, and looks up all that it refers to."""
    body, earlier = await read_json(gateway, ctx), list[StoredTurn]()
    if previous_id := responses.previous_response_id(body):
        record, earlier = await store.stored_conversation(gateway, ctx, previous_id, "previous_response_id")
        if takes_head:
            gateway.body_reader.hold(ctx, len(record))
            body = await gateway.executor.run_if_huge(
                len(record), partial(responses.with_head_of, record, body)
            )
    return partial(parse_after, earlier, parse, await store.with_whole_items(gateway, ctx, body))


def _no_such_route(ctx: RequestContext) -> RequestError:
    return RequestError(f"There is no route {ctx.http.path[:200]!a}.", Fault.NOT_FOUND)
