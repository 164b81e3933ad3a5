"""A Responses request that leaves its history to the router, through the conversation cache.

The cache knows a conversation by the bytes of its body. So we build, from the stored turns' bytes, the body
that the client would have sent with its whole history. Only its new end then has to be parsed and rendered.
"""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from warmroute.api.openai import responses
from warmroute.api.openai import responses_history as history
from warmroute.api.openai.responses import ResponseCall
from warmroute.api.openai.responses_history import StoredTurn
from warmroute.errors import RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache import dialects
from warmroute.gateway.handlers.bodies import Body, decode
from warmroute.gateway.responses import store
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject

Parse = Callable[[JsonObject, list[JsonObject]], ResponseCall]

_VARYING_FIELDS = ("input", "previous_response_id")


async def parser_of(
    gateway: Gateway,
    ctx: RequestContext,
    body: Body,
    earlier: Sequence[StoredTurn],
    unstored: Sequence[StoredTurn] = (),
) -> Callable[[], ResponseCall]:
    """`body` continues `earlier`, and may name items that are stored or among the `unstored` turns."""
    fields = await store.with_whole_items(gateway, ctx, body.fields, unstored)
    if not earlier and fields is body.fields:
        return partial(body.parse, partial(parse_after, (), responses.parse))
    fields = await gateway.executor.run_if_huge(ctx.body_bytes, Body(fields, body.lookup).whole)
    raw = await gateway.executor.run_if_huge(
        ctx.body_bytes - history.size_bytes(earlier), partial(_resent, earlier, fields)
    )
    return partial(_parse_resent, await decode(gateway, ctx, dialects.RESPONSES, raw), earlier, fields)


def parse_after(earlier: Sequence[StoredTurn], parse: Parse, fields: JsonObject) -> ResponseCall:
    parsed = parse(fields, history.items_of(earlier))
    parsed.earlier = earlier
    return parsed


def _resent(earlier: Sequence[StoredTurn], fields: JsonObject) -> bytes:
    items = history.joined_items(
        [*(turn.items for turn in earlier), msgspec.json.encode(responses.input_items(fields))]
    )
    others = {name: value for name, value in fields.items() if name not in _VARYING_FIELDS}
    return msgspec.json.encode({"input": msgspec.Raw(items), **others})


def _parse_resent(resent: Body, earlier: Sequence[StoredTurn], fields: JsonObject) -> ResponseCall:
    repeated = {"previous_response_id": fields.get("previous_response_id")}
    try:
        parsed = resent.parse(lambda whole: responses.parse(whole | repeated, []))
    except RequestError:
        return parse_after(earlier, responses.parse, fields)  # so the error numbers items as they were sent
    parsed.earlier, parsed.items = earlier, responses.input_items(fields)
    return parsed
