"""/admin/workers and /admin/reload, and how an admin route reads its arguments."""

import asyncio
import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from warmroute.cluster.worker_changes import WorkerAction
from warmroute.errors import RequestError, SetupError
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.bodies import read_json
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject

_Arguments = TypeVar("_Arguments")


class WorkerChange(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    model: str | None = None
    kv_events: str | None = None


async def list_workers(gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    return [row for pool in gateway.catalog.pools.values() for row in worker_rows(pool)]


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


def worker_rows(pool: Pool) -> list[JsonObject]:
    return [worker.describe() | {"model": pool.name} for worker in pool.fleet.workers.values()]
