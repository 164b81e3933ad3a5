"""An operator's changes to tenants and keys: checked, committed with an audit entry, and read back."""

import contextlib
import re
import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from sqlalchemy import Connection

from warmroute.config import explain
from warmroute.errors import Fault, RequestError
from warmroute.request import JsonObject
from warmroute.settings import TENANT_NAME_RULE, Amount, TenantSettings
from warmroute.storage import accounts as statements
from warmroute.storage.rows import AuditEntry, Caller, KeyRow, TenantRow, key_account
from warmroute.tenants.access import NOT_SENDABLE, Access, is_sendable, key_digest
from warmroute.tenants.accounts import Accounts
from warmroute.tenants.budgets import day_of, reset_time

_Result = TypeVar("_Result")
_Shape = TypeVar("_Shape", bound=msgspec.Struct)

_CHANGE_TIMEOUT_S = 5.0
_READ_ONLY = ("source", "spent", "resets_at")  # ignored, so that a GET's reply can be edited and sent back
_NAME_TAKEN = "A tenant has this name already."
_KEY_LIMITS = ("budget", "budget_period", "requests_per_minute", "tokens_per_minute")
_LONGEST_NAME = 200
_HIGHEST_LIMIT = 10**15
_MOST_IMPORTED_KEYS = 1000
_LATEST_UNIX_S = 32_503_680_000  # the year 3000; a later time is most likely in milliseconds
_TENANT_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9_.-]{1,64}")  # not "." or "..", which no URL path can hold


_Rate = Annotated[int, msgspec.Meta(gt=0, le=_HIGHEST_LIMIT)]


class _Named(msgspec.Struct):
    name: str


class _KeyTerms(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """What can be changed in a key."""

    expires_at: float | str | None = None
    budget: Amount | None = None
    budget_period: Literal["day", "month"] = "month"
    requests_per_minute: _Rate | None = None
    tokens_per_minute: _Rate | None = None


class _NewKey(_KeyTerms, kw_only=True, forbid_unknown_fields=True):
    tenant: str
    name: str = ""
    sha256: str | None = None


class _KeyImport(msgspec.Struct, forbid_unknown_fields=True):
    keys: Annotated[list[JsonObject], msgspec.Meta(max_length=_MOST_IMPORTED_KEYS)]


class Registry:
    """Serves /admin/tenants, /admin/keys and /admin/audit."""

    def __init__(self, accounts: Accounts, access: Access) -> None:
        self._accounts = accounts
        self._keyring = accounts.keyring
        self._access = access
        self._thread = accounts.database.new_thread()

    async def tenants(self) -> list[JsonObject]:
        await self._catch_up()
        tenants = sorted(self._keyring.tenant_settings(), key=lambda tenant: tenant.name)
        return [self._describe_tenant(tenant) for tenant in tenants]

    async def put_tenant(self, name: str, body: JsonObject, caller: Caller) -> JsonObject:
        """Creates the tenant, or replaces all its settings."""
        return await self._save_tenant("put", name, body, caller)

    async def patch_tenant(self, name: str, body: JsonObject, caller: Caller) -> JsonObject:
        """Changes only the given settings, of a tenant that exists."""
        return await self._save_tenant("patch", name, body, caller)

    async def create_tenant(self, body: JsonObject, caller: Caller) -> JsonObject:
        name = _convert(body, _Named).name
        if name in self._keyring.in_file:
            raise RequestError(_NAME_TAKEN, param="name")
        return await self._save_tenant("create", name, body, caller)

    async def delete_tenant(self, name: str, caller: Caller) -> None:
        self._check_changeable(name)
        entry = AuditEntry(time.time(), "tenant.delete", name, {}, *caller)
        await self._change(lambda connection: statements.delete_tenant(connection, name, entry))

    async def keys(self, tenant: str | None) -> list[KeyRow]:
        await self._catch_up()
        keys = [key for key in self._keyring.keys.values() if tenant in (None, key.tenant)]
        return sorted(keys, key=lambda key: key.created_unix_s)

    async def create_key(self, body: JsonObject, caller: Caller) -> JsonObject:
        """The answer has the key itself, unless an existing one was given by its `sha256`."""
        secret = f"wr-{secrets.token_hex(24)}" if body.get("sha256") is None else None
        added = await self._add_keys([self._new_key(body, secret)], caller)
        if not added:
            raise RequestError("The tenant has this key already.", param="sha256")
        return self.describe_key(added[0]) | ({"key": secret} if secret else {})

    async def import_keys(self, body: JsonObject, caller: Caller) -> JsonObject:
        """Takes all or none. It skips those that their tenants have already, so it can be repeated."""
        keys: dict[bytes, KeyRow] = {}
        for given in _convert(body, _KeyImport).keys:
            try:
                key = self._new_key(given, None)
                if keys.setdefault(key.digest, key) is not key:
                    raise RequestError("It is given twice.", param="sha256")
            except RequestError as error:
                which = str(given.get("sha256"))[:8]
                raise RequestError(f"The key {which!a}: {error.message}", param=error.param) from None
        added = await self._add_keys(list(keys.values()), caller)
        return {"imported": len(added), "skipped": len(keys) - len(added)}

    async def change_key(self, key_id: str, body: JsonObject, caller: Caller) -> JsonObject:
        """Changes only the fields that are given."""
        terms = _convert(body, _KeyTerms)
        if not body:
            raise RequestError(f"Give one or more of {', '.join(_KeyTerms.__struct_fields__)}.")
        values = {name: getattr(terms, name) for name in _KEY_LIMITS if name in body}
        action, details = "key.change" if values else "key.expire", dict(values)
        if "expires_at" in body:
            values["expires_unix_s"] = _unix_s_of(terms.expires_at)
            details["expires_at"] = _time_text(values["expires_unix_s"])
        return await self._change_key(values, AuditEntry(time.time(), action, key_id, details, *caller))

    async def revoke_key(self, key_id: str, caller: Caller) -> JsonObject:
        entry = AuditEntry(time.time(), "key.revoke", key_id, {}, *caller)
        return await self._change_key({"revoked_unix_s": entry.unix_s}, entry)

    async def audit(self, before_id: int, limit: int) -> list[JsonObject]:
        await self._accounts.try_briefly(self._accounts.write)
        read = partial(statements.read_audit, before_id=before_id, limit=limit)
        entries = await self._thread.run_for_request(read, _CHANGE_TIMEOUT_S)
        return [
            {"id": number, "time": _time_text(entry.unix_s), "action": entry.action, "subject": entry.subject}
            | {"details": entry.details, "address": entry.address, "actor": entry.actor}
            for number, entry in entries
        ]

    def describe_key(self, key: KeyRow) -> JsonObject:
        return {
            "id": key.id,
            "tenant": key.tenant,
            "name": key.name,
            "state": self._keyring.state_of(key),
            "created_at": _time_text(key.created_unix_s),
            "expires_at": _time_text(key.expires_unix_s),
            "revoked_at": _time_text(key.revoked_unix_s),
            **{name: getattr(key, name) for name in _KEY_LIMITS},
            **self._spending(key_account(key.id), key.budget_period),
        }

    async def _save_tenant(
        self, how: Literal["put", "patch", "create"], name: str, body: JsonObject, caller: Caller
    ) -> JsonObject:
        self._check_changeable(name)
        body = {key.replace("-", "_"): value for key, value in body.items() if key not in _READ_ONLY}
        if body.get("name", name) != name:
            raise RequestError("The name in the body is not the one in the path.", param="name")
        given = _checked_tenant({"name": name} | body)
        keys = None if given.keys is None else self._imported_keys(name, given.keys)
        # A tenant that moves from the file into the database keeps its cache and responses. Any other starts
        # afresh.
        generation = "" if self._keyring.has_left_file(given) else secrets.token_hex(8)

        def save(connection: Connection) -> TenantSettings:
            # The database's row is the base, since our copy may lack another replica's change.
            stored = statements.lock_tenant(connection, name, must_exist=how == "patch")
            if stored and how == "create":
                raise RequestError(_NAME_TAKEN, param="name")
            before = _readable_tenant(stored)
            if how == "patch" and before is None:
                raise RequestError(f"The stored settings of {name} are unreadable. PUT replaces them.")
            kept = msgspec.structs.asdict(before if before and how == "patch" else given)
            tenant = _checked_tenant(kept | body | {"keys": []})
            details = _audit_details(body, before, tenant)
            details |= {} if keys is None else {"imported_keys": len(keys)}
            row = TenantRow(name, msgspec.json.encode(tenant).decode(), generation)
            entry = AuditEntry(time.time(), "tenant.put", name, details, *caller)
            statements.put_tenant(connection, row, keys, entry)
            return tenant

        return self._describe_tenant(await self._change(save))

    def _describe_tenant(self, tenant: TenantSettings) -> JsonObject:
        fields = msgspec.structs.asdict(tenant)
        del fields["keys"]
        return fields | {
            "source": "file" if tenant.name in self._keyring.in_file else "database",
            **self._spending(tenant.name, tenant.budget_period),
        }

    def _spending(self, account: str, period: str) -> JsonObject:
        day = day_of(time.time())
        spent = round(self._accounts.budgets.spent(account, period, day), 12)
        return {"spent": spent, "resets_at": reset_time(period, day)}

    def _check_changeable(self, name: str) -> None:
        _check_tenant_name(name)
        if name in self._keyring.in_file:
            raise RequestError(
                f"Tenant {name} comes from the router's settings. Change it there, and reload."
            )

    def _imported_keys(self, tenant: str, keys: list[str]) -> list[KeyRow]:
        if len(keys) > _MOST_IMPORTED_KEYS:
            raise RequestError(f"One call takes at most {_MOST_IMPORTED_KEYS} keys.", param="keys")
        if not all(map(is_sendable, keys)):
            raise RequestError(f"A key {NOT_SENDABLE}.", param="keys")
        digests = {key_digest(key) for key in keys}
        if any(map(self._access.is_in_settings, digests)):
            raise RequestError("One of the keys is in the router's settings already.", param="keys")
        return [
            KeyRow(_key_id(), each, tenant, "imported", time.time(), is_imported=True) for each in digests
        ]

    def _new_key(self, body: JsonObject, secret: str | None) -> KeyRow:
        asked = _convert(body, _NewKey)
        _check_tenant_name(asked.tenant)
        if len(asked.name) > _LONGEST_NAME or re.search(r"[\x00-\x1f\x7f-\x9f]", asked.name):
            raise RequestError(
                f"A key's name is one line of at most {_LONGEST_NAME} characters.", param="name"
            )
        if not secret and not re.fullmatch("[0-9a-fA-F]{64}", asked.sha256 or ""):
            raise RequestError("sha256 must be the key's SHA-256, as 64 hex digits.", param="sha256")
        digest = key_digest(secret) if secret else bytes.fromhex(asked.sha256 or "")
        if self._access.is_in_settings(digest):
            raise RequestError("This key is in the router's settings already.", param="sha256")
        key = KeyRow(_key_id(), digest, asked.tenant, asked.name, time.time(), _unix_s_of(asked.expires_at))
        return key._replace(**{name: getattr(asked, name) for name in _KEY_LIMITS})

    async def _add_keys(self, keys: list[KeyRow], caller: Caller) -> list[KeyRow]:
        def entry(key: KeyRow) -> AuditEntry:
            details = {"tenant": key.tenant, "name": key.name, "expires_at": _time_text(key.expires_unix_s)}
            limits = {name: getattr(key, name) for name in _KEY_LIMITS}
            details |= {
                name: value for name, value in limits.items() if value != KeyRow._field_defaults[name]
            }
            return AuditEntry(key.created_unix_s, "key.create", key.id, details, *caller)

        entered = [(key, entry(key)) for key in keys]
        return await self._change(
            partial(statements.add_keys, keys=entered, tenants_in_file=self._keyring.in_file)
        )

    async def _change_key(self, values: dict[str, Any], entry: AuditEntry) -> JsonObject:
        if not re.fullmatch(r"key_[0-9a-f]{16}", entry.subject):
            raise RequestError("No key has this id. An id starts with key_.", Fault.NOT_FOUND)
        return self.describe_key(
            await self._change(partial(statements.change_key, values=values, entry=entry))
        )

    async def _change(self, work: Callable[[Connection], _Result]) -> _Result:
        hint = " The change may or may not have been made."
        result = await self._thread.run_for_request(work, _CHANGE_TIMEOUT_S, hint)
        await self._catch_up()
        return result

    async def _catch_up(self) -> None:
        """Reads the latest changes. While the database is down, the copy in memory will do."""
        await self._accounts.try_briefly(self._accounts.read)
        if not self._keyring.is_loaded:
            raise RequestError(f"The database is down: {self._accounts.problem}", Fault.UNAVAILABLE)


def _convert(body: JsonObject, kind: type[_Shape]) -> _Shape:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        field, problem = explain(error, kind)
        message = f"{field}: {problem}" if field else problem
        raise RequestError(message[:300], param=field.partition("[")[0] or None) from None


def _checked_tenant(fields: JsonObject) -> TenantSettings:
    tenant = _convert(fields, TenantSettings)
    for limit in ("requests_per_minute", "tokens_per_minute", "max_concurrency"):
        if (getattr(tenant, limit) or 0) > _HIGHEST_LIMIT:
            raise RequestError(
                f"{limit} can be at most {_HIGHEST_LIMIT:,}. null means no limit.", param=limit
            )
    return tenant


def _readable_tenant(stored: str | None) -> TenantSettings | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(stored or "", type=TenantSettings)
    return None


def _audit_details(body: JsonObject, before: TenantSettings | None, after: TenantSettings) -> JsonObject:
    """The settings that were given or have changed. `before` has the former values of those that changed."""
    new = msgspec.structs.asdict(after)
    del new["name"], new["keys"]
    if before is None:
        return {key: value for key, value in new.items() if key in body}
    former = {key: getattr(before, key) for key in new if getattr(before, key) != new[key]}
    return {key: value for key, value in new.items() if key in body or key in former} | {"before": former}


def _check_tenant_name(name: str) -> None:
    if not _TENANT_NAME.fullmatch(name):
        message = f"A tenant's name is {TENANT_NAME_RULE}."
        raise RequestError(message, param="tenant")


def _key_id() -> str:
    return f"key_{secrets.token_hex(8)}"


def _unix_s_of(expires_at: float | str | None) -> float | None:
    if expires_at is None:
        return None
    with contextlib.suppress(ValueError):
        if isinstance(expires_at, str):
            moment = datetime.fromisoformat(expires_at)
            expires_at = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if 0 <= expires_at < _LATEST_UNIX_S:
            return expires_at
    message = "expires_at must be a time such as 2030-01-31T18:00:00Z, a date, or seconds since 1970."
    raise RequestError(message, param="expires_at")


def _time_text(unix_s: float | None) -> str | None:
    return None if unix_s is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_s))
