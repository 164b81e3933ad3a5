"""Who is calling: API keys, tenants and their cache salts, and the guard on the admin routes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.loopback import host_name, is_loopback
from warmroute.settings import Settings, TenantSettings

ADMIN, VIEWER = "admin", "viewer"  # the roles of operators
FILE_KEY_PREFIX = "file_"
NOT_SENDABLE = "has a space, a line end or a character that is not ASCII"
_HIGH, _NORMAL, _LOW = range(3)
_PRIORITIES = {"high": _HIGH, "normal": _NORMAL, "low": _LOW}
DEFAULT_TENANT = "default"
_DERIVED_SALT_PREFIX = "warmroute1-"
_SALT_THAT_VLLM_TAKES = re.compile(r"[^@/\\\x00]{1,128}")
_SENDABLE_KEY = re.compile(r"[!-~]+")
_API, _ADMIN = "the API", "/admin"
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


class Tenant(Struct, frozen=True, kw_only=True):
    name: str
    priority: int = _NORMAL  # 0 high, 1 normal, 2 low
    may_raise_priority: bool = False
    models: tuple[str, ...] = ("*",)
    cache_scope: str | None = None  # who shares its cached prefixes. None: all requests that have no salt
    # Whose stored responses it reads. It stores its own under the first. None of these has a colon.
    owners: tuple[str, ...] = (DEFAULT_TENANT,)
    is_declared: bool = False  # False for `default`, whose callers have only the name in common
    key_id: str = ""  # of the key that was presented, on a router with a database

    @classmethod
    def of(cls, declared: TenantSettings, generation: str = "") -> "Tenant":
        """`generation` keeps it from the cache and responses of an earlier tenant of its name."""
        owner = f"{declared.name}/{generation}" if generation else declared.name
        return cls(
            name=declared.name,
            priority=_PRIORITIES[declared.priority],
            models=tuple(declared.models),
            cache_scope=f"group:{declared.cache_group}" if declared.cache_group else f"tenant:{owner}",
            owners=(owner,),
            is_declared=True,
        )

    def with_key(self, digest: bytes, key_id: str) -> "Tenant":
        """The tenant as the holder of one of its keys has it."""
        if self.is_declared:
            return replace(self, key_id=key_id)
        # What was stored under `default` itself, by an earlier release or without a key, has no one owner.
        owner = f"{self.name}/{digest.hex()[:32]}"
        return replace(self, key_id=key_id, cache_scope=f"key:{owner}", owners=(owner, self.name))

    def may_use(self, model: str) -> bool:
        return "*" in self.models or any(
            pattern == model or fnmatchcase(model, pattern) for pattern in self.models
        )

    def priority_for(self, requested: int | None) -> int:
        """The class of a request, given vLLM's `priority` field: 0 is usual and lower goes first."""
        if not requested:
            return self.priority
        if requested > 0:
            return _LOW
        return _HIGH if self.may_raise_priority else self.priority

    def salt(self, client_salt: str | None) -> str | None:
        """The worker's `cache_salt`. A client's own salt can only divide its tenant's cache further."""
        if self.cache_scope is None and (not client_salt or _passes_unchanged(client_salt)):
            return client_salt or None
        parts = json.dumps([self.cache_scope, client_salt or None]).encode()
        return _DERIVED_SALT_PREFIX + hashlib.sha256(parts).hexdigest()


_ANYONE = Tenant(name=DEFAULT_TENANT, may_raise_priority=True)


class Access:
    """Checks callers' keys. `headers` must ignore the case of names, as aiohttp's do."""

    def __init__(
        self, settings: Settings, stored_holder: Callable[[list[bytes]], Tenant | None] = lambda digests: None
    ) -> None:
        self._stored_holder = stored_holder  # looks among the database's keys
        self._bound_host = settings.server.host  # a reload cannot move the socket
        self._keyless = _keyless(settings, self._bound_host)
        self.reconfigure(settings)

    @property
    def requires_key(self) -> bool:
        return _API not in self._keyless

    def check(self, settings: Settings) -> None:
        """Raises the SetupError that `reconfigure` would, and changes nothing."""
        _check_keys(settings, self._bound_host)
        # A reload never opens the router: an empty or half-written file is valid TOML with no keys in it.
        if opened := _keyless(settings, self._bound_host) - self._keyless:
            raise SetupError(
                f"these settings would open {' and '.join(sorted(opened))} to callers without a key, which "
                "takes a restart. To shut a tenant out, keep its table with keys = []"
            )

    def is_laxer_than(self, settings: Settings) -> bool:
        """Whether these settings ask for a key somewhere that we do not."""
        return _keyless(settings, self._bound_host) < self._keyless

    def reconfigure(self, settings: Settings) -> None:
        self.check(settings)
        self._keyless = _keyless(settings, self._bound_host)
        self._tenants = {key_digest(key): tenant for key, tenant in _key_holders(settings)}
        self._operators = {key_digest(key): role for role, key in _operator_keys(settings).items()}

    def tenant(self, headers: Mapping[str, str]) -> Tenant:
        if _API in self._keyless:
            return _ANYONE
        # Only digests are compared, so the time taken says nothing of how near a guess came to a key.
        digests = _presented_digests(headers)
        for digest in digests:
            if tenant := self._tenants.get(digest):
                return tenant
        if tenant := self._stored_holder(digests):
            return tenant
        raise _unauthenticated("API key", presented=bool(digests))

    def is_in_settings(self, digest: bytes) -> bool:
        return digest in self._tenants or digest in self._operators

    def may_see_tenants(self, headers: Mapping[str, str]) -> bool:
        return not self.requires_key or not self._operators.keys().isdisjoint(_presented_digests(headers))

    def check_admin(self, headers: Mapping[str, str]) -> str:
        """The caller's role."""
        if self._operators:
            digests = _presented_digests(headers)
            if not (roles := {self._operators[digest] for digest in digests if digest in self._operators}):
                raise _unauthenticated("admin key", presented=bool(digests))
            return ADMIN if ADMIN in roles else VIEWER
        if _ADMIN not in self._keyless:
            raise RequestError(
                "The admin routes are off. Start the router with --admin-key to use them.", Fault.FORBIDDEN
            )
        if origin := _foreign_origin(headers):
            raise RequestError(
                f"Without --admin-key, the admin routes refuse a request {origin}.", Fault.FORBIDDEN
            )
        return ADMIN


def check_exposure(settings: Settings) -> None:
    """Refuses keys that cannot work, and an open port that was not asked for."""
    _check_keys(settings, settings.server.host)


def _keyless(settings: Settings, host: str) -> set[str]:
    """Which of the API and /admin need no key. With any tenant both do, even if it has no key left."""
    server = settings.server
    if server.api_key or settings.tenants or server.database:
        return set()
    return {_API, _ADMIN} if not _operator_keys(settings) and is_loopback(host) else {_API}


def _check_keys(settings: Settings, host: str) -> None:
    server = settings.server
    if _keyless(settings, host) and not (server.allow_unauthenticated or is_loopback(host)):
        raise SetupError(
            f"host {host!r} is beyond loopback and no API key is set: "
            "give --api-key, or --allow-unauthenticated to let in anyone who can reach the port"
        )
    names = [tenant.name for tenant in settings.tenants] + [DEFAULT_TENANT] * bool(server.api_key)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        hint = " (the holders of api_key have that name)" if twice == DEFAULT_TENANT else ""
        raise SetupError(f"two tenants have the name {twice!r}{hint}")
    for declared in settings.tenants:
        if declared.keys is None and not server.database:
            raise SetupError(f"tenant {declared.name!r} needs keys, or --database to keep them")
        if declared.budget is not None and not server.database:
            raise SetupError(
                f"the budget of tenant {declared.name!r} needs --database, which keeps its spending"
            )
    for role, key in _operator_keys(settings).items():
        if not is_sendable(key):
            raise SetupError(f"{role}_key {NOT_SENDABLE}")
    if server.viewer_key and server.viewer_key == server.admin_key:
        raise SetupError("viewer_key must differ from admin_key")
    holders: dict[str, str] = {}
    for key, tenant in _key_holders(settings):
        if not is_sendable(key):
            raise SetupError(f"one of the keys of tenant {tenant.name!r} {NOT_SENDABLE}")
        if holders.setdefault(key, tenant.name) != tenant.name:
            raise SetupError(f"tenants {holders[key]!r} and {tenant.name!r} have one of their keys in common")


def _operator_keys(settings: Settings) -> dict[str, str]:
    keys = {ADMIN: settings.server.admin_key, VIEWER: settings.server.viewer_key}
    return {role: key for role, key in keys.items() if key}


def is_sendable(key: str) -> bool:
    return _SENDABLE_KEY.fullmatch(key) is not None


def declared_tenants(settings: Settings) -> dict[str, tuple[TenantSettings, Tenant]]:
    """The settings' tenants by name. The holders of `api_key` count as one more."""
    tenants = {declared.name: (declared, Tenant.of(declared)) for declared in settings.tenants}
    if keys := settings.server.api_key:
        tenants[DEFAULT_TENANT] = (
            TenantSettings(name=DEFAULT_TENANT, keys=keys),
            Tenant(name=DEFAULT_TENANT),
        )
    return tenants


def _key_holders(settings: Settings) -> Iterator[tuple[str, Tenant]]:
    for declared, tenant in declared_tenants(settings).values():
        for key in declared.keys or ():
            digest = key_digest(key)
            key_id = FILE_KEY_PREFIX + digest.hex()[:8] if settings.server.database else ""
            yield key, tenant.with_key(digest, key_id)


def _passes_unchanged(client_salt: str) -> bool:
    imitates_ours = client_salt.startswith(_DERIVED_SALT_PREFIX)
    return not imitates_ours and _SALT_THAT_VLLM_TAKES.fullmatch(client_salt) is not None


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _presented_digests(headers: Mapping[str, str]) -> list[bytes]:
    """Anthropic's clients may fill both headers, one of them with a key meant for someone else."""
    scheme, _, credentials = headers.get("Authorization", "").partition(" ")
    keys = (credentials.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "").strip())
    return [key_digest(key) for key in keys if key]


def _unauthenticated(kind: str, *, presented: bool) -> RequestError:
    missing = f"No {kind} was given. Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
    return RequestError(f"The {kind} is not valid." if presented else missing, Fault.UNAUTHENTICATED)


def _foreign_origin(headers: Mapping[str, str]) -> str | None:
    """Where a request on loopback really comes from, if not from the operator or the router's own page."""
    host = headers.get("Host", "localhost")
    # A page whose DNS name was pointed at 127.0.0.1 counts as same-origin, and only Host gives it away.
    if not is_loopback(host_name(host)):
        return "whose Host is not localhost or a loopback address"
    own_origin = headers.get("Origin") in (None, f"http://{host}", f"https://{host}")
    if not own_origin or headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        return "made by another web page"
    if any(name in headers for name in _PROXY_HEADERS):
        return "that came through a proxy"
    return None
