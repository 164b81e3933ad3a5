"""What one request costs its tenant, from its admission to its end."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from warmroute.storage.rows import UsageGroup
from warmroute.tenants.access import Tenant
from warmroute.tenants.budgets import day_of
from warmroute.tenants.quotas import Ticket

if TYPE_CHECKING:
    from warmroute.tenants.accounts import Accounts


class Outcome(Protocol):
    """The part of a request's record that a bill reads."""

    outcome: str
    model: str | None
    charged_prompt_tokens: int  # sent to a worker, whether or not it answered
    predicted_cached_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int
    missed_tokens: dict[str, int]


class Bill:
    """While the request runs, its prompt is charged to the quotas and its price held against the budget."""

    def __init__(
        self,
        tenant: Tenant,
        record: Outcome,
        ticket: Ticket,
        accounts: Accounts | None,
        on_change: Callable[[], None],
    ) -> None:
        self._tenant = tenant
        self._record = record
        self._ticket = ticket
        self._accounts = accounts
        self._on_change = on_change  # tells the other replicas that the tenant's use has changed
        self._held_cost = 0.0
        self._is_settled = False
        on_change()

    def charge_prompt(self, tokens: int) -> None:
        """Call it once the prompt is rendered. It may refuse. A second call replaces the first."""
        if accounts := self._accounts:
            self._release(accounts)
            accounts.budgets.check(self._tenant.name, day_of(time.time()))
            self._held_cost = accounts.ledger.uncached_cost(self._record.model or "", tokens)
            if self._held_cost:
                accounts.budgets.hold(self._tenant.name, self._held_cost)
        self._ticket.charge_prompt(tokens, time.monotonic())
        self._on_change()

    def settle(self) -> None:
        """Call it when the record has its outcome. Only the first call counts."""
        if self._is_settled:
            return
        self._is_settled = True
        record = self._record
        self._ticket.settle(record.charged_prompt_tokens, record.completion_tokens, time.monotonic())
        self._on_change()
        if self._accounts:
            self._release(self._accounts)
            self._enter_in_ledger(self._accounts)

    def _release(self, accounts: Accounts) -> None:
        if self._held_cost:
            accounts.budgets.release(self._tenant.name, self._held_cost)
            self._held_cost = 0.0

    def _enter_in_ledger(self, accounts: Accounts) -> None:
        record, tenant = self._record, self._tenant
        # A request that failed before its first token is not the tenant's to pay. A hang-up is.
        was_served = record.charged_prompt_tokens and record.outcome in ("ok", "hung_up")
        if record.model is None or not (was_served or record.completion_tokens):
            return
        cached_tokens = record.cached_tokens
        if cached_tokens is None and record.outcome != "ok":  # a worker reports it only at the end
            cached_tokens = record.predicted_cached_tokens
        group = UsageGroup(day_of(time.time()), tenant.name, tenant.key_id, record.model)
        tokens = record.charged_prompt_tokens, cached_tokens or 0, record.completion_tokens
        cost = accounts.ledger.add(group, *tokens, record.missed_tokens)
        accounts.budgets.spend(tenant.name, cost, group.day)
