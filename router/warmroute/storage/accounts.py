"""Statements on tenants, keys and the audit trail. Each change and its audit entry are one transaction."""

from collections.abc import Container
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Executable, Table, bindparam, select

from warmroute.errors import Fault, RequestError
from warmroute.storage.rows import AuditEntry, Changes, KeyRow, SpendingRow, TenantRow
from warmroute.storage.schema import READ_REVISION, api_keys, audit, next_revision, spending, tenants, upsert


def _changed(table: Table, names: tuple[str, ...]) -> Executable:
    query = select(*(table.c[name] for name in names)).where(table.c.revision > bindparam("after"))
    return query.where(spending.c.period >= bindparam("month")) if table is spending else query


# Built once, since that costs more than running them, which each process does twice a second.
_CHANGED_TENANTS = _changed(tenants, TenantRow._fields)
_CHANGED_KEYS = _changed(api_keys, KeyRow._fields)
_CHANGED_SPENDING = _changed(spending, SpendingRow._fields)


def read_changes(connection: Connection, known_revision: int | None, month: str) -> Changes:
    """All changes since `known_revision`. A row that is written meanwhile may come again next time."""
    revision = connection.execute(READ_REVISION).scalar_one()
    if revision == known_revision:
        return Changes(revision, is_whole=False)
    # A lower revision than we know means that a backup was restored, so everything is read again.
    after = -1 if known_revision is None or revision < known_revision else known_revision
    bounds = {"after": after, "month": month}
    return Changes(
        revision,
        is_whole=after < 0,
        tenants=[TenantRow(*row) for row in connection.execute(_CHANGED_TENANTS, bounds).all()],
        keys=[KeyRow(*row) for row in connection.execute(_CHANGED_KEYS, bounds).all()],
        spending=[SpendingRow(*row) for row in connection.execute(_CHANGED_SPENDING, bounds).all()],
    )


def lock_tenant(connection: Connection, name: str, *, must_exist: bool) -> str | None:
    """Its stored settings, which nobody else can change until this transaction ends."""
    next_revision(connection)
    settings: str | None = connection.execute(select(tenants.c.settings).where(_is_live(name))).scalar()
    if must_exist and settings is None:
        raise _no_such_tenant(name)
    return settings


def put_tenant(connection: Connection, row: TenantRow, keys: list[KeyRow] | None, entry: AuditEntry) -> None:
    """Creates or replaces a tenant. `keys` replace those that earlier calls imported, and None leaves them.

    A tenant that exists keeps its generation. For a new one, the keys of any earlier tenant of its name are
    revoked.
    """
    revision = next_revision(connection)
    if live := connection.execute(select(tenants).where(_is_live(row.name))).first():
        row = row._replace(generation=live.generation)
    else:
        left_behind = api_keys.c.digest.not_in([key.digest for key in keys or ()])
        _revoke(connection, (api_keys.c.tenant == row.name) & left_behind, entry, revision)
    upsert(connection, tenants, [(*row, revision)])
    if keys is not None:
        for key in keys:
            _import_key(connection, key, revision)
        left_out = api_keys.c.is_imported & api_keys.c.digest.not_in([key.digest for key in keys])
        _revoke(connection, (api_keys.c.tenant == row.name) & left_out, entry, revision)
    write_audit(connection, [entry])


def delete_tenant(connection: Connection, name: str, entry: AuditEntry) -> None:
    revision = next_revision(connection)
    deletion = tenants.update().where(_is_live(name)).values(settings=None, revision=revision)
    if not connection.execute(deletion).rowcount:
        raise _no_such_tenant(name)
    _revoke(connection, api_keys.c.tenant == name, entry, revision)
    write_audit(connection, [entry])


def revoke_earlier_keys(connection: Connection, before_unix_s: float, entry: AuditEntry) -> None:
    """Revokes the keys that were made for an earlier tenant with the name that `entry` is about."""
    earlier = (api_keys.c.tenant == entry.subject) & (api_keys.c.created_unix_s <= before_unix_s)
    _revoke(connection, earlier, entry, next_revision(connection))
    write_audit(connection, [entry])


def add_keys(
    connection: Connection, keys: list[tuple[KeyRow, AuditEntry]], tenants_in_file: Container[str]
) -> list[KeyRow]:
    """Returns those that were added. One that its tenant has already is left as it is."""
    revision = next_revision(connection)
    for name in {key.tenant for key, _ in keys}:
        if (
            name not in tenants_in_file
            and not connection.execute(select(tenants).where(_is_live(name))).first()
        ):
            raise _no_such_tenant(name)
    added = [(key, entry) for key, entry in keys if _import_key(connection, key, revision)]
    write_audit(connection, [entry for _, entry in added])
    return [key for key, _ in added]


def change_key(connection: Connection, values: dict[str, Any], entry: AuditEntry) -> KeyRow:
    """Changes the key that `entry` is about. A revoked key cannot change, but may be revoked again."""
    key_id, revision = entry.subject, next_revision(connection)
    query = select(*(api_keys.c[name] for name in KeyRow._fields)).where(api_keys.c.id == key_id)
    if (found := connection.execute(query).first()) is None:
        raise RequestError(f"No key has the id {key_id!r}.", Fault.NOT_FOUND)
    key = KeyRow(*found)
    if key.revoked_unix_s is not None:
        if "revoked_unix_s" not in values:
            raise RequestError("This key was revoked, which is final. Create another.")
        return key
    connection.execute(api_keys.update().where(api_keys.c.id == key_id).values(**values, revision=revision))
    entry.details = {"tenant": key.tenant, "name": key.name} | entry.details
    write_audit(connection, [entry])
    return key._replace(**values)


def write_audit(connection: Connection, entries: list[AuditEntry]) -> None:
    for entry in entries:
        details = msgspec.json.encode(entry.details).decode()
        connection.execute(audit.insert(), msgspec.structs.asdict(entry) | {"details": details})


def read_audit(connection: Connection, before_id: int, limit: int) -> list[tuple[int, AuditEntry]]:
    """The newest first."""
    query = select(audit).where(audit.c.id < before_id).order_by(audit.c.id.desc()).limit(limit)
    return [
        (
            row.id,
            AuditEntry(
                row.unix_s, row.action, row.subject, msgspec.json.decode(row.details), row.address, row.actor
            ),
        )
        for row in connection.execute(query)
    ]


def _import_key(connection: Connection, key: KeyRow, revision: int) -> bool:
    """Adds the key unless its tenant has it already. Returns whether it was added."""
    known = connection.execute(select(api_keys).where(api_keys.c.digest == key.digest)).first()
    if known is None:
        connection.execute(api_keys.insert(), key._asdict() | {"revision": revision})
    elif known.revoked_unix_s is not None:
        raise RequestError(f"One of the keys is {known.id}, which was revoked for good.", param="keys")
    elif known.tenant != key.tenant:
        raise RequestError(f"One of the keys belongs to tenant {known.tenant}.", param="keys")
    return known is None


def _revoke(connection: Connection, which: ColumnElement[bool], entry: AuditEntry, revision: int) -> None:
    """Revokes the keys that go with the change in `entry`, and names them there."""
    unrevoked = which & api_keys.c.revoked_unix_s.is_(None)
    if key_ids := connection.execute(select(api_keys.c.id).where(unrevoked)).scalars().all():
        entry.details = entry.details | {"revoked_keys": sorted(key_ids)}
        revocation = api_keys.update().where(unrevoked)
        connection.execute(revocation.values(revoked_unix_s=entry.unix_s, revision=revision))


def _is_live(name: str) -> ColumnElement[bool]:
    return (tenants.c.name == name) & tenants.c.settings.is_not(None)


def _no_such_tenant(name: str) -> RequestError:
    message = f"There is no tenant {name!r}. PUT /admin/tenants/NAME creates one."
    return RequestError(message, Fault.NOT_FOUND, param="tenant")
