"""The models that the router serves, and the names that lead to them."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from warmroute.errors import Fault, RequestError
from warmroute.gateway.models.pool import Pool
from warmroute.tenants.access import Tenant


class Catalog:
    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}  # replaced whole, never changed, since threads read it

    def find(self, name: str | None, tenant: Tenant) -> tuple[Pool, str | None]:
        """The pool for a request's `model`, and the adapter if the name is an adapter's."""
        if not name:
            usable = [pool for pool in self.pools.values() if tenant.may_use(pool.name)]
            if len(usable) != 1:
                raise RequestError(f"Name a model: {self._choices(tenant)}.", param="model")
            return usable[0], None
        matches = self._matches(name)
        first = match = next(matches, None)
        while match is not None:
            pool, adapter = match
            if tenant.may_use(pool.name) or (adapter is not None and tenant.may_use(adapter)):
                return match
            match = next(matches, None)
        if first is not None:
            raise RequestError(
                f"This key may not use the model `{name[:200]}`.", Fault.FORBIDDEN, param="model"
            )
        message = f"The model `{name[:200]}` does not exist. Available: {self._choices(tenant)}."
        raise RequestError(message, Fault.UNKNOWN_MODEL, param="model")

    def names(self, tenant: Tenant) -> dict[str, Pool]:
        """The names that a tenant can ask for, without the wildcards."""
        return {
            name: pool
            for pool in self.pools.values()
            for name in (pool.name, *pool.fleet.adapters, *pool.settings.alias)
            if "*" not in name
            and (tenant.may_use(pool.name) or (name in pool.fleet.adapters and tenant.may_use(name)))
        }

    def _matches(self, name: str) -> Iterator[tuple[Pool, str | None]]:
        pools = self.pools
        if name in pools:
            yield pools[name], None
            return
        if adapters := [(pool, name) for pool in pools.values() if name in pool.fleet.adapters]:
            yield from adapters
            return
        # The most specific alias wins, so that `claude-haiku-*` and `claude-*` work in any order.
        aliases = [(alias, pool) for pool in pools.values() for alias in pool.settings.alias]
        for alias, pool in sorted(aliases, key=lambda entry: ("*" in entry[0], -len(entry[0]))):
            if alias == name or fnmatchcase(name, alias):
                yield pool, None

    def _choices(self, tenant: Tenant) -> str:
        return ", ".join(self.names(tenant)) or "none"
