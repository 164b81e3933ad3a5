"""The routes that operators use: health, metrics, the status page and /admin."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import cache
from importlib import resources

import msgspec
from aiohttp import web
from prometheus_client import generate_latest

from warmroute.cluster.worker_changes import WorkerAction
from warmroute.errors import Fault, RequestError, SetupError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.bodies import read_json, send_json
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.state import Gateway
from warmroute.gateway.telemetry.recent import Digest, ended_unix_s, summarize_window
from warmroute.request import JsonObject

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


class _WorkerChange(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    model: str | None = None
    kv_events: str | None = None


async def health(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await send_json(gateway, ctx, {"status": "ok"})


async def ready(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    if gateway.is_ready:
        return await send_json(gateway, ctx, {"status": "ready"})
    if gateway.drain.has_begun:
        raise RequestError("The router is shutting down.", Fault.UNAVAILABLE)
    if gateway.accounts and not gateway.accounts.keyring.is_loaded:
        raise RequestError("The router has not been able to read its database yet.", Fault.UNAVAILABLE)
    if gateway.access.requires_key:  # this route needs no key
        raise RequestError("No worker can take traffic. /admin/workers says why.", Fault.UNAVAILABLE)
    reasons = [pool.fleet.refusal().message for pool in gateway.catalog.pools.values()]
    raise RequestError(" ".join(reasons), Fault.UNAVAILABLE)


async def metrics(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    headers = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=await gateway.processes.metrics(), headers=headers)


async def home(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    """Claude Code probes this with HEAD, and people open it in a browser."""
    if "text/html" in ctx.http.headers.get("accept", ""):
        return web.Response(status=302, headers={"location": "status"})
    return await send_json(gateway, ctx, {"name": "warmroute", "status_page": "/status"})


async def status_page(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    if not ctx.path_id and ctx.http.path.endswith("/"):  # its links are relative, for proxies' sake
        return web.Response(status=302, headers={"location": "../status"})
    name = ctx.path_id or "index.html"
    if name not in _page_files():
        raise RequestError("The status page has no such file.", Fault.NOT_FOUND)
    content_type = _PAGE_TYPES[name.rpartition(".")[2]]
    return web.Response(
        body=_page_files()[name], content_type=content_type, charset="utf-8", headers=_PAGE_HEADERS
    )


async def status(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    answers = await gateway.processes.ask("recent")
    digests = [msgspec.json.decode(answer, type=Digest) for answer in answers.values()]
    records = sorted((each for digest in digests for each in digest.records), key=ended_unix_s, reverse=True)
    now_s = time.time()
    return await send_json(
        gateway,
        ctx,
        {
            "now_unix_s": now_s,
            "started_unix_s": gateway.started_unix_s,
            "ready": gateway.is_ready,
            "draining": gateway.drain.has_begun,
            "redis_up": gateway.replication.redis_up,
            "peer_count": gateway.replication.peer_count,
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
            "recent": records[:_RECORDS_SHOWN],
        },
    )


async def explain_request(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    for answer in (await gateway.processes.ask("request", ctx.path_id)).values():
        return await send_json(gateway, ctx, answer)
    raise RequestError("No recent request that has ended has this id on this router.", Fault.NOT_FOUND)


async def list_workers(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    return await send_json(
        gateway, ctx, [row for pool in gateway.catalog.pools.values() for row in _rows(pool)]
    )


async def change_worker(action: WorkerAction, gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    given = dict(ctx.http.query) | (await read_json(gateway, ctx) if ctx.http.can_read_body else {})
    try:
        change = msgspec.convert(given, _WorkerChange)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    model = _model_of(gateway, change)
    await gateway.replication.change_worker(model, action, change.url, change.kv_events)
    without_password = re.sub(r"[^/]*@", "", change.url)
    gateway.audit(f"worker.{action}", without_password, {"model": model}, ctx.http.remote)
    return await list_workers(gateway, ctx)


async def reload(gateway: Gateway, ctx: RequestContext) -> web.StreamResponse:
    async def reload_all() -> None:
        await gateway.reload()
        await gateway.processes.ask("reload", str(gateway.processes.number))

    try:
        await asyncio.shield(reload_all())  # a caller that hangs up must not leave it half done
    except SetupError as error:
        raise RequestError(f"The running configuration stays: {error}") from None
    return await send_json(gateway, ctx, {"status": "reloaded"})


def process_answers(gateway: Gateway) -> dict[str, Callable[[str], bytes]]:
    """What this process tells the others behind the same port."""

    def recent(_: str) -> bytes:
        return msgspec.json.encode(gateway.recent.digest(time.time() - _WINDOW_S, _RECORDS_SHOWN))

    def request(request_id: str) -> bytes:
        record = gateway.recent.get(request_id)
        return msgspec.json.encode(record) if record else b""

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
        "metrics": lambda _: generate_latest(gateway.metrics.registry),
        "recent": recent,
        "request": request,
        "reload": follow_reload,
    }


def _model_of(gateway: Gateway, change: _WorkerChange) -> str:
    pools = gateway.catalog.pools
    names = [change.model] if change.model else list(pools)
    if len(names) > 1:
        names = [name for name, pool in pools.items() if change.url in pool.fleet.workers]
    if len(names) != 1 or names[0] not in pools:
        raise RequestError(f"Name one of the models: {', '.join(pools)}.", param="model")
    return names[0]


def _rows(pool: Pool) -> list[JsonObject]:
    return [worker.describe() | {"model": pool.name} for worker in pool.fleet.workers.values()]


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
