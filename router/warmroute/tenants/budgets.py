"""Budgets: what each account has spent today and this month, and what its open requests may still spend."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from typing import NamedTuple

from warmroute.errors import Fault, RequestError
from warmroute.settings import TenantSettings
from warmroute.storage.rows import describe_account
from warmroute.tenants.access import Tenant

# By the time the ledger has been written this often, half a second apart, the other replicas have read a
# cost.
_WRITES_UNTIL_READ = 4


def day_of(unix_s: float) -> str:
    """The day in UTC, such as 2030-01-31. Its first seven characters name the month."""
    return time.strftime("%Y-%m-%d", time.gmtime(unix_s))


def reset_time(period: str, day: str) -> str:
    """When the next "day" or "month" begins."""
    today = date.fromisoformat(day)
    next_month = (today.replace(day=28) + timedelta(days=4)).replace(day=1)
    return f"{today + timedelta(days=1) if period == 'day' else next_month}T00:00:00Z"


class Budget(NamedTuple):
    account: str  # whose spending counts against it: a tenant's name, or a key's account
    amount: float
    period: str  # "day" or "month"

    def describe(self, day: str) -> str:
        whose = describe_account(self.account)
        return (
            f"{whose[0].upper()}{whose[1:]} has a budget of {self.amount:.10g} for this {self.period}, "
            f"which resets at {reset_time(self.period, day)}."
        )


class Budgets:
    """Spending only grows, so this process's own count and the database's are both lower bounds on it."""

    def __init__(self) -> None:
        self.knows_spending = False  # until the database has been read
        self._budgets: dict[str, Budget] = {}  # by account
        # By the name of a day or a month, and then by account.
        self._spent: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        # By account: how many requests are open, and the most that they can cost.
        self._holds: dict[str, tuple[int, float]] = {}
        self._held_by_peer: dict[str, Mapping[str, float]] = {}
        # Our spending by account between the ledger's latest writes, which the others may not have read.
        self._unread: deque[dict[str, float]] = deque([{}], maxlen=_WRITES_UNTIL_READ)

    def reconfigure(self, tenants: Iterable[TenantSettings]) -> None:
        self._budgets = {
            each.name: Budget(each.name, each.budget, each.budget_period)
            for each in tenants
            if each.budget is not None
        }

    def of(self, tenant: Tenant) -> list[Budget]:
        """Every budget that a request of this caller must fit."""
        return [self._budgets[account] for account in tenant.accounts if account in self._budgets]

    def spent(self, account: str, period: str, day: str) -> float:
        return self._spent[day if period == "day" else day[:7]].get(account, 0.0)

    def left(self, budget: Budget, day: str) -> float:
        """Refuses the request if nothing is left, or if that is not known."""
        if not self.knows_spending:
            message = "The router has not been able to read what was spent of the budget."
            raise RequestError(message, Fault.UNAVAILABLE, retry_after_s=2)
        left = budget.amount - self.spent(budget.account, budget.period, day)
        if left <= budget.amount * 1e-9:  # a sum of floats can fall just short
            raise RequestError(f"{budget.describe(day)} It is spent.", Fault.BUDGET_SPENT)
        return left

    def check(self, tenant: Tenant, day: str) -> None:
        for budget in self.of(tenant):
            self.left(budget, day)

    def held(self, account: str) -> float:
        """The cost that open requests hold against the account, on all replicas."""
        elsewhere = sum(held.get(account, 0.0) for held in self._held_by_peer.values())
        return self._holds.get(account, (0, 0.0))[1] + elsewhere

    def may_collide(self, account: str, free: float) -> bool:
        """Whether the budget would be overspent if each other replica, before it hears from us, held as much
        as we do.
        """
        return self._holds[account][1] * len(self._held_by_peer) > max(free, 0.0)

    def hold(self, account: str, cost: float) -> None:
        count, held = self._holds.get(account, (0, 0.0))
        self._holds[account] = count + 1, held + cost

    def release(self, account: str, cost: float) -> None:
        count, held = self._holds.pop(account)
        if count > 1:
            self._holds[account] = count - 1, held - cost

    def spend(self, account: str, cost: float, day: str) -> None:
        for period in (day, day[:7]):
            self._spent[period][account] += cost
        if cost and account in self._budgets:
            self._unread[-1][account] = self._unread[-1].get(account, 0.0) + cost

    def learn(self, account: str, period: str, cost: float) -> None:
        """Takes the database's figure for all replicas together, unless we already know a higher one."""
        self._spent[period][account] = max(self._spent[period][account], cost)

    def note_ledger_written(self) -> None:
        self._unread.append({})

    def report(self) -> dict[str, float]:
        """What the other replicas must leave for us: our holds, and spending that they may not know of."""
        held = {account: cost for account, (_, cost) in self._holds.items()}
        for costs in self._unread:
            for account, cost in costs.items():
                held[account] = held.get(account, 0.0) + cost
        return held

    def take_in(self, peer: str, report: Mapping[str, float]) -> None:
        self._held_by_peer[peer] = report

    def forget(self, peer: str) -> None:
        self._held_by_peer.pop(peer, None)

    def forget_before(self, day: str) -> None:
        for period in [period for period in self._spent if period < day[: len(period)]]:
            del self._spent[period]
