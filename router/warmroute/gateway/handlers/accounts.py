"""The routes for tenants, keys, usage and the audit trail. All need --database."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING, TypeVar

import msgspec
from aiohttp import web

from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.bodies import read_json, send_json
from warmroute.gateway.state import Gateway

if TYPE_CHECKING:
    from warmroute.tenants.access import Tenant

_Part = TypeVar("_Part")

_MOST_AUDIT_ENTRIES = 1000
_PROCESS_PATIENCE_S = 1.0
_LAST_AUDIT_ID = 2**31 - 1


async def list_tenants(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await send_json(gateway, ctx, await _given(gateway.registry).tenants())


async def get_tenant(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    for tenant in await _given(gateway.registry).tenants():
        if tenant["name"] == ctx.path_id:
            return await send_json(gateway, ctx, tenant)
    raise RequestError("No tenant has this name.", Fault.NOT_FOUND)


async def put_tenant(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    registry = _given(gateway.registry)
    body = await read_json(gateway, ctx) if ctx.http.can_read_body else {}
    return await _changed(gateway, ctx, await registry.put_tenant(ctx.path_id, body, ctx.http.remote))


async def delete_tenant(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    await _given(gateway.registry).delete_tenant(ctx.path_id, ctx.http.remote)
    return await _changed(gateway, ctx, {"name": ctx.path_id, "deleted": True})


async def list_keys(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    registry = _given(gateway.registry)
    keys = await registry.keys(ctx.http.query.get("tenant") or None)
    body = await asyncio.to_thread(lambda: msgspec.json.encode([registry.describe_key(key) for key in keys]))
    return await send_json(gateway, ctx, body)


async def create_key(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    created = await _given(gateway.registry).create_key(await read_json(gateway, ctx), ctx.http.remote)
    ctx.reply_headers["cache-control"] = "no-store"
    return await _changed(gateway, ctx, created)


async def expire_key(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    registry = _given(gateway.registry)
    key = await registry.expire_key(ctx.path_id, await read_json(gateway, ctx), ctx.http.remote)
    return await _changed(gateway, ctx, key)


async def revoke_key(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    key = await _given(gateway.registry).revoke_key(ctx.path_id, ctx.http.remote)
    return await _changed(gateway, ctx, key)


async def audit(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    before_id = _number(ctx, "before", _LAST_AUDIT_ID, _LAST_AUDIT_ID)
    limit = _number(ctx, "limit", 100, _MOST_AUDIT_ENTRIES)
    return await send_json(gateway, ctx, await _given(gateway.registry).audit(before_id, limit))


async def usage(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await _report(gateway, ctx, None)


async def own_usage(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    with gateway.admit(ctx, counting=True):
        return await _report(gateway, ctx, ctx.tenant)


async def _report(gateway: Gateway, ctx: RequestContext, holder: Tenant | None) -> web.StreamResponse:
    query = ctx.http.query
    parameters = {name: ",".join(query.getall(name)) for name in query}
    await _await_processes(gateway, "written")
    body = await _given(gateway.reports).usage(parameters, holder)
    if parameters.get("format") != "csv":
        return await send_json(gateway, ctx, body)
    headers = ctx.reply_headers | {"content-disposition": 'attachment; filename="usage.csv"'}
    return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=headers)


async def _changed(gateway: Gateway, ctx: RequestContext, answer: object) -> web.StreamResponse:
    """The caller's next request may reach another process behind this port."""
    await _await_processes(gateway, "read")
    return await send_json(gateway, ctx, answer)


async def _await_processes(gateway: Gateway, step: str) -> None:
    """So that the processes behind one port answer as one router."""
    asked = f"{step} {time.monotonic()}"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PROCESS_PATIENCE_S):
            while gateway.processes.count > 1 and await gateway.processes.ask("accounts", asked):
                await asyncio.sleep(0.01)


def _given(part: _Part | None) -> _Part:
    if part is None:
        raise RequestError("This route needs a database. Start the router with --database.", Fault.NOT_FOUND)
    return part


def _number(ctx: RequestContext, name: str, default: int, most: int) -> int:
    text = ctx.http.query.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and 0 < int(text) <= most):
        raise RequestError(f"{name} must be a whole number from 1 to {most}.", param=name)
    return int(text)
