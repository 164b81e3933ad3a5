"""What a reload does to the models: which pools go on, and which tenants lose a model."""

from warmroute.gateway.models.catalog import Catalog
from warmroute.gateway.models.pool import Pool
from warmroute.settings import ModelSettings, RenderSettings, Settings, TenantSettings
from warmroute.tenants.access import DEFAULT_TENANT, Tenant

# A change to rendering would make every running worker mismatch at once, so it needs new routers.
FIXED_MODEL_KEYS = tuple(name for name in RenderSettings.__struct_fields__ if name != "served_model_name")


def kept_pools(catalog: Catalog, settings: Settings) -> dict[str, Pool]:
    """The running pools that go on, by their names in `settings`. Some may have been renamed."""
    names = {model.served_name for model in settings.models}
    kept = {name: pool for name, pool in catalog.pools.items() if name in names}
    for model in settings.models:
        for pool in catalog.pools.values():
            if pool not in kept.values() and _is_same_model(pool.settings, model):
                kept.setdefault(model.served_name, pool)
    return kept


class UsableModels:
    """The names that each tenant can ask for before a reload."""

    def __init__(self, catalog: Catalog, tenants: list[TenantSettings]) -> None:
        self._names = [(tenant, set(catalog.names(Tenant.of(tenant)))) for tenant in tenants]

    def losses(self, catalog: Catalog, tenants: list[TenantSettings]) -> list[str]:
        """A warning for each tenant that has lost a name which others still have, or has none left."""
        served, warnings = catalog.names(Tenant(name=DEFAULT_TENANT)).keys(), []
        patterns = {tenant.name: tenant.models for tenant in tenants}
        for tenant, had in self._names:
            has = catalog.names(Tenant.of(tenant)).keys()
            lost = (had & served) - has if has else had
            if lost and patterns.get(tenant.name) == tenant.models:  # a change to its own list is meant
                warnings.append(
                    f"tenant {tenant.name} can no longer use {', '.join(sorted(lost))}: its models must name "
                    f"one of {', '.join([*catalog.pools, *catalog.upstreams])}, not an alias"
                )
        return warnings


def _is_same_model(old: ModelSettings, new: ModelSettings) -> bool:
    shares_workers = old.worker == new.worker or not set(old.worker).isdisjoint(new.worker)
    return shares_workers and all(getattr(old, key) == getattr(new, key) for key in FIXED_MODEL_KEYS)
