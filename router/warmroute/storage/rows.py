"""What goes into the database and comes out of it, as plain data."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

# Each has a column, so a new cause needs a migration.
MISS_CAUSES = ("new", "changed", "busy", "evicted", "tier_evicted", "lost", "move_failed", "checkpoint")
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
COSTS = ("cost", "client_miss_cost", "fleet_miss_cost")
SUMS = (*COUNTS, *COSTS, *(f"missed_{cause}_tokens" for cause in MISS_CAUSES))


class DatabaseError(Exception):
    """The database is down, slow or full. The message is one line, with no secret in it."""


class TenantRow(NamedTuple):
    name: str
    settings: str | None  # its TOML keys as JSON; None once it is deleted
    generation: str = ""  # differs from that of any earlier tenant of this name


class KeyRow(NamedTuple):
    id: str
    digest: bytes
    tenant: str
    name: str
    created_unix_s: float
    expires_unix_s: float | None = None
    revoked_unix_s: float | None = None
    is_imported: bool = False  # from a tenant's `keys`, and not made by the router
    budget: float | None = None
    budget_period: Literal["day", "month"] = "month"
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


def key_account(key_id: str) -> str:
    """An account is what has limits and spending: a tenant, by its name, or a stored key."""
    return f"key:{key_id}"  # no tenant's name has a colon


def describe_account(account: str) -> str:
    return account.replace(":", " ") if ":" in account else f"tenant {account}"


class SpendingRow(NamedTuple):
    tenant: str  # or a key's account
    period: str  # 2026-03 or 2026-03-31
    cost: float


class Changes(Struct):
    revision: int
    is_whole: bool  # True: this is everything, and replaces what the reader has
    tenants: list[TenantRow] = []
    keys: list[KeyRow] = []
    spending: list[SpendingRow] = []


class Caller(NamedTuple):
    """Who makes a change."""

    address: str | None = None
    actor: str | None = None


class AuditEntry(Struct):
    unix_s: float
    action: str
    subject: str
    details: dict[str, Any] = {}
    address: str | None = None  # this and the next are a Caller
    actor: str | None = None


class UsageGroup(NamedTuple):
    day: str
    tenant: str
    key_id: str
    model: str

    @property
    def accounts(self) -> tuple[str, ...]:
        """Those whose spending it is."""
        return (self.tenant, key_account(self.key_id)) if self.key_id.startswith("key_") else (self.tenant,)


class Batch(Struct):
    """Usage and audit entries for one transaction. A batch counts once, however often it is sent."""

    writer: str  # a random id of the router process
    number: int
    usage: dict[UsageGroup, list[float]]  # in the order of SUMS
    audit: list[AuditEntry] = []


class UsageQuery(Struct, kw_only=True):
    groups: tuple[str, ...]  # fields of UsageGroup
    first_day: str | None = None
    last_day: str | None = None
    only: dict[str, str] = {}  # filters, by field of UsageGroup
