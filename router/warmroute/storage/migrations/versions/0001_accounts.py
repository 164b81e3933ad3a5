"""Tenants, keys, the audit trail and the usage ledger."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    head = op.create_table("head", Column("revision", BigInteger, nullable=False))
    op.bulk_insert(head, [{"revision": 0}])
    op.create_table("tenants", *_primary("name"), Column("settings", Text), _revised())
    op.create_table(
        "api_keys",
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
    op.create_table(
        "audit",
        Column("id", Integer, primary_key=True),
        Column("unix_s", Double, nullable=False),
        Column("action", Text, nullable=False),
        Column("subject", Text, nullable=False),
        Column("details", Text, nullable=False),
        Column("address", Text),
    )
    op.create_table(
        "key_usage", *_primary("month", "key_id", "tenant", "model", "day"), *_sums(), sqlite_with_rowid=False
    )
    op.create_table("tenant_usage", *_primary("day", "tenant", "model"), *_sums())
    op.create_table(
        "spending", *_primary("tenant", "period"), Column("cost", Double, nullable=False), _revised()
    )
    op.create_table("writers", *_primary("id"), Column("last_batch", BigInteger, nullable=False))


def _sums() -> list[Column[Any]]:
    counts = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"]
    counts += [
        f"missed_{cause}_tokens"
        for cause in ("new", "changed", "busy", "evicted", "tier_evicted", "lost", "move_failed")
    ]
    return [
        *(Column(name, BigInteger, nullable=False) for name in counts),
        *(Column(name, Double, nullable=False) for name in ("cost", "client_miss_cost", "fleet_miss_cost")),
    ]


def _primary(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _revised() -> Column[int]:
    return Column("revision", BigInteger, nullable=False, index=True)
