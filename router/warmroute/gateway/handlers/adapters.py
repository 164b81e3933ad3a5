"""/admin/adapters: the LoRA adapters that the router keeps loaded on a model's workers."""

from typing import Annotated

import msgspec

from warmroute.errors import Fault, RequestError
from warmroute.fleet.adapters import public_name
from warmroute.gateway.context import RequestContext
from warmroute.gateway.handlers.admin import chosen_pool, read_arguments
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.state import Gateway
from warmroute.request import JsonObject

_Path = Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f]{1,4096}\Z")]


class _Registration(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^\w[\w./+@-]{0,127}\Z")]
    path: _Path
    model: str | None = None


class _Deletion(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str | None = None  # ignored, and allowed so that the body that registered it can be sent again
    model: str | None = None


async def list_adapters(gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    pools = gateway.catalog.pools.values()
    return [row | {"model": pool.name} for pool in pools for row in pool.fleet.adapters.describe()]


async def register_adapter(gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    given = await read_arguments(gateway, ctx, _Registration)
    pool = chosen_pool(gateway, given.model, lambda pool: given.name in pool.fleet.adapters.names)
    if public_name(given.name) != given.name:
        raise RequestError(
            "The router gives such names to adapters on workers. Choose another.", param="name"
        )
    if given.name in _other_names(gateway, pool):
        raise RequestError(
            f"{given.name!r} already names a model, an alias or another's adapter.", param="name"
        )
    await pool.fleet.adapters.register(given.name, given.path)
    gateway.audit("adapter.add", given.name, {"model": pool.name, "path": given.path}, ctx.caller)
    await gateway.replication.share_admin_changes()
    return await list_adapters(gateway, ctx)


async def delete_adapter(gateway: Gateway, ctx: RequestContext) -> list[JsonObject]:
    given = await read_arguments(gateway, ctx, _Deletion)
    if not any(given.name in pool.fleet.adapters.names for pool in gateway.catalog.pools.values()):
        raise RequestError(
            f"No adapter is registered as {given.name[:200]!r}.", Fault.NOT_FOUND, param="name"
        )
    pool = chosen_pool(gateway, given.model, lambda pool: given.name in pool.fleet.adapters.names)
    await pool.fleet.adapters.delete(given.name)
    gateway.audit("adapter.remove", given.name, {"model": pool.name}, ctx.caller)
    await gateway.replication.share_admin_changes()
    return await list_adapters(gateway, ctx)


def _other_names(gateway: Gateway, own: Pool) -> set[str]:
    settings = gateway.settings
    names = {name for each in settings.models for name in (each.served_name, *each.alias)}
    names |= {name for each in settings.upstreams for name in (each.served_name, *each.alias)}
    names |= {each.name for each in settings.aliases}
    return names.union(
        *(pool.fleet.adapters.names for pool in gateway.catalog.pools.values() if pool is not own)
    )
