"""Who is calling: API keys, tenants and their cache salts, and the guard on the admin routes."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from warmroute.errors import Fault, RequestError, SetupError
from warmroute.loopback import host_name, is_loopback
from warmroute.settings import Settings, TenantSettings
from warmroute.storage.rows import key_account

if TYPE_CHECKING:
    from warmroute.tenants.identity import IdentityProvider
    from warmroute.tenants.keyring import KeyRing

VIEWER = "viewer"  # the one operator who may change nothing
USER_PREFIX = "jwt:"  # with a user's name, it takes the place of a key's id
FILE_KEY_PREFIX = "file_"
NOT_SENDABLE = "has a space, a line end or a character that is not ASCII"
_HIGH, _NORMAL, _LOW = range(3)
_PRIORITIES = {"high": _HIGH, "normal": _NORMAL, "low": _LOW}
DEFAULT_TENANT = "default"
_DERIVED_SALT_PREFIX = "warmroute1-"
_SALT_THAT_VLLM_TAKES = re.compile(r"[^@/\\\x00]{1,128}")
_SENDABLE_KEY = re.compile(r"[!-~]+")
_LEAST_OPERATOR_KEY_CHARS = 16
_TOKEN = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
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
    key_id: str = ""  # of the key that was presented
    key_name: str = ""  # a stored key's name, or a token's user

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

    def with_key(self, digest: bytes, key_id: str, key_name: str = "") -> "Tenant":
        """The tenant as seen by the holder of one of its keys."""
        if self.is_declared:
            return replace(self, key_id=key_id, key_name=key_name)
        # Each plain key gets a cache and responses of its own. It can also read what was stored under
        # `default` itself, by an earlier release or without a key, since that has no single owner.
        owner = f"{self.name}/{digest.hex()[:32]}"
        return replace(
            self, key_id=key_id, key_name=key_name, cache_scope=f"key:{owner}", owners=(owner, self.name)
        )

    @property
    def accounts(self) -> tuple[str, str]:
        """The names under which its own limits and its key's are kept."""
        return self.name, key_account(self.key_id)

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

    def __init__(self, settings: Settings, keyring: "KeyRing | None" = None) -> None:
        self.identity: IdentityProvider | None = None
        self._keyring = keyring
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
        self._operators = {key_digest(key): name for name, key in _operator_keys(settings)}
        self._in_file = declared_tenants(settings)
        jwt = settings.server.jwt
        if self.identity and jwt and jwt.jwks_url == self.identity.settings.jwks_url:
            self.identity.settings = jwt
            return
        self.close()
        if jwt:
            from warmroute.tenants import identity  # its cryptography costs several megabytes

            self.identity = identity.IdentityProvider(jwt)

    def close(self) -> None:
        if self.identity:
            self.identity.close()
        self.identity = None

    async def learn_signing_key(self, headers: Mapping[str, str]) -> None:
        """Call it before a check, since a token may be signed with a key that its provider has just made."""
        if (
            self.identity
            and (token := _presented_token(headers))
            and not self.is_in_settings(key_digest(token))
        ):
            await self.identity.learn_key(token)

    def tenant(self, headers: Mapping[str, str]) -> Tenant:
        if _API in self._keyless:
            return _ANYONE
        # Only digests are compared, so the time taken says nothing of how near a guess came to a key.
        digests = _presented_digests(headers)
        for digest in digests:
            if tenant := self._tenants.get(digest):
                return tenant
        if self._keyring and (tenant := self._keyring.holder(digests)):
            return tenant
        if self.identity and (token := _presented_token(headers)):
            return self._tenant_of_user(*self.identity.verify(token))
        raise _unauthenticated("API key", presented=bool(digests))

    def _tenant_of_user(self, user: str, names: list[str]) -> Tenant:
        known = self._keyring.tenant_named if self._keyring else self._in_file.get
        # The holders of `api_key` have no limits, and a group that is named `default` must not join them.
        found = {name: each[1] for name in names if (each := known(name)) and each[1].is_declared}
        tenants = [
            found[name] for name in found if name not in self._in_file or self._in_file[name][0].keys != []
        ]
        if len(tenants) != 1:
            cause = "more than one tenant" if tenants else "no tenant that may use this router"
            raise RequestError(f"The token of {user} names {cause}.", Fault.UNAUTHENTICATED)
        return tenants[0].with_key(key_digest(USER_PREFIX + user), USER_PREFIX + user, user)

    def is_in_settings(self, digest: bytes) -> bool:
        return digest in self._tenants or digest in self._operators

    def may_see_tenants(self, headers: Mapping[str, str]) -> bool:
        return not self.requires_key or not self._operators.keys().isdisjoint(_presented_digests(headers))

    def check_admin(self, headers: Mapping[str, str]) -> str:
        """The operator's name. Keys of the file come first, so they work whatever else is down."""
        digests = _presented_digests(headers)
        if names := [self._operators[digest] for digest in digests if digest in self._operators]:
            # If both headers have a key, an admin's outranks the viewer's.
            return min(names, key=VIEWER.__eq__)
        admins = self.identity.settings.admins if self.identity else []
        if self.identity and admins and (token := _presented_token(headers)):
            if (user := self.identity.verify(token).user) not in admins:
                raise RequestError(f"{user} is not among the admins.", Fault.UNAUTHENTICATED)
            return USER_PREFIX + user
        if self._operators or admins:
            raise _unauthenticated("admin key", presented=bool(digests))
        if _ADMIN not in self._keyless:
            raise RequestError(
                "The admin routes are off. Start the router with --admin-key to use them.", Fault.FORBIDDEN
            )
        if origin := _foreign_origin(headers):
            raise RequestError(
                f"Without --admin-key, the admin routes refuse a request {origin}.", Fault.FORBIDDEN
            )
        return "local"


def check_exposure(settings: Settings) -> None:
    """Refuses keys that cannot work, and an open port that was not asked for."""
    _check_keys(settings, settings.server.host)


def _keyless(settings: Settings, host: str) -> set[str]:
    """Which of the API and /admin need no key. With any tenant both do, even if it has no key left."""
    server = settings.server
    if server.api_key or settings.tenants or server.database or server.jwt:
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
        if declared.keys is None and not (server.database or server.jwt):
            raise SetupError(f"tenant {declared.name!r} needs keys, a database or [jwt]")
        if declared.budget is not None and not server.database:
            raise SetupError(
                f"the budget of tenant {declared.name!r} needs --database, which keeps its spending"
            )
    operators = _operator_keys(settings)
    for name, key in operators:
        if not is_sendable(key):
            raise SetupError(f"{name}_key {NOT_SENDABLE}")
        if len(key) < _LEAST_OPERATOR_KEY_CHARS and not is_loopback(host):
            raise SetupError(
                f"{name}_key could be guessed: beyond loopback it needs {_LEAST_OPERATOR_KEY_CHARS} "
                "characters or more. Make one with: openssl rand -hex 24"
            )
    if any(len(set(column)) < len(operators) for column in zip(*operators, strict=True)):
        raise SetupError("admin_key, viewer_key and named_admin_keys have a key or a name in common")
    if VIEWER in server.named_admin_keys:
        raise SetupError(f"named_admin_keys: the name {VIEWER} is that of viewer_key")
    holders: dict[str, str] = {}
    for key, tenant in _key_holders(settings):
        if not is_sendable(key):
            raise SetupError(f"one of the keys of tenant {tenant.name!r} {NOT_SENDABLE}")
        if holders.setdefault(key, tenant.name) != tenant.name:
            raise SetupError(f"tenants {holders[key]!r} and {tenant.name!r} have one of their keys in common")


def _operator_keys(settings: Settings) -> list[tuple[str, str]]:
    server = settings.server
    keys = [("admin", server.admin_key), (VIEWER, server.viewer_key), *server.named_admin_keys.items()]
    return [(name, key) for name, key in keys if key]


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
            yield key, tenant.with_key(digest, FILE_KEY_PREFIX + digest.hex()[:8])


def _passes_unchanged(client_salt: str) -> bool:
    imitates_ours = client_salt.startswith(_DERIVED_SALT_PREFIX)
    return not imitates_ours and _SALT_THAT_VLLM_TAKES.fullmatch(client_salt) is not None


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _presented_digests(headers: Mapping[str, str]) -> list[bytes]:
    return list(map(key_digest, _presented_keys(headers)))


def _presented_keys(headers: Mapping[str, str]) -> list[str]:
    """Anthropic's clients may fill both headers, one of them with a key meant for someone else."""
    scheme, _, credentials = headers.get("Authorization", "").partition(" ")
    keys = (credentials.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "").strip())
    return [key for key in keys if key]


def _presented_token(headers: Mapping[str, str]) -> str | None:
    return next((key for key in _presented_keys(headers) if _TOKEN.fullmatch(key)), None)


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
