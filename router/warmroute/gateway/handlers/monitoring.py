"""The routes with which operators watch: health, metrics, the status page and recent requests."""

import time
from collections import Counter
from functools import cache
from importlib import resources

import msgspec
from aiohttp import web

from warmroute.errors import Fault, RequestError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.admin import worker_rows
from warmroute.gateway.http import cors
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.record import Record
from warmroute.gateway.state import Gateway
from warmroute.gateway.telemetry.recent import (
    OUTCOMES,
    RECORDS_SHOWN,
    Digest,
    Search,
    describe,
    ended_unix_s,
    summarize_window,
)
from warmroute.request import JsonObject
from warmroute.tenants.access import VIEWER

_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def health(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    return {"status": "ok"}


async def ready(gateway: Gateway, ctx: RequestContext) -> JsonObject:
    if (reason := gateway.why_not_ready()) is not None:
        raise RequestError(reason, Fault.UNAVAILABLE)
    return {"status": "ready"}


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
        "ready": gateway.why_not_ready() is None,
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
        "prefill_ahead_tokens": sum((Counter(digest.ahead_tokens) for digest in digests), Counter[str]()),
        "recent": [describe(record) for record in records[:RECORDS_SHOWN]],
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
        "workers": worker_rows(pool),
    }


@cache
def _page_files() -> dict[str, bytes]:
    folder = resources.files(__package__) / "status"
    return {
        file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith(tuple(_PAGE_TYPES))
    }
