"""The routes for tenants, keys, usage and the audit trail. All need --database."""

import asyncio
import contextlib
import time
from typing import TypeVar

import msgspec
from aiohttp import web

from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.bodies import read_json
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject
from warmroute.tenants.access import Tenant

_Part = TypeVar("_Part")

_MOST_AUDIT_ENTRIES = 1000
_PROCESS_PATIENCE_S = 1.0
_LAST_AUDIT_ID = 2**31 - 1


async def list_tenants(gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    return await _with_database(gateway.registry).tenants()


async def get_tenant(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    for tenant in await _with_database(gateway.registry).tenants():
        if tenant["name"] == ctx.path_id:
            return tenant
    raise RequestError("No tenant has this name.", Fault.NOT_FOUND)


async def put_tenant(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    registry = _with_database(gateway.registry)
    body = await read_json(gateway, ctx) if ctx.http.can_read_body else {}
    return await _changed(gateway, await registry.put_tenant(ctx.path_id, body, ctx.caller))


async def patch_tenant(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    registry, body = _with_database(gateway.registry), await read_json(gateway, ctx)
    return await _changed(gateway, await registry.patch_tenant(ctx.path_id, body, ctx.caller))


async def create_tenant(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    registry, body = _with_database(gateway.registry), await read_json(gateway, ctx)
    return await _changed(gateway, await registry.create_tenant(body, ctx.caller))


async def delete_tenant(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    await _with_database(gateway.registry).delete_tenant(ctx.path_id, ctx.caller)
    return await _changed(gateway, {"name": ctx.path_id, "deleted": True})


async def list_keys(gateway: Gateway, ctx: RequestContext) -> bytes:
    registry = _with_database(gateway.registry)
    keys = await registry.keys(ctx.http.query.get("tenant") or None)
    return await asyncio.to_thread(lambda: msgspec.json.encode([registry.describe_key(key) for key in keys]))


async def create_key(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    created = await _with_database(gateway.registry).create_key(await read_json(gateway, ctx), ctx.caller)
    ctx.reply_headers["cache-control"] = "no-store"
    return await _changed(gateway, created)


async def import_keys(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    counts = await _with_database(gateway.registry).import_keys(await read_json(gateway, ctx), ctx.caller)
    return await _changed(gateway, counts)


async def change_key(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    registry = _with_database(gateway.registry)
    key = await registry.change_key(ctx.path_id, await read_json(gateway, ctx), ctx.caller)
    return await _changed(gateway, key)


async def revoke_key(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    key = await _with_database(gateway.registry).revoke_key(ctx.path_id, ctx.caller)
    return await _changed(gateway, key)


async def audit(gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    before_id = _number(ctx, "before", _LAST_AUDIT_ID, _LAST_AUDIT_ID)
    limit = _number(ctx, "limit", 100, _MOST_AUDIT_ENTRIES)
    return await _with_database(gateway.registry).audit(before_id, limit)


async def usage(gateway: Gateway, ctx: RequestContext) -> web.Response | bytes:
    return await _report(gateway, ctx, None)


async def own_usage(gateway: Gateway, ctx: RequestContext) -> web.Response | bytes:
    return await _report(gateway, ctx, ctx.tenant)


async def _report(gateway: Gateway, ctx: RequestContext, holder: Tenant | None) -> web.Response | bytes:
    query = ctx.http.query
    parameters = {name: ",".join(query.getall(name)) for name in query}
    await _wait_for_processes(gateway, "written")
    body = await _with_database(gateway.reports).usage(parameters, holder)
    if parameters.get("format") != "csv":
        return body
    headers = ctx.reply_headers | {"content-disposition": 'attachment; filename="usage.csv"'}
    return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=headers)


async def _changed(gateway: Gateway, answer: JsonObject) -> JsonObject:
    """Answers once the other processes know of the change, since the next request may reach one."""
    await _wait_for_processes(gateway, "read")
    return answer


async def _wait_for_processes(gateway: Gateway, step: str) -> None:
    """Waits briefly until every process has "read" the accounts anew, or "written" its usage."""
    asked = f"{step} {time.monotonic()}"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PROCESS_PATIENCE_S):
            while gateway.processes.count > 1 and await gateway.processes.ask("accounts", asked):
                await asyncio.sleep(0.01)


def _with_database(part: _Part | None) -> _Part:
    if part is None:
        raise RequestError("This route needs a database. Start the router with --database.", Fault.NOT_FOUND)
    return part


def _number(ctx: RequestContext, name: str, default: int, most: int) -> int:
    text = ctx.http.query.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and 0 < int(text) <= most):
        raise RequestError(f"{name} must be a whole number from 1 to {most}.", param=name)
    return int(text)
