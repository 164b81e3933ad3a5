"""The rates and concurrency of tenants and keys. Time is an argument, and nothing here waits."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct, field

from warmroute.errors import Fault, RequestError
from warmroute.settings import Settings, TenantSettings
from warmroute.storage.rows import describe_account
from warmroute.tenants.access import Tenant


class MeterReport(Struct, array_like=True):
    charged: float  # by this replica, since its last report
    level: float  # by all replicas, as far as this one knows


class TenantReport(Struct, array_like=True):
    """What one replica tells the others about a tenant."""

    open_count: int
    requests: MeterReport
    tokens: MeterReport
    countings: MeterReport = field(default_factory=lambda: MeterReport(0.0, 0.0))


class _Charge(Struct, gc=False):
    undrained: float  # what is left of it in the bucket, and so can still be refunded


class _Meter:
    """A leaky bucket that holds one minute's allowance. Its oldest charge drains first."""

    def __init__(self) -> None:
        self.per_minute: int | None = None
        self._level = 0.0
        self._charges: deque[_Charge] = deque()
        self._unreported = 0.0
        self._drained_at = 0.0

    def wait_s(self, amount: int, now: float) -> float:
        if self.per_minute is None:
            return 0.0
        # An amount above the whole allowance passes once the bucket is empty, and later requests then wait.
        excess = self._drain(now) + min(amount, self.per_minute) - self.per_minute
        return max(excess, 0.0) * 60 / self.per_minute

    def charge(self, amount: float, now: float) -> _Charge:
        if self.per_minute is None or amount <= 0:
            return _Charge(0.0)
        self._drain(now)
        self._unreported += amount
        return self._raise(amount)

    def refund(self, charge: _Charge, amount: float, now: float) -> None:
        """Gives back only what has not drained yet. The rest would come out of other requests' charges."""
        self._drain(now)
        amount = min(amount, charge.undrained)
        charge.undrained -= amount
        self._level = max(self._level - amount, 0.0)
        self._unreported -= amount

    def report(self, now: float) -> MeterReport:
        level = self._drain(now)
        # After an outage, most of what went unreported has drained already.
        charged, self._unreported = min(self._unreported, level), 0.0
        return MeterReport(charged, level)

    def take_in(self, report: MeterReport, now: float, *, catch_up: bool) -> None:
        """Adds a peer's charges. With `catch_up`, also rises to the level that the peer has."""
        level = self._drain(now)
        change = max(report.charged, report.level - level) if catch_up else report.charged
        if change > 0:
            self._raise(change)
        else:
            self._lower(-change)

    def _drain(self, now: float) -> float:
        if self.per_minute is None:
            self._lower(self._level)
        elif now > self._drained_at:
            self._lower((now - self._drained_at) * self.per_minute / 60)
        self._drained_at = max(now, self._drained_at)
        return self._level

    def _raise(self, amount: float) -> _Charge:
        self._level += amount
        self._charges.append(_Charge(amount))
        return self._charges[-1]

    def _lower(self, amount: float) -> None:
        self._level = max(self._level - amount, 0.0)
        while self._charges and (self._charges[0].undrained <= amount or not self._level):
            oldest = self._charges.popleft()
            amount -= oldest.undrained
            oldest.undrained = 0.0
        if self._charges:
            self._charges[0].undrained -= amount


class _RefusedPrompt(NamedTuple):
    body_bytes: int
    tokens: int
    until: float


class _Account:
    def __init__(self, name: str) -> None:
        self.name = name
        self.max_concurrency: int | None = None
        self.open_count = 0
        self.requests = _Meter()
        self.tokens = _Meter()
        # Requests to count tokens have a meter of their own, since agents make several for each turn.
        self.countings = _Meter()
        self.refused = _RefusedPrompt(0, 0, 0.0)

    def expected_tokens(self, body_bytes: int, now: float) -> int:
        """A guess at a prompt's tokens before its body is read: 1, unless it looks like the retry of one just
        refused.
        """
        is_retry = now < self.refused.until and 0 < self.refused.body_bytes <= body_bytes
        return self.refused.tokens if is_retry else 1

    def token_refusal(self, wait_s: float) -> RequestError:
        return _limited(self.name, f"{self.tokens.per_minute} tokens a minute", wait_s)

    def check(self, now: float, open_elsewhere: int, body_bytes: int, *, counting: bool) -> None:
        if self.max_concurrency and self.open_count + open_elsewhere >= self.max_concurrency:
            raise _limited(self.name, f"{self.max_concurrency} requests open at once", 1.0)
        request_wait_s = max(self.requests.wait_s(1, now), self.countings.wait_s(1, now) if counting else 0)
        token_wait_s = self.tokens.wait_s(1 if counting else self.expected_tokens(body_bytes, now), now)
        if token_wait_s > request_wait_s:
            raise self.token_refusal(token_wait_s)
        if request_wait_s:
            raise _limited(self.name, f"{self.requests.per_minute} requests a minute", request_wait_s)


class _Use(Struct):
    """What one request has taken from one account."""

    account: _Account
    request: _Charge
    prompt: _Charge


class Ticket:
    """One admitted request. Settling it a second time does nothing."""

    __slots__ = ("_body_bytes", "_prompt_tokens", "_uses")

    def __init__(self, uses: list[_Use], body_bytes: int) -> None:
        self._uses = uses  # empty for a caller without limits, and once the ticket is settled
        self._body_bytes = body_bytes
        self._prompt_tokens = 0

    def charge_prompt(self, tokens: int, now: float) -> None:
        """Replaces an earlier charge. If it refuses, the request has cost its tenant and its key nothing."""
        for use in self._uses:
            use.account.tokens.refund(use.prompt, self._prompt_tokens, now)
        self._prompt_tokens = 0
        for account in (use.account for use in self._uses):
            if wait_s := account.tokens.wait_s(tokens, now):
                for use in self._uses:
                    use.account.requests.refund(use.request, 1, now)
                account.refused = _RefusedPrompt(self._body_bytes, tokens, now + wait_s)
                raise account.token_refusal(wait_s)
        self._prompt_tokens = tokens
        for use in self._uses:
            use.prompt = use.account.tokens.charge(tokens, now)

    def settle(self, reached_tokens: int, output_tokens: int, now: float) -> None:
        """Ends the request. Of the prompt, only the tokens that reached a worker stay charged."""
        unsent_tokens = self._prompt_tokens - reached_tokens  # negative if a worker counted media
        while self._uses:
            use = self._uses.pop()
            use.account.open_count -= 1
            use.account.tokens.refund(use.prompt, max(unsent_tokens, 0), now)
            use.account.tokens.charge(output_tokens + max(-unsent_tokens, 0), now)


class Quotas:
    def __init__(self, settings: Settings) -> None:
        self._accounts: dict[str, _Account] = {}
        self._in_use: set[str] = set()  # so that a report does not walk thousands of idle tenants
        self._open_by_peer: dict[str, dict[str, int]] = {}  # each peer's open requests, by tenant
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Takes new limits and keeps what has been used."""
        self._accounts = {
            tenant.name: self._account_for(tenant)
            for tenant in settings.tenants
            if tenant.requests_per_minute or tenant.tokens_per_minute or tenant.max_concurrency
        }
        self._in_use &= self._accounts.keys()

    def open(self, tenant: Tenant, now: float, *, counting: bool = False, body_bytes: int = 0) -> Ticket:
        """Admits a request whose body is still unread, or refuses it and charges nothing.

        A `counting` request only counts or converts tokens, and spends none of the allowance for the others.
        """
        accounts = [self._accounts[name] for name in tenant.accounts if name in self._accounts]
        for account in accounts:
            elsewhere = sum(counts.get(account.name, 0) for counts in self._open_by_peer.values())
            account.check(now, elsewhere, body_bytes, counting=counting)
        uses = []
        for account in accounts:
            account.open_count += 1
            self._in_use.add(account.name)
            meter = account.countings if counting else account.requests
            uses.append(_Use(account, meter.charge(1, now), _Charge(0.0)))
        return Ticket(uses, body_bytes)

    def report(self, now: float) -> dict[str, TenantReport]:
        """For the other replicas. Each charge is in one report only, and idle tenants are in none."""
        reports = {}
        for name in self._in_use:
            account = self._accounts[name]
            meters = account.requests, account.tokens, account.countings
            report = TenantReport(account.open_count, *(meter.report(now) for meter in meters))
            if report != _IDLE:
                reports[name] = report
        self._in_use = set(reports)
        return reports

    def take_in(self, peer: str, reports: Mapping[str, TenantReport], now: float) -> None:
        catch_up = peer not in self._open_by_peer  # a new peer, whose earlier charges never reached us
        self._open_by_peer[peer] = {name: report.open_count for name, report in reports.items()}
        for name, report in reports.items():
            if account := self._accounts.get(name):
                self._in_use.add(name)
                account.requests.take_in(report.requests, now, catch_up=catch_up)
                account.tokens.take_in(report.tokens, now, catch_up=catch_up)
                account.countings.take_in(report.countings, now, catch_up=catch_up)

    def forget(self, peer: str) -> None:
        self._open_by_peer.pop(peer, None)

    def _account_for(self, tenant: TenantSettings) -> _Account:
        account = self._accounts.get(tenant.name) or _Account(tenant.name)
        account.max_concurrency = tenant.max_concurrency
        account.requests.per_minute = account.countings.per_minute = tenant.requests_per_minute
        account.tokens.per_minute = tenant.tokens_per_minute
        return account


_IDLE = TenantReport(0, MeterReport(0.0, 0.0), MeterReport(0.0, 0.0))


def _limited(account: str, limit: str, wait_s: float) -> RequestError:
    return RequestError(
        f"Rate limit reached: {describe_account(account)} is limited to {limit}.",
        Fault.RATE_LIMITED,
        retry_after_s=wait_s,
    )
