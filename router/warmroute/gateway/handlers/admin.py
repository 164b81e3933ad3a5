"""The routes that operators use: health, metrics, the status page and /admin."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from importlib import resources
from typing import TypeVar

import msgspec
from aiohttp import web

from warmroute.cluster.worker_changes import WorkerAction
from warmroute.errors import Fault, RequestError, SetupError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.bodies import read_json
from warmroute.gateway.http import cors
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.record import Record
from warmroute.gateway.state import Gateway
from warmroute.gateway.telemetry.recent import (
    OUTCOMES,
    Digest,
    Search,
    describe,
    ended_unix_s,
    summarize_window,
)
from warmroute.request import JsonObject
from warmroute.tenants.access import VIEWER

_Arguments = TypeVar("_Arguments")

_WINDOW_S = 60.0
_RECORDS_SHOWN = 25
_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class WorkerChange(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    model: str | None = None
    kv_events: str | None = None


async def health(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    return {"status": "ok"}


async def ready(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    if gateway.is_ready:
        return {"status": "ready"}
    if gateway.drain.has_begun:
        raise RequestError("The router is shutting down.", Fault.UNAVAILABLE)
    if gateway.accounts and not gateway.accounts.keyring.is_loaded:
        raise RequestError("The router has not been able to read its database yet.", Fault.UNAVAILABLE)
    if not gateway.are_workers_known:
        raise RequestError("The router is still finding and checking its workers.", Fault.UNAVAILABLE)
    if gateway.access.requires_key:  # this route needs no key
        raise RequestError("No worker can take traffic. /admin/workers says why.", Fault.UNAVAILABLE)
    reasons = [pool.fleet.refusal().message for pool in gateway.catalog.pools.values()]
    raise RequestError(" ".join(reasons), Fault.UNAVAILABLE)


async def metrics(gateway: Gateway, ctx: RequestContext) -> web.Response:
    cors.check_page(ctx.http, gateway.settings.server, has_key=gateway.access.requires_key)
    page = await gateway.processes.metrics(names_tenants=gateway.access.may_see_tenants(ctx.http.headers))
    headers = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=page, headers=headers)


async def home(gateway: Gateway, ctx: RequestContext) -> web.Response | JsonObject:
    """Claude Code probes this with HEAD, and people open it in a browser."""
    if "text/html" in ctx.http.headers.get("accept", ""):
        return web.Response(status=302, headers={"location": "status"})
    return {"name": "warmroute", "status_page": "/status"}


async def status_page(gateway: Gateway, ctx: RequestContext) -> web.Response:
    if not ctx.path_id and ctx.http.path.endswith("/"):  # its links are relative, for proxies' sake
        return web.Response(status=302, headers={"location": "../status"})
    name = ctx.path_id or "index.html"
    if name not in _page_files():
        raise RequestError("The status page has no such file.", Fault.NOT_FOUND)
    content_type = _PAGE_TYPES[name.rpartition(".")[2]]
    return web.Response(
        body=_page_files()[name], content_type=content_type, charset="utf-8", headers=_PAGE_HEADERS
    )


async def status(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    answers = await gateway.processes.ask("recent")
    digests = [msgspec.json.decode(answer, type=Digest) for answer in answers.values()]
    records = sorted((each for digest in digests for each in digest.records), key=ended_unix_s, reverse=True)
    now_s = time.time()
    return {
        "now_unix_s": now_s,
        "started_unix_s": gateway.started_unix_s,
        "ready": gateway.is_ready,
        "is_read_only": ctx.record.actor == VIEWER,
        "draining": gateway.drain.has_begun,
        "redis_up": gateway.replication.redis.is_up,
        "peer_count": gateway.replication.redis.other_router_count,
        "silent_processes": gateway.processes.count - len(digests),
        "database": _describe_database(gateway),
        "models": [_describe_model(pool) for pool in gateway.catalog.pools.values()],
        "upstreams": [upstream.describe() for upstream in gateway.catalog.upstreams.values()],
        "fallbacks": {
            model.served_name: model.fallback
            for models in (gateway.settings.models, gateway.settings.upstreams)
            for model in models
            if model.fallback
        },
        "window": summarize_window(digests, gateway.started_unix_s, now_s),
        "prefill_ahead_tokens": _sum(digest.ahead_tokens for digest in digests),
        "recent": [describe(record) for record in records[:_RECORDS_SHOWN]],
    }


async def list_requests(gateway: Gateway, ctx: RequestContext) -> bytes:
    query = {name: value for name, value in ctx.http.query.items() if value}
    try:
        wanted = msgspec.convert(query, Search, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    if wanted.outcome and wanted.outcome not in OUTCOMES:
        raise RequestError(f"outcome must be one of {', '.join(OUTCOMES)}.", param="outcome")
    answers = await gateway.processes.ask("requests", msgspec.json.encode(wanted).decode())
    records = [each for answer in answers.values() for each in msgspec.json.decode(answer, type=list[Record])]
    newest = sorted(records, key=ended_unix_s, reverse=True)[: wanted.limit]
    return msgspec.json.encode([describe(record) for record in newest])


async def explain_request(gateway: Gateway, ctx: RequestContext) -> bytes:
    for answer in (await gateway.processes.ask("request", ctx.path_id)).values():
        return answer
    raise RequestError("No recent request that has ended has this id on this router.", Fault.NOT_FOUND)


async def list_workers(gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    return [row for pool in gateway.catalog.pools.values() for row in _rows(pool)]


async def change_worker(action: WorkerAction, gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    return await apply_worker_change(action, await read_arguments(gateway, ctx, WorkerChange), gateway, ctx)


async def apply_worker_change(
    action: WorkerAction, change: WorkerChange, gateway: Gateway, ctx: RequestContext
) -> list[JsonObject]:
    model = chosen_pool(gateway, change.model, lambda pool: change.url in pool.fleet.workers).name
    await gateway.replication.change_worker(model, action, change.url, change.kv_events)
    without_password = re.sub(r"[^/]*@", "", change.url)
    gateway.audit(f"worker.{action}", without_password, {"model": model}, ctx.caller)
    return await list_workers(gateway, ctx)


async def reload(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    async def reload_all() -> list[str]:
        warnings = await gateway.reload(ctx.caller)
        await gateway.processes.ask("reload", str(gateway.processes.number))
        return warnings

    try:
        warnings = await asyncio.shield(reload_all())  # a caller that hangs up must not leave it half done
    except SetupError as error:
        raise RequestError(f"The running configuration stays: {error}") from None
    return {"status": "reloaded"} | ({"warnings": warnings} if warnings else {})


def process_answers(gateway: Gateway) -> dict[str, Callable[[str], bytes]]:
    """How this process answers the others behind the same port, by topic."""

    def recent(_: str) -> bytes:
        digest = gateway.recent.digest(time.time() - _WINDOW_S, _RECORDS_SHOWN)
        digest.ahead_tokens = _sum(pool.scheduler.ahead.tokens for pool in gateway.catalog.pools.values())
        return msgspec.json.encode(digest)

    def request(request_id: str) -> bytes:
        record = gateway.recent.get(request_id)
        return msgspec.json.encode(describe(record)) if record else b""

    def requests(search: str) -> bytes:
        return msgspec.json.encode(gateway.recent.find(msgspec.json.decode(search, type=Search)))

    def metrics_page(names_tenants: str) -> bytes:
        gateway.metrics.keep_only(gateway.tenant_names())
        return gateway.metrics.page(names_tenants=bool(names_tenants))

    def follow_reload(reloaded_number: str) -> bytes:
        if reloaded_number != str(gateway.processes.number):
            gateway.reload_soon()
        return b""

    def follow_accounts(asked: str) -> bytes:
        step, since_s = asked.split()
        return b"behind" if gateway.accounts and gateway.accounts.hurry(step, float(since_s)) else b""

    return {
        "accounts": follow_accounts,
        "keys": gateway.trade_keys,
        "metrics": metrics_page,
        "recent": recent,
        "request": request,
        "requests": requests,
        "reload": follow_reload,
    }


async def read_arguments(gateway: Gateway, ctx: RequestContext, shape: type[_Arguments]) -> _Arguments:
    """An admin route takes its arguments from the query, the body, or both."""
    given = dict(ctx.http.query) | (await read_json(gateway, ctx) if ctx.http.can_read_body else {})
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None


def chosen_pool(gateway: Gateway, model: str | None, is_meant: Callable[[Pool], bool]) -> Pool:
    """The pool that is named, or the only one, or the only one for which `is_meant` holds."""
    pools = gateway.catalog.pools
    found = [pool for name, pool in pools.items() if not model or name == model]
    if len(found) > 1:
        found = list(filter(is_meant, found))
    if len(found) != 1:
        raise RequestError(f"Name one of the models that have workers: {', '.join(pools)}.", param="model")
    return found[0]


def _rows(pool: Pool) -> list[JsonObject]:
    return [worker.describe() | {"model": pool.name} for worker in pool.fleet.workers.values()]


def _sum(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return sum(map(Counter, counts), Counter[str]())


def _describe_database(gateway: Gateway) -> JsonObject | None:
    if gateway.accounts is None:
        return None
    ledger = gateway.accounts.ledger
    return {
        "problem": gateway.accounts.problem,
        "dropped_requests": ledger.dropped_requests,
        "prices": ledger.prices,
    }


def _describe_model(pool: Pool) -> JsonObject:
    return {
        "name": pool.name,
        "policy": pool.settings.policy,
        "render_version": pool.renderer.render_version,
        "engines": pool.renderer.engines,
        "context_tokens": pool.context_tokens,
        "queue_length": pool.scheduler.queue_length,
        "wanted_workers": pool.scheduler.wanted_workers(time.monotonic()),
        "workers": _rows(pool),
    }


@cache
def _page_files() -> dict[str, bytes]:
    folder = resources.files(__package__) / "status"
    return {
        file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith(tuple(_PAGE_TYPES))
    }
