"""Statements on the usage ledger."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Connection, cast, func, select

from warmroute.storage.accounts import record
from warmroute.storage.rows import COSTS, SUMS, Batch, UsageQuery
from warmroute.storage.schema import key_usage, next_revision, spending, tenant_usage, upsert, writers


def write_batch(connection: Connection, batch: Batch) -> None:
    revision = next_revision(connection)
    last_batch = connection.execute(select(writers.c.last_batch).where(writers.c.id == batch.writer)).scalar()
    if batch.number <= (last_batch or 0):  # it was committed, and the answer was lost
        return
    upsert(connection, writers, [{"id": batch.writer, "last_batch": batch.number}])
    by_key = []
    by_tenant: dict[tuple[str, str, str], dict[str, Any]] = {}
    costs: defaultdict[tuple[str, str], float] = defaultdict(float)
    for (day, tenant, key_id, model), values in batch.usage.items():
        group, sums = {"day": day, "tenant": tenant, "model": model}, dict(zip(SUMS, values, strict=True))
        by_key.append(group | sums | {"key_id": key_id})
        total = by_tenant.setdefault((day, tenant, model), group | dict.fromkeys(SUMS, 0))
        for name, value in sums.items():
            total[name] += value
        for period in (day, day[:7]):
            costs[tenant, period] += sums["cost"]
    upsert(connection, key_usage, by_key, add=SUMS)
    upsert(connection, tenant_usage, list(by_tenant.values()), add=SUMS)
    spent = [
        {"tenant": tenant, "period": period, "cost": cost, "revision": revision}
        for (tenant, period), cost in costs.items()
        if cost
    ]
    upsert(connection, spending, spent, add=("cost",))
    record(connection, batch.audit)


def read_usage(connection: Connection, query: UsageQuery, limit: int) -> Sequence[Sequence[Any]]:
    """Rows of the query's groups and then SUMS, in the groups' order."""
    table = key_usage if "key_id" in (*query.groups, *query.only) else tenant_usage
    groups = [table.c[name] for name in query.groups]
    # PostgreSQL's sum of integers is a decimal.
    sums = [
        func.sum(table.c[name]) if name in COSTS else cast(func.sum(table.c[name]), BigInteger)
        for name in SUMS
    ]
    conditions = [table.c[name] == value for name, value in query.only.items()]
    if query.first_day:
        conditions.append(table.c.day >= query.first_day)
    if query.last_day:
        conditions.append(table.c.day <= query.last_day)
    statement = select(*groups, *sums).where(*conditions).group_by(*groups).order_by(*groups).limit(limit)
    return connection.execute(statement).all()
