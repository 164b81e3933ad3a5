"""JSON in and out of a client's request."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from aiohttp import web

from warmroute.api.body import decode_counting
from warmroute.api.dialect import Call
from warmroute.gateway.context import RequestContext
from warmroute.gateway.conversation_cache.dialects import Dialect
from warmroute.gateway.conversation_cache.lookup import Turn
from warmroute.gateway.http.streaming import send_whole
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject

_Call = TypeVar("_Call", bound=Call)

_TINY_BYTES = 4096  # decoded sooner than it could be given a turn


class Body(NamedTuple):
    """With a `turn`, one stand-in may take the place of the messages that the conversation cache has."""

    fields: JsonObject
    turn: Turn | None = None

    def parse(self, parse: Callable[[JsonObject], _Call]) -> _Call:
        return self.turn.parse(parse, self.fields) if self.turn else parse(self.fields)

    def whole(self) -> JsonObject:
        return self.turn.whole(self.fields) if self.turn else self.fields


async def read_json(gateway: Gateway, visit: RequestContext) -> JsonObject:
    return (await read_body(gateway, visit, None)).fields


async def read_body(gateway: Gateway, visit: RequestContext, dialect: Dialect | None) -> Body:
    return await decode(gateway, visit, dialect, await gateway.intake.read(visit))


async def decode(gateway: Gateway, visit: RequestContext, dialect: Dialect | None, raw: bytes) -> Body:
    """With a dialect, it decodes only what the conversation cache lacks."""
    turn = gateway.conversations.find(visit.tenant.name, dialect, raw) if dialect else None
    work_bytes, work = (turn.work_bytes, turn.decode) if turn else (len(raw), partial(decode_counting, raw))
    is_tiny = len(raw) <= _TINY_BYTES
    fields, repairs, value_count = work() if is_tiny else await gateway.lanes.run_if_huge(work_bytes, work)
    gateway.intake.hold_values(visit, value_count)
    visit.body_repairs = visit.body_repairs or repairs
    visit.known_bytes = min(len(raw) - turn.work_bytes, visit.body_bytes) if turn else 0
    pools = gateway.catalog.pools.values()
    visit.may_be_slow = bool(fields.get("chat_template")) or any(
        pool.renderer.runs_model_code for pool in pools
    )
    return Body(fields, turn)


async def send_json(gateway: Gateway, visit: RequestContext, value: object) -> web.StreamResponse:
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return await send_whole(visit, body, gateway.settings.server.client_timeout_s)
