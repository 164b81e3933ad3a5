"""What one request costs its tenant, from its admission to its end.

While a request runs, the most that it can cost is held against its budgets. Most cost far less, so one that
does not fit beside the open requests waits for them. One that does not fit alone gets a lower token cap.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from warmroute.errors import Fault, RequestError
from warmroute.settings import Price
from warmroute.storage.rows import UsageGroup
from warmroute.tenants.access import Tenant
from warmroute.tenants.budgets import Budget, Budgets, day_of
from warmroute.tenants.quotas import Ticket

if TYPE_CHECKING:
    from warmroute.tenants.accounts import Accounts

_LONGEST_WAIT_S = 20.0
_RETRY_PAUSE_S = 0.02, 0.2  # drawn from this range, so that replicas do not try in step
_REPORT_DELAY_S = 0.1  # by then the other replicas have heard of a hold, and we of theirs
_LEAST_CAP = 16
# A request without a token cap stays so if its longest reply would cost at most this share of what is left.
# Otherwise it gets `_DEFAULT_CAP`.
_UNCAPPED_SHARE = 0.25
_DEFAULT_CAP = 8192  # nearly every hosted model accepts it
_LONGEST_HOSTED_REPLY = 131_072


class Outcome(Protocol):
    """The part of a request's record that a bill reads."""

    outcome: str
    model: str | None
    charged_prompt_tokens: int  # sent to a worker, whether or not it answered
    predicted_cached_tokens: int | None
    cached_tokens: int | None
    estimated_cached_tokens: int | None
    completion_tokens: int
    missed_tokens: dict[str, int]


class RequestedWork(NamedTuple):
    """What a request asks of one model."""

    price: Price | None  # None for an upstream without a price, which does not mean that it is free
    prompt_tokens: int  # of all its prompts
    prompt_count: int = 1
    reply_count: int = 0
    max_tokens: int | None = None  # of each reply
    room_tokens: int | None = None  # what the context leaves for a reply, if that is known


class Bill:
    def __init__(
        self,
        tenant: Tenant,
        record: Outcome,
        ticket: Ticket,
        accounts: Accounts | None,
        on_change: Callable[[], None],
    ) -> None:
        self.has_usage = False  # the model's server has reported it, which it does only at the end
        self.hides_cached_tokens = False  # then they cost the full price, or the cost would tell their count
        self._tenant = tenant
        self._record = record
        self._ticket = ticket
        self._accounts = accounts
        self._on_change = on_change  # tells the other replicas that the tenant's use has changed
        self._price = Price()
        self._holds: list[tuple[str, float]] = []  # each an account and a cost
        self._is_settled = False
        on_change()

    async def charge(self, work: RequestedWork) -> int | None:
        """Fixes the price, and returns the token cap to use. It may refuse. A later call replaces it."""
        self._release()
        self.has_usage = self.hides_cached_tokens = False
        self._price, cap = work.price or Price(), work.max_tokens
        if self._accounts and self._accounts.budgets.of(self._tenant):
            cap = await self._wait_for_budget(self._accounts.budgets, work)
        self._ticket.charge_prompt(work.prompt_tokens, time.monotonic())
        self._on_change()
        return cap

    def pay_for_rejected_reply(self) -> None:
        """Call it before a fallback. A reply that was written to its end is paid for, fit or not."""
        if self._accounts and self.has_usage:
            self._enter_in_ledger(self._accounts)
        self.has_usage = False

    def settle(self) -> None:
        """Call it when the record has its outcome. Only the first call counts."""
        if self._is_settled:
            return
        self._is_settled = True
        record = self._record
        self._ticket.settle(record.charged_prompt_tokens, record.completion_tokens, time.monotonic())
        self._on_change()
        self._release()
        if self._accounts:
            self._enter_in_ledger(self._accounts)

    async def _wait_for_budget(self, budgets: Budgets, work: RequestedWork) -> int | None:
        if work.price is None:
            message = f"The model {self._record.model} has no `price`, so no budget can pay for it."
            raise RequestError(message, Fault.FORBIDDEN, param="model")
        end_s = time.monotonic() + _LONGEST_WAIT_S
        while left := {each: budgets.left(each, day_of(time.time())) for each in budgets.of(self._tenant)}:
            tightest = min(left, key=left.__getitem__)
            cap, cost = _fit(work, work.price, tightest, left[tightest])
            if not cost or not (full_budget := await self._try_to_hold(budgets, left, cost)):
                return cap
            if time.monotonic() > end_s:
                message = "Open requests may spend the rest of it. Try again when they end."
                raise RequestError(
                    f"{full_budget.describe(day_of(time.time()))} {message}",
                    Fault.RATE_LIMITED,
                    retry_after_s=1,
                )
            await asyncio.sleep(random.uniform(*_RETRY_PAUSE_S))
        return work.max_tokens

    async def _try_to_hold(self, budgets: Budgets, left: dict[Budget, float], cost: float) -> Budget | None:
        """Returns a budget that has no room beside the open requests, or None once the cost is held."""

        def without_room(own_cost: float) -> Budget | None:
            # A request that is alone always has room, even if its prompt costs more than is left.
            others = ((each, budgets.held(each.account) - own_cost) for each in left)
            return next((each for each, held in others if held > max(left[each] - cost, 0) + 1e-12), None)

        if full_budget := without_room(0.0):
            return full_budget
        for budget in left:
            budgets.hold(budget.account, cost)
            self._holds.append((budget.account, cost))
        if any(budgets.may_collide(each.account, left[each] - budgets.held(each.account)) for each in left):
            self._on_change()
            await asyncio.sleep(_REPORT_DELAY_S)
            if full_budget := without_room(cost):
                self._release()
                self._on_change()
        return full_budget

    def _release(self) -> None:
        while self._accounts and self._holds:
            self._accounts.budgets.release(*self._holds.pop())

    def _enter_in_ledger(self, accounts: Accounts) -> None:
        record, tenant = self._record, self._tenant
        # A request that failed before its first token is not the tenant's to pay. A hang-up is.
        was_served = record.charged_prompt_tokens and record.outcome in ("ok", "hung_up")
        if record.model is None or not (was_served or record.completion_tokens):
            return
        cached_tokens = (record.cached_tokens or 0) + (record.estimated_cached_tokens or 0)
        if record.cached_tokens is None and not self.has_usage:
            cached_tokens = record.predicted_cached_tokens or 0
        if self.hides_cached_tokens:
            cached_tokens = 0
        group = UsageGroup(day_of(time.time()), tenant.name, tenant.key_id, record.model)
        tokens = record.charged_prompt_tokens, cached_tokens, record.completion_tokens
        cost = accounts.ledger.add(group, self._price, *tokens, record.missed_tokens)
        for account in group.accounts:
            accounts.budgets.spend(account, cost, group.day)


def _fit(work: RequestedWork, price: Price, budget: Budget, left: float) -> tuple[int | None, float]:
    """The token cap with which a request alone fits what is left, and the most that it can then cost."""
    cap, prompt_cost = work.max_tokens, work.prompt_tokens * price.input / 1e6
    # A single prompt is priced as if cached, since most of it usually is, and so may overshoot the budget. A
    # list of prompts is priced in full.
    cached_price = price.input if price.cached is None else price.cached
    spare = left - (prompt_cost if work.prompt_count > 1 else work.prompt_tokens * cached_price / 1e6)
    is_affordable, reply_cost = spare >= 0 or work.prompt_count == 1, 0.0
    if token_cost := work.reply_count * price.output / 1e6:  # of one more token in each reply
        longest = work.room_tokens or _LONGEST_HOSTED_REPLY
        if cap is None and longest * token_cost > left * _UNCAPPED_SHARE:
            cap = min(longest, _DEFAULT_CAP)
        tokens = longest if cap is None else min(cap, work.room_tokens or cap)
        affordable_tokens = spare / token_cost + 1e-6
        if tokens > max(affordable_tokens, _LEAST_CAP):
            cap = tokens = int(max(affordable_tokens, _LEAST_CAP))
        is_affordable &= work.reply_count == 1 or tokens <= affordable_tokens
        reply_cost = tokens * token_cost
    if not is_affordable:
        message = f"Only {left:.4g} is left, which is too little for so many prompts or choices."
        raise RequestError(f"{budget.describe(day_of(time.time()))} {message}", Fault.BUDGET_SPENT)
    return cap, prompt_cost + reply_cost
