"""The routes of the Responses API, whose requests can refer to earlier responses."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from warmroute.api.openai import responses
from warmroute.api.openai import responses_history as history
from warmroute.api.openai.responses import ResponseCall
from warmroute.api.openai.responses_history import StoredTurn
from warmroute.errors import Fault, RequestError
from warmroute.gateway import pipeline
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache import dialects
from warmroute.gateway.handlers.bodies import read_body, read_json
from warmroute.gateway.handlers.counting import count_tokens
from warmroute.gateway.responses import store
from warmroute.gateway.responses.history import Parse, parse_after, parser_of
from warmroute.gateway.state import Gateway


async def create(gateway: Gateway, ctx: RequestContext) -> bytes:
    body, earlier = await read_body(gateway, ctx, dialects.RESPONSES), list[StoredTurn]()
    if previous_id := responses.previous_response_id(body.fields):
        _, earlier = await store.stored_conversation(gateway, ctx, previous_id)
    parse = await parser_of(gateway, ctx, body, earlier)
    parsed, last_bytes = await pipeline.run(
        gateway, ctx, partial(store.parse_if_storable, gateway, ctx, parse)
    )
    await store.store_reply(gateway, ctx, parsed)
    return last_bytes


async def compact(gateway: Gateway, ctx: RequestContext) -> bytes:
    parse = await _read(gateway, ctx, responses.parse_compact, inherits_settings=True)
    parsed, reply = await pipeline.run(gateway, ctx, parse)
    await store.store_reply(gateway, ctx, parsed)
    return responses.compacted_reply(reply)


async def count_input_tokens(gateway: Gateway, ctx: RequestContext) -> bytes:
    parse = await _read(gateway, ctx, responses.parse)
    return responses.count_reply(await count_tokens(gateway, ctx, lambda: parse().request))


async def get(gateway: Gateway, ctx: RequestContext) -> bytes:
    response_id, _, action = ctx.path_id.partition("/")
    if action == "input_items":
        stored = await store.stored_conversation(gateway, ctx, response_id, None)
        page = partial(history.input_items_reply, *stored, ctx.http.query)
        return await gateway.executor.run(ctx.body_bytes, page)
    if action:
        raise ctx.no_such_route()
    if ctx.http.query.get("stream", "false").lower() != "false":
        raise RequestError("A stored response can only be fetched whole.", param="stream")
    if (record := await store.among_own(ctx, gateway.replication.store.get, response_id)) is None:
        raise store.no_such_response(response_id, None)
    return await gateway.executor.run_if_huge(len(record), partial(responses.response_of, record))


async def delete(gateway: Gateway, ctx: RequestContext) -> bytes:
    if "/" in ctx.path_id:
        raise ctx.no_such_route()
    if not await store.among_own(ctx, gateway.replication.store.delete, ctx.path_id):
        raise store.no_such_response(ctx.path_id, None)
    return responses.deleted_reply(ctx.path_id)


async def cancel(gateway: Gateway, ctx: RequestContext) -> NoReturn:
    if ctx.path_id.partition("/")[2] != "cancel":
        ctx.reply_headers["allow"] = "GET, DELETE"
        raise RequestError("This route takes GET or DELETE.", Fault.WRONG_METHOD)
    raise RequestError(
        "`cancel` is for background responses, which are not supported: close the connection to stop a reply."
    )


async def _read(
    gateway: Gateway, ctx: RequestContext, parse: Parse, *, inherits_settings: bool = False
) -> Callable[[], ResponseCall]:
    """Reads the whole body, and looks up all that it refers to.

    With `inherits_settings`, the previous response supplies the instructions, tools and reasoning.
    """
    body, earlier = await read_json(gateway, ctx), list[StoredTurn]()
    if previous_id := responses.previous_response_id(body):
        record, earlier = await store.stored_conversation(gateway, ctx, previous_id)
        if inherits_settings:
            gateway.body_reader.hold(ctx, len(record))
            body = await gateway.executor.run_if_huge(
                len(record), partial(responses.with_head_of, record, body)
            )
    return partial(parse_after, earlier, parse, await store.with_whole_items(gateway, ctx, body))
