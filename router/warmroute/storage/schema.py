"""The tables as they are today. A test holds the migrations to them."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.dialects import postgresql, sqlite

from warmroute.storage.rows import COSTS, SUMS

METADATA = MetaData()


def _sums() -> list[Column[Any]]:
    return [Column(name, Double if name in COSTS else BigInteger, nullable=False) for name in SUMS]


def _primary(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _revised() -> Column[int]:
    return Column("revision", BigInteger, nullable=False, index=True)


# One row. Each write raises it and stamps the rows that it changes, so that routers read only what is new.
head = Table("head", METADATA, Column("revision", BigInteger, nullable=False))
tenants = Table("tenants", METADATA, *_primary("name"), Column("settings", Text), _revised())
api_keys = Table(
    "api_keys",
    METADATA,
    *_primary("id"),
    Column("digest", LargeBinary, nullable=False, unique=True, index=True),
    Column("tenant", Text, nullable=False, index=True),
    Column("name", Text, nullable=False),
    Column("created_unix_s", Double, nullable=False),
    Column("expires_unix_s", Double),
    Column("revoked_unix_s", Double),
    Column("is_imported", Boolean, nullable=False),
    _revised(),
)
audit = Table(
    "audit",
    METADATA,
    Column("id", Integer, primary_key=True),
    Column("unix_s", Double, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("details", Text, nullable=False),
    Column("address", Text),
)
key_usage = Table(
    "key_usage",
    METADATA,
    *_primary("day", "tenant", "key_id", "model"),
    *_sums(),
    Index("ix_key_usage_key_id", "key_id", "day"),
)
# The same sums without the keys, which most reports do not ask for.
tenant_usage = Table("tenant_usage", METADATA, *_primary("day", "tenant", "model"), *_sums())
spending = Table(
    "spending", METADATA, *_primary("tenant", "period"), Column("cost", Double, nullable=False), _revised()
)
writers = Table("writers", METADATA, *_primary("id"), Column("last_batch", BigInteger, nullable=False))


def upsert(
    connection: Connection, table: Table, rows: list[dict[str, Any]], add: tuple[str, ...] = ()
) -> None:
    """Inserts rows. In one that exists, the columns of `add` grow and the others are replaced."""
    if not rows:
        return
    insert = (sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert)(table)
    changed = {
        column.name: column + insert.excluded[column.name]
        if column.name in add
        else insert.excluded[column.name]
        for column in table.columns
        if not column.primary_key
    }
    connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=changed), rows)


def next_revision(connection: Connection) -> int:
    """Begin each write with it. Its lock makes writers take turns, so revisions are committed in order."""
    connection.execute(head.update().values(revision=head.c.revision + 1))  # RHEL 9's SQLite has no RETURNING
    return int(connection.execute(head.select()).scalar_one())
