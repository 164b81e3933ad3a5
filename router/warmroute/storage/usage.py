"""Statements on the usage ledger."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from operator import add
from typing import Any

from sqlalchemy import BigInteger, Connection, FromClause, bindparam, cast, func, select

from warmroute.storage.accounts import write_audit
from warmroute.storage.rows import COSTS, SUMS, Batch, UsageQuery
from warmroute.storage.schema import key_usage, next_revision, spending, tenant_usage, upsert, writers

_COST = SUMS.index("cost")
_LAST_BATCH = select(writers.c.last_batch).where(writers.c.id == bindparam("writer"))
# Two subqueries, since SQLite reads the whole table for one query with both min and max.
_MONTH_BOUNDS = select(
    select(func.min(key_usage.c.month)).scalar_subquery(),
    select(func.max(key_usage.c.month)).scalar_subquery(),
)


def write_batch(connection: Connection, batch: Batch) -> None:
    revision = next_revision(connection)
    last_batch = connection.execute(_LAST_BATCH, {"writer": batch.writer}).scalar()
    if batch.number <= (last_batch or 0):  # a retry of a batch that was committed after all
        return
    upsert(connection, writers, [(batch.writer, batch.number)])
    by_key = []
    by_tenant: dict[tuple[str, str, str], list[float]] = {}
    costs: defaultdict[tuple[str, str], float] = defaultdict(float)
    for group, sums in batch.usage.items():
        day, tenant, key_id, model = group
        by_key.append((day[:7], key_id, tenant, model, day, *sums))
        total = by_tenant.get((day, tenant, model))
        by_tenant[day, tenant, model] = list(map(add, total, sums)) if total else sums
        for account, period in product(group.accounts, (day, day[:7])):
            costs[account, period] += sums[_COST]
    upsert(connection, key_usage, by_key, add=SUMS)
    upsert(connection, tenant_usage, [(*group, *sums) for group, sums in by_tenant.items()], add=SUMS)
    spent = [(*group, cost, revision) for group, cost in costs.items() if cost]
    upsert(connection, spending, spent, add=("cost",))
    write_audit(connection, batch.audit)


def read_usage(connection: Connection, query: UsageQuery, limit: int) -> Sequence[Sequence[Any]]:
    """Rows of the query's groups and then SUMS, in the groups' order."""
    table = key_usage if "key_id" in (*query.groups, *query.only) else tenant_usage
    conditions = [table.c[name] == value for name, value in query.only.items()]
    if query.first_day:
        conditions.append(table.c.day >= query.first_day)
    if query.last_day:
        conditions.append(table.c.day <= query.last_day)
    if table is key_usage:  # a list and not a range, so that one key's rows are found without a scan
        conditions.append(table.c.month.in_(_months(connection, query)))
    stored_order = [column.name for column in table.primary_key]
    statement: Any
    if set(query.groups) >= set(stored_order) - {"month"}:  # each row is a group of its own
        statement = select(*(table.c[name] for name in (*query.groups, *SUMS))).where(*conditions)
    elif table is key_usage and "day" not in query.groups:
        # First sum in the order of the primary key, which needs no sorting. Then group those few sums.
        prefix = stored_order[: max(map(stored_order.index, query.groups)) + 1]
        by_month = select(*_summed(table, prefix)).where(*conditions).group_by(*prefix).subquery()
        statement = select(*_summed(by_month, query.groups)).group_by(*query.groups)
    else:
        statement = select(*_summed(table, query.groups)).where(*conditions).group_by(*query.groups)
    rows: Sequence[Sequence[Any]] = connection.execute(statement.order_by(*query.groups).limit(limit)).all()
    return rows


def _summed(source: FromClause, groups: Sequence[str]) -> list[Any]:
    columns: list[Any] = [source.c[name] for name in groups]
    for name in SUMS:
        total: Any = func.sum(source.c[name])
        if name not in COSTS:  # PostgreSQL's sum of integers is a decimal
            total = cast(total, BigInteger)
        columns.append(total.label(name))
    return columns


def _months(connection: Connection, query: UsageQuery) -> list[str]:
    """The months that the query covers, between the ledger's first and its last."""
    first, last = connection.execute(_MONTH_BOUNDS).one()
    if first is None:
        return []
    first, last = max(first, (query.first_day or first)[:7]), min(last, (query.last_day or last)[:7])
    years = range(int(first[:4]), int(last[:4]) + 1)
    months = (f"{year:04}-{month:02}" for year in years for month in range(1, 13))
    return [month for month in months if first <= month <= last]
