"""What each tenant has spent today and this month, and the refusal of one that has spent its budget."""

import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import date, timedelta

from warmroute.errors import Fault, RequestError
from warmroute.settings import TenantSettings


def day_of(unix_s: float) -> str:
    """The day in UTC, such as 2030-01-31. Its first seven characters name the month."""
    return time.strftime("%Y-%m-%d", time.gmtime(unix_s))


def reset_time(period: str, day: str) -> str:
    """When the next "day" or "month" begins."""
    today = date.fromisoformat(day)
    next_month = (today.replace(day=28) + timedelta(days=4)).replace(day=1)
    return f"{today + timedelta(days=1) if period == 'day' else next_month}T00:00:00Z"


class Budgets:
    """Spending only grows, so this process's own count and the database's are both lower bounds on it."""

    def __init__(self) -> None:
        self._limits: dict[str, tuple[float, str]] = {}  # by tenant: its budget, and "day" or "month"
        # By the name of a day or a month, and then by tenant.
        self._spent: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        # By tenant: how many requests are open, and what their prompts would cost if nothing were cached.
        self._holds: dict[str, tuple[int, float]] = {}

    def reconfigure(self, tenants: Iterable[TenantSettings]) -> None:
        self._limits = {
            each.name: (each.budget, each.budget_period) for each in tenants if each.budget is not None
        }

    def spent(self, tenant: str, period: str, day: str) -> float:
        return self._spent[day if period == "day" else day[:7]].get(tenant, 0.0)

    def check(self, tenant: str, day: str) -> None:
        if (limit := self._limits.get(tenant)) is None:
            return
        budget, period = limit
        spent = self.spent(tenant, period, day)
        if spent >= budget * (1 - 1e-9):  # a sum of floats can fall just short
            raise RequestError(
                f"Tenant {tenant} has spent its budget of {budget:.10g} for this {period}. "
                f"The budget resets at {reset_time(period, day)}.",
                Fault.BUDGET_SPENT,
            )
        if spent + self._holds.get(tenant, (0, 0.0))[1] >= budget:
            # Not final: the open requests may hit the cache, and cost far less than is held for them.
            raise RequestError(
                f"The open requests of tenant {tenant} may spend the rest of its budget of {budget:.10g} "
                f"for this {period}, which resets at {reset_time(period, day)}. Try again when they end.",
                Fault.RATE_LIMITED,
                retry_after_s=1.0,
            )

    def hold(self, tenant: str, cost: float) -> None:
        count, held = self._holds.get(tenant, (0, 0.0))
        self._holds[tenant] = count + 1, held + cost

    def release(self, tenant: str, cost: float) -> None:
        count, held = self._holds.pop(tenant)
        if count > 1:
            self._holds[tenant] = count - 1, held - cost

    def spend(self, tenant: str, cost: float, day: str) -> None:
        for period in (day, day[:7]):
            self._spent[period][tenant] += cost

    def learn(self, tenant: str, period: str, cost: float) -> None:
        """Takes the database's figure for all replicas together, unless we already know a higher one."""
        self._spent[period][tenant] = max(self._spent[period][tenant], cost)

    def forget_before(self, day: str) -> None:
        for period in [period for period in self._spent if period < day[: len(period)]]:
            del self._spent[period]
