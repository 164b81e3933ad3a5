"""The tables as they are today. A test checks that the migrations give the same."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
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

from warmroute.storage.rows import COSTS, SUMS

METADATA = MetaData()
_MOST_PARAMETERS = 999  # of a statement, in SQLite before 3.32


def _sums() -> list[Column[Any]]:
    return [Column(name, Double if name in COSTS else BigInteger, nullable=False) for name in SUMS]


def _primary(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _revision_column() -> Column[int]:
    return Column("revision", BigInteger, nullable=False, index=True)


# One row. Each write raises it and stamps the rows that it changes, so that routers read only what is new.
head = Table("head", METADATA, Column("revision", BigInteger, nullable=False))
tenants = Table(
    "tenants",
    METADATA,
    *_primary("name"),
    Column("settings", Text),
    Column("generation", Text, nullable=False, server_default=""),
    _revision_column(),
)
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
    Column("budget", Double),
    Column("budget_period", Text, nullable=False, server_default="month"),
    Column("requests_per_minute", BigInteger),
    Column("tokens_per_minute", BigInteger),
    _revision_column(),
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
    Column("actor", Text),
)
# The primary key puts a key's days of one month side by side, so that a report can sum them as it reads.
key_usage = Table(
    "key_usage",
    METADATA,
    *_primary("month", "key_id", "tenant", "model", "day"),
    *_sums(),
    sqlite_with_rowid=False,
)
# The same sums without the keys, which most reports do not ask for.
tenant_usage = Table("tenant_usage", METADATA, *_primary("day", "tenant", "model"), *_sums())
spending = Table(
    "spending",
    METADATA,
    *_primary("tenant", "period"),
    Column("cost", Double, nullable=False),
    _revision_column(),
)
# The last batch that each router process has written, so that a retried batch is not counted twice.
writers = Table("writers", METADATA, *_primary("id"), Column("last_batch", BigInteger, nullable=False))
responses = Table(
    "responses",
    METADATA,
    *_primary("owner", "id"),
    Column("expires_unix_s", Double, nullable=False, index=True),
    Column("record", LargeBinary, nullable=False),
)
# What each response added to its conversation, under that response's id.
response_turns = Table(
    "response_turns",
    METADATA,
    *_primary("owner", "id"),
    Column("parent_id", Text),
    Column("first_id", Text, nullable=False),  # of the conversation's first turn
    Column("items", LargeBinary, nullable=False),
    Index("ix_response_turns_parent", "owner", "parent_id"),
)

_RAISE_REVISION = head.update().values(revision=head.c.revision + 1)  # RHEL 9's SQLite has no RETURNING
READ_REVISION = head.select()


def upsert(
    connection: Connection, table: Table, rows: Sequence[Sequence[Any]], add: tuple[str, ...] = ()
) -> None:
    """Inserts rows. In a row that exists, the columns in `add` are added to and the others replaced."""
    # Many rows to a statement, since the driver releases the GIL for each statement and waits to get it back.
    start, one_row, end = _upsert_text(table, add, "?" if connection.dialect.name == "sqlite" else "%s")
    step = _MOST_PARAMETERS // len(table.columns)
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        statement = f"{start} {', '.join([one_row] * len(some))} {end}"
        connection.exec_driver_sql(statement, tuple(chain.from_iterable(some)))


@cache
def _upsert_text(table: Table, add: tuple[str, ...], placeholder: str) -> tuple[str, str, str]:
    """SQL that both databases take. SQLAlchemy would need milliseconds to build it for each batch."""
    names, primary = table.columns.keys(), [column.name for column in table.primary_key]
    changes = [
        f"{name} = {table.name}.{name} + excluded.{name}" if name in add else f"{name} = excluded.{name}"
        for name in names
        if name not in primary
    ]
    return (
        f"INSERT INTO {table.name} ({', '.join(names)}) VALUES",
        f"({', '.join([placeholder] * len(names))})",
        f"ON CONFLICT ({', '.join(primary)}) DO UPDATE SET {', '.join(changes)}",
    )


def next_revision(connection: Connection) -> int:
    """Begin each write with it. Its lock makes writers take turns, so revisions are committed in order."""
    connection.execute(_RAISE_REVISION)
    return int(connection.execute(READ_REVISION).scalar_one())
