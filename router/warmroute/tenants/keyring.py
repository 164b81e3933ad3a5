"""This process's copy of the database's tenants and keys. Requests read it, and never the database."""

import logging
import time
from typing import NamedTuple

import msgspec

from warmroute.errors import Fault, RequestError
from warmroute.settings import Settings, TenantSettings
from warmroute.storage.rows import Changes, KeyRow, key_account
from warmroute.tenants.access import Tenant, declared_tenants

_log = logging.getLogger(__name__)

_REFUSALS = {
    "revoked": "The API key was revoked.",
    "expired": "The API key has expired.",
    "orphaned": "The API key's tenant no longer exists.",
    "shut_out": "The API key's tenant is shut out.",
}


class _Departure(NamedTuple):
    """A tenant that a reload has taken out of the file."""

    keys: list[str] | None
    unix_s: float

    def is_same_tenant(self, returning: TenantSettings) -> bool:
        """Only the keys tell a tenant that is put back from a new one that takes its name."""
        return self.keys == returning.keys or not set(self.keys or ()).isdisjoint(returning.keys or ())


class KeyRing:
    def __init__(self, settings: Settings) -> None:
        self.is_loaded = False
        self.keys: dict[str, KeyRow] = {}  # by id
        self._by_digest: dict[bytes, KeyRow] = {}
        self._stored: dict[str, tuple[TenantSettings, Tenant]] = {}
        self.in_file = declared_tenants(settings)
        self._departures: dict[str, _Departure] = {}
        # The file's tenants that have taken an earlier one's name, with when that one left.
        self.replaced_unix_s: dict[str, float] = {}

    def tenant_settings(self) -> list[TenantSettings]:
        """The file's tenants hide stored ones of the same name."""
        return [settings for settings, _ in (self._stored | self.in_file).values()]

    def tenant_named(self, name: str) -> tuple[TenantSettings, Tenant] | None:
        return self.in_file.get(name) or self._stored.get(name)

    def key_limits(self) -> list[TenantSettings]:
        """The limits of each key that has any, as those of a tenant that is named for the key's account."""
        return [
            TenantSettings(
                name=key_account(key.id),
                requests_per_minute=key.requests_per_minute,
                tokens_per_minute=key.tokens_per_minute,
                budget=key.budget,
                budget_period=key.budget_period,
            )
            for key in self.keys.values()
            if key.requests_per_minute or key.tokens_per_minute or key.budget is not None
        ]

    def reconfigure(self, settings: Settings) -> None:
        before, self.in_file = self.in_file, declared_tenants(settings)
        for name in before.keys() - self.in_file.keys():
            self._departures[name] = _Departure(before[name][0].keys, time.time())
        for name in self._departures.keys() & self.in_file.keys():
            departure = self._departures.pop(name)
            if not departure.is_same_tenant(self.in_file[name][0]) and name not in self._stored:
                self.replaced_unix_s[name] = departure.unix_s

    def has_left_file(self, tenant: TenantSettings) -> bool:
        departure = self._departures.get(tenant.name)
        return departure is not None and bool(tenant.keys) and departure.is_same_tenant(tenant)

    def apply(self, changes: Changes) -> None:
        if changes.is_whole:
            self.keys, self._by_digest, self._stored = {}, {}, {}
        for name, encoded, generation in changes.tenants:
            self._stored.pop(name, None)
            self._departures.pop(name, None)
            if encoded is None:  # it was deleted
                continue
            try:
                settings = msgspec.json.decode(encoded, type=TenantSettings)
                self._stored[name] = settings, Tenant.of(settings, generation)
            except msgspec.DecodeError as error:
                _log.error("tenant %s is shut out, since its stored settings are unreadable: %s", name, error)
        for key in changes.keys:
            self.keys[key.id] = self._by_digest[key.digest] = key
        self.is_loaded = True

    def state_of(self, key: KeyRow) -> str:
        if key.revoked_unix_s is not None or key.created_unix_s <= self.replaced_unix_s.get(key.tenant, 0):
            return "revoked"
        if key.expires_unix_s is not None and key.expires_unix_s <= time.time():
            return "expired"
        if declared := self.in_file.get(key.tenant):
            return "shut_out" if declared[0].keys == [] else "active"
        return "active" if key.tenant in self._stored else "orphaned"

    def holder(self, digests: list[bytes]) -> Tenant | None:
        """The tenant of the first key that works. A key that has stopped working is refused, with why."""
        if digests and not self.is_loaded:  # a 401 would make the client give up on a good key
            raise RequestError("The router has not been able to read its keys yet.", Fault.UNAVAILABLE)
        state = None
        for digest in digests:
            if (key := self._by_digest.get(digest)) and (state := self.state_of(key)) == "active":
                _, tenant = self.in_file.get(key.tenant) or self._stored[key.tenant]
                return tenant.with_key(digest, key.id, key.name)
        if state:
            raise RequestError(_REFUSALS[state], Fault.UNAUTHENTICATED)
        return None
