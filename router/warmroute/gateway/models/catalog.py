"""The models that the router serves, and the names that lead to them."""

import asyncio
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from warmroute.errors import Fault, RequestError
from warmroute.gateway.models.affinity import by_preference, conversation_key
from warmroute.gateway.models.aliases import WeightedAlias
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.models.upstream_pool import UpstreamPool
from warmroute.request import Request, WorkerRoute
from warmroute.settings import Settings
from warmroute.tenants.access import Tenant

Model = Pool | UpstreamPool


class Choice(NamedTuple):
    model: Model
    adapter: str | None = None


class Card(NamedTuple):
    """What /v1/models says of a name."""

    context_tokens: int | None
    parent: str | None


class Catalog:
    def __init__(self) -> None:
        # Threads read these, so each is replaced whole and never changed.
        self.pools: dict[str, Pool] = {}
        self.upstreams: dict[str, UpstreamPool] = {}
        self._models: dict[str, Model] = {}
        self._weighted: list[WeightedAlias] = []
        self._exact_aliases: dict[str, list[Choice | WeightedAlias]] = {}
        self._wildcard_aliases: list[tuple[str, Choice | WeightedAlias]] = []
        self._retiring: dict[Model, asyncio.Task[None]] = {}

    def follow(self, settings: Settings, pools: dict[str, Pool]) -> None:
        """Takes settings that `check_catalog` has passed. A model that is dropped closes once it is idle."""
        old_models = self._models.values()
        kept = {name: pool for name, pool in self.upstreams.items() if pool.settings in settings.upstreams}
        for upstream in kept.values():
            upstream.forget()
        self.pools = pools
        self.upstreams = {
            each.served_name: kept.get(each.served_name) or UpstreamPool(each) for each in settings.upstreams
        }
        self._models = {**self.pools, **self.upstreams}
        self._weighted = [WeightedAlias(each) for each in settings.aliases]
        self._index_aliases()
        for model in set(old_models).difference(self._models.values()):
            self._retiring[model] = asyncio.create_task(self._retire(model))

    async def close(self) -> None:
        for task in self._retiring.values():
            task.cancel()
        await asyncio.gather(*(model.close() for model in (*self._models.values(), *self._retiring)))

    def choose(self, request: Request, tenant: Tenant) -> Choice:
        """The model for a request. A weighted alias also fills in its defaults."""
        found = self._resolve(request.model, tenant)
        if isinstance(found, Choice):
            return found
        weights = self._weights(found, tenant)
        if request.route is WorkerRoute.EMBEDDINGS and len(weights) > 1:
            message = f"Vectors of different models cannot be compared. Name one of {', '.join(weights)}."
            raise RequestError(message, param="model")
        name = by_preference(conversation_key(request, tenant.name), weights)[0]
        found.fill_in(request)
        return Choice(self._models[name])

    def fallbacks(self, choice: Choice, tenant: Tenant) -> list[Choice]:
        """The model's own fallbacks. To follow theirs too could send prompts where nobody meant to."""
        if choice.adapter or not choice.model.settings.fallback:  # no other model has the adapter's weights
            return []
        models, names = self._models, dict.fromkeys(choice.model.settings.fallback)
        names.pop(choice.model.name, None)
        return [Choice(models[name]) for name in names if name in models and tenant.may_use(name)]

    def pool(self, name: str | None, tenant: Tenant) -> Pool:
        """The pool that a name most likely leads to. An upstream model is refused."""
        return pool_of(self._choices_of(name, tenant)[0].model)

    def card(self, name: str, tenant: Tenant) -> Card:
        models = [choice.model for choice in self._choices_of(name, tenant)]
        context_tokens = min(filter(None, (model.context_tokens for model in models)), default=None)
        return Card(context_tokens, None if name == models[0].name else models[0].name)

    def names(self, tenant: Tenant) -> dict[str, Model]:
        """The names that a tenant can ask for, without the wildcards."""
        names: dict[str, Model] = {}
        for model in self._models.values():
            adapters = model.fleet.adapters.names if isinstance(model, Pool) else {}
            for name in (model.name, *adapters, *model.settings.alias):
                if tenant.may_use(name if name in adapters else model.name):
                    names[name] = model
        for alias in self._weighted:
            if weights := self._weights(alias, tenant):
                names[alias.name] = self._models[max(weights, key=weights.__getitem__)]
        return {name: model for name, model in names.items() if "*" not in name}

    def _index_aliases(self) -> None:
        aliases: list[tuple[str, Choice | WeightedAlias]] = [(each.name, each) for each in self._weighted]
        aliases += [(alias, Choice(each)) for each in self._models.values() for alias in each.settings.alias]
        exact: dict[str, list[Choice | WeightedAlias]] = {}
        for alias, match in aliases:
            exact.setdefault(alias, []).append(match)
        self._exact_aliases = exact
        # The most specific alias wins, so that `claude-haiku-*` and `claude-*` work in any order.
        wildcards = [entry for entry in aliases if re.search(r"[*?[]", entry[0])]
        self._wildcard_aliases = sorted(wildcards, key=lambda entry: ("*" in entry[0], -len(entry[0])))

    async def _retire(self, model: Model) -> None:
        await asyncio.sleep(1)  # a request that is still being prepared does not show as work yet
        while not model.is_idle:
            await asyncio.sleep(1)
        await model.close()
        del self._retiring[model]

    def _choices_of(self, name: str | None, tenant: Tenant) -> list[Choice]:
        """All that a name may lead to, the likeliest first."""
        found = self._resolve(name, tenant)
        if isinstance(found, Choice):
            return [found]
        weights = self._weights(found, tenant)
        return [Choice(self._models[each]) for each in sorted(weights, key=lambda each: -weights[each])]

    def _resolve(self, name: str | None, tenant: Tenant) -> Choice | WeightedAlias:
        if not name:
            usable = [model for model in self._models.values() if tenant.may_use(model.name)]
            if len(usable) != 1:
                raise RequestError(f"Name a model: {self._listed(tenant)}.", param="model")
            return Choice(usable[0])
        exists = False
        for match in self._matches(name):
            exists = True
            if isinstance(match, WeightedAlias):
                if self._weights(match, tenant):
                    return match
            elif tenant.may_use(match.adapter or match.model.name):
                return match
        if exists:
            raise RequestError(
                f"This key may not use the model `{name[:200]}`.", Fault.FORBIDDEN, param="model"
            )
        message = f"The model `{name[:200]}` does not exist. Available: {self._listed(tenant)}."
        raise RequestError(message, Fault.UNKNOWN_MODEL, param="model")

    def _matches(self, name: str) -> Iterator[Choice | WeightedAlias]:
        if model := self._models.get(name):
            yield Choice(model)
            return
        if adapters := [
            Choice(pool, name) for pool in self.pools.values() if name in pool.fleet.adapters.names
        ]:
            yield from adapters
            return
        yield from self._exact_aliases.get(name, ())
        # Whoever asks for an adapter that has gone must not get other weights through a wildcard.
        if not any(name in pool.fleet.adapters.known_names for pool in self.pools.values()):
            yield from (match for alias, match in self._wildcard_aliases if fnmatchcase(name, alias))

    def _weights(self, alias: WeightedAlias, tenant: Tenant) -> dict[str, float]:
        models = self._models
        return {
            name: weight for name, weight in alias.weights.items() if name in models and tenant.may_use(name)
        }

    def _listed(self, tenant: Tenant) -> str:
        return ", ".join(self.names(tenant)) or "none"


def check_catalog(settings: Settings) -> None:
    """Raises SetupError for an upstream or an alias that cannot be used."""
    for upstream in settings.upstreams:
        UpstreamPool(upstream)
    for alias in settings.aliases:
        WeightedAlias(alias)


def pool_of(model: Model) -> Pool:
    if isinstance(model, UpstreamPool):
        raise RequestError(f"`{model.name}` is an upstream model, whose tokens are not known.", param="model")
    return model
