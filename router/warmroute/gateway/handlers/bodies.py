"""JSON in and out of a client's request."""

from functools import partial

import msgspec
from aiohttp import web

from warmroute.api.body import decode_counting
from warmroute.gateway.http.context import RequestContext
from warmroute.gateway.http.render_threads import opening_of
from warmroute.gateway.http.streaming import send_whole
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject


async def read_json(gateway: Gateway, visit: RequestContext) -> JsonObject:
    return await decode_json(gateway, visit, await gateway.intake.read(visit))


async def decode_json(gateway: Gateway, visit: RequestContext, raw: bytes) -> JsonObject:
    body, visit.body_repairs, value_count = await gateway.lanes.run_if_huge(
        len(raw), partial(decode_counting, raw)
    )
    gateway.intake.hold_values(visit, value_count)
    visit.opening = opening_of(raw)
    pools = gateway.catalog.pools.values()
    visit.may_be_slow = bool(body.get("chat_template")) or any(
        pool.renderer.runs_model_code for pool in pools
    )
    return body


async def send_json(gateway: Gateway, visit: RequestContext, value: object) -> web.StreamResponse:
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return await send_whole(visit, body, gateway.settings.server.client_timeout_s)
