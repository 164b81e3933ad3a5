"""Prices each request, and keeps the sums until the database has them."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Mapping
from operator import add

from warmroute.errors import Fault, RequestError
from warmroute.settings import Price, Settings
from warmroute.storage.rows import MISS_CAUSES, SUMS, AuditEntry, Batch, UsageGroup

_log = logging.getLogger(__name__)

# How many usage groups may wait for the database: some 50 MB, or ten days of 10,000 keys.
_MOST_GROUPS = 100_000
_MOST_AUDIT_ENTRIES = 1000
# An endpoint may report an absurd count. It must not overflow a column, which would block every later batch.
_MOST_TOKENS = 2**31
_COST = SUMS.index("cost")


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self.dropped_requests = 0
        self._open = Batch(secrets.token_hex(8), 1, {})
        self._sending: Batch | None = None  # it may already be committed, so nothing is added to it
        self._is_dropping = False
        self.reconfigure(settings)

    @property
    def unwritten_batches(self) -> list[Batch]:
        return [batch for batch in (self._sending, self._open) if batch and (batch.usage or batch.audit)]

    @property
    def unwritten_requests(self) -> int:
        return int(sum(sums[0] for batch in self.unwritten_batches for sums in batch.usage.values()))

    def check_room(self) -> None:
        """Refuses new requests once the buffer is half full, to leave room for the usage of open ones."""
        if len(self._open.usage) >= _MOST_GROUPS / 2:
            message = "The router cannot record usage until its database is back."
            raise RequestError(message, Fault.UNAVAILABLE, retry_after_s=10)

    def reconfigure(self, settings: Settings) -> None:
        self.prices = {each.served_name: each.price for each in settings.models if each.price}
        self.prices |= {each.served_name: each.price for each in settings.upstreams if each.price}

    def add(
        self,
        group: UsageGroup,
        price: Price,
        prompt_tokens: int,
        cached_tokens: int,
        output_tokens: int,
        missed: Mapping[str, int],
    ) -> float:
        """Returns the request's cost."""
        prompt_tokens = min(max(prompt_tokens, 0), _MOST_TOKENS)
        cached_tokens = min(max(cached_tokens, 0), prompt_tokens)
        output_tokens = min(max(output_tokens, 0), _MOST_TOKENS)
        cached_price = price.input if price.cached is None else price.cached
        uncached_tokens = prompt_tokens - cached_tokens
        input_cost = uncached_tokens * price.input + cached_tokens * cached_price
        cost = (input_cost + output_tokens * price.output) / 1e6
        miss_price = max(price.input - cached_price, 0.0) / 1e6
        missed = _paid_misses(missed, uncached_tokens)
        # A changed prompt is the client's doing, new text is no miss, and every other miss is the fleet's.
        by_client = missed.get("changed", 0)
        by_fleet = sum(missed.values()) - by_client - missed.get("new", 0)
        costs = cost, by_client * miss_price, by_fleet * miss_price
        values = [1, prompt_tokens, cached_tokens, output_tokens, *costs]  # in the order of SUMS
        values += [missed.get(cause, 0) for cause in MISS_CAUSES]
        usage = self._open.usage
        if sums := usage.get(group):
            sums[:] = map(add, sums, values)
        elif len(usage) < _MOST_GROUPS:
            usage[group] = values
        else:
            self._drop()
        return cost

    def note(self, entry: AuditEntry) -> None:
        """Queues the audit entry of a change that does not wait for the database, such as a drain."""
        if len(self._open.audit) < _MOST_AUDIT_ENTRIES:
            self._open.audit.append(entry)
        else:
            _log.error(
                "the audit trail misses %s, since too many entries wait for the database", entry.action
            )

    def next_batch(self) -> Batch | None:
        """The batch to write. It stays the same until `note_written` is called with it."""
        if self._sending is None and (self._open.usage or self._open.audit):
            self._sending, self._open = self._open, Batch(self._open.writer, self._open.number + 1, {})
            self._is_dropping = False
        return self._sending

    def note_written(self, batch: Batch) -> None:
        if batch is self._sending:
            self._sending = None

    def unsent_costs(self) -> dict[tuple[str, str], float]:
        """The costs that have not been sent to the database, by account and by day or month."""
        costs: defaultdict[tuple[str, str], float] = defaultdict(float)
        for group, sums in self._open.usage.items():
            for account in group.accounts:
                costs[account, group.day] += sums[_COST]
                costs[account, group.day[:7]] += sums[_COST]
        return costs

    def _drop(self) -> None:
        if not self._is_dropping:
            _log.error("usage is being lost: the buffer is full, and the database does not take it")
        self._is_dropping = True
        self.dropped_requests += 1


def _paid_misses(missed: Mapping[str, int], uncached_tokens: int) -> dict[str, int]:
    """Leaves out the first missed tokens if they were computed ahead, since those are billed as cached."""
    paid = {}
    for cause, tokens in reversed(list(missed.items())):
        paid[cause] = min(tokens, uncached_tokens)
        uncached_tokens -= paid[cause]
    return paid
