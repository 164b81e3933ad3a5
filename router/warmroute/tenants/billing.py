"""What one request costs its tenant, from its admission to its end."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, Self

from warmroute.errors import Fault, RequestError
from warmroute.tenants.quotas import Ticket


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

    __slots__ = ("_is_settled", "_on_change", "_record", "_ticket", "reached_tokens")

    def __init__(self, record: Outcome, ticket: Ticket, on_change: Callable[[], None]) -> None:
        self.reached_tokens = 0  # of the prompt, sent to a worker whether or not it answered
        self._record = record
        self._ticket = ticket
        self._on_change = on_change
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
        self._ticket.charge_prompt(tokens, time.monotonic())
        self._on_change()

    def settle(self) -> None:
        if self._is_settled:
            return
        self._is_settled = True
        self._ticket.settle(self.reached_tokens, self._record.completion_tokens, time.monotonic())
        self._on_change()


def _outcome_of(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError | ConnectionError):
        return "hung_up"
    return (error.fault if isinstance(error, RequestError) else Fault.INTERNAL).value
