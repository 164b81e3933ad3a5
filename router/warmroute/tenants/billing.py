"""What one request costs its tenant, from its admission to its end."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, Self

from warmroute.errors import Fault, RequestError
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
    predicted_cached_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int
    missed_tokens: dict[str, int]


class Bill:
    """As a context manager, it settles itself however the request ends."""

    __slots__ = (
        "_accounts",
        "_held_cost",
        "_is_settled",
        "_on_change",
        "_record",
        "_tenant",
        "_ticket",
        "reached_tokens",
    )

    def __init__(
        self,
        tenant: Tenant,
        record: Outcome,
        ticket: Ticket,
        accounts: Accounts | None,
        on_change: Callable[[], None],
    ) -> None:
        self.reached_tokens = 0  # of the prompt, sent to a worker whether or not it answered
        self._tenant = tenant
        self._record = record
        self._ticket = ticket
        self._accounts = accounts
        self._on_change = on_change
        self._held_cost = 0.0
        self._is_settled = False
        on_change()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._record.outcome == "ok":
            self._record.outcome = _outcome_of(error)
        self.settle()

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
        if self._is_settled:
            return
        self._is_settled = True
        self._ticket.settle(self.reached_tokens, self._record.completion_tokens, time.monotonic())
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
        was_served = self.reached_tokens and record.outcome in ("ok", "hung_up")
        if record.model is None or not (was_served or record.completion_tokens):
            return
        cached_tokens = record.cached_tokens
        if cached_tokens is None and record.outcome != "ok":  # a worker reports it only at the end
            cached_tokens = record.predicted_cached_tokens
        group = UsageGroup(day_of(time.time()), tenant.name, tenant.key_id, record.model)
        cost = accounts.ledger.add(
            group, self.reached_tokens, cached_tokens or 0, record.completion_tokens, record.missed_tokens
        )
        accounts.budgets.spend(tenant.name, cost, group.day)


def _outcome_of(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError | ConnectionError):
        return "hung_up"
    return (error.fault if isinstance(error, RequestError) else Fault.INTERNAL).value
