"""Each tenant's request rate, token rate and concurrency. Time is an argument, and nothing here waits."""

from collections.abc import Mapping

from msgspec import Struct

from warmroute.errors import Fault, RequestError
from warmroute.settings import Settings, TenantSettings
from warmroute.tenants.access import Tenant


class MeterReport(Struct, array_like=True):
    charged: float  # by this replica, since its last report
    level: float  # by all replicas, as far as this one knows


class TenantReport(Struct, array_like=True):
    """What one replica tells the others about a tenant."""

    open_count: int
    requests: MeterReport
    tokens: MeterReport


class _Meter:
    """A leaky bucket that holds one minute's allowance."""

    def __init__(self) -> None:
        self.per_minute: int | None = None
        self._level = 0.0
        self._unreported = 0.0
        self._drained_at = 0.0

    def wait_s(self, amount: int, now: float) -> float:
        if self.per_minute is None:
            return 0.0
        # More than the whole allowance passes when the bucket is empty, and is paid off afterwards.
        excess = self._drain(now) + min(amount, self.per_minute) - self.per_minute
        return max(excess, 0.0) * 60 / self.per_minute

    def charge(self, amount: float, now: float) -> None:
        if self.per_minute is not None:
            self._level = max(self._drain(now) + amount, 0.0)
            self._unreported += amount

    def report(self, now: float) -> MeterReport:
        level = self._drain(now)
        # After an outage, most of what went unreported has drained already.
        charged, self._unreported = min(self._unreported, level), 0.0
        return MeterReport(charged, level)

    def take_in(self, report: MeterReport, now: float, *, catch_up: bool) -> None:
        self._level = max(self._drain(now) + report.charged, report.level if catch_up else 0.0)

    def _drain(self, now: float) -> float:
        if self.per_minute is None:
            self._level = 0.0
        elif now > self._drained_at:
            self._level = max(self._level - (now - self._drained_at) * self.per_minute / 60, 0.0)
        self._drained_at = max(now, self._drained_at)
        return self._level


class _Account:
    def __init__(self) -> None:
        self.max_concurrency: int | None = None
        self.open_count = 0
        self.requests = _Meter()
        self.tokens = _Meter()


class Ticket:
    """One admitted request. Closing it a second time does nothing."""

    __slots__ = ("_account", "_prompt_tokens")

    def __init__(self, account: _Account | None, prompt_tokens: int) -> None:
        self._account = account
        self._prompt_tokens = prompt_tokens

    def close(self, output_tokens: int, now: float, *, ran: bool = True) -> None:
        """A request that no worker ran gets its prompt tokens back."""
        account, self._account = self._account, None
        if account is not None:
            account.open_count -= 1
            account.tokens.charge(output_tokens if ran else -self._prompt_tokens, now)


_UNLIMITED = Ticket(None, 0)


class Quotas:
    def __init__(self, settings: Settings) -> None:
        self._accounts: dict[str, _Account] = {}
        self._open_by_peer: dict[str, dict[str, int]] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        """Takes new limits and keeps what has been used."""
        self._accounts = {
            tenant.name: self._account_for(tenant)
            for tenant in settings.tenants
            if tenant.requests_per_minute or tenant.tokens_per_minute or tenant.max_concurrency
        }

    def admit(self, tenant: Tenant, prompt_tokens: int, now: float) -> Ticket:
        """Charges a request and its prompt, or refuses it and charges nothing."""
        account = self._accounts.get(tenant.name)
        if account is None:
            return _UNLIMITED
        elsewhere = sum(counts.get(tenant.name, 0) for counts in self._open_by_peer.values())
        if account.max_concurrency and account.open_count + elsewhere >= account.max_concurrency:
            raise _limited(tenant, f"{account.max_concurrency} requests open at once", 1.0)
        request_wait_s = account.requests.wait_s(1, now)
        token_wait_s = account.tokens.wait_s(prompt_tokens, now)
        if token_wait_s > request_wait_s:
            raise _limited(tenant, f"{account.tokens.per_minute} tokens a minute", token_wait_s)
        if request_wait_s:
            raise _limited(tenant, f"{account.requests.per_minute} requests a minute", request_wait_s)
        account.open_count += 1
        account.requests.charge(1, now)
        account.tokens.charge(prompt_tokens, now)
        return Ticket(account, prompt_tokens)

    def report(self, now: float) -> dict[str, TenantReport]:
        """For the other replicas. Each charge is in one report only, and idle tenants are in none."""
        reports = {
            name: TenantReport(account.open_count, account.requests.report(now), account.tokens.report(now))
            for name, account in self._accounts.items()
        }
        return {name: report for name, report in reports.items() if report != _IDLE}

    def take_in(self, peer: str, reports: Mapping[str, TenantReport], now: float) -> None:
        catch_up = peer not in self._open_by_peer  # its earlier charges never reached us
        self._open_by_peer[peer] = {name: report.open_count for name, report in reports.items()}
        for name, report in reports.items():
            if account := self._accounts.get(name):
                account.requests.take_in(report.requests, now, catch_up=catch_up)
                account.tokens.take_in(report.tokens, now, catch_up=catch_up)

    def forget(self, peer: str) -> None:
        self._open_by_peer.pop(peer, None)

    def _account_for(self, tenant: TenantSettings) -> _Account:
        account = self._accounts.get(tenant.name) or _Account()
        account.max_concurrency = tenant.max_concurrency
        account.requests.per_minute = tenant.requests_per_minute
        account.tokens.per_minute = tenant.tokens_per_minute
        return account


_IDLE = TenantReport(0, MeterReport(0.0, 0.0), MeterReport(0.0, 0.0))


def _limited(tenant: Tenant, limit: str, wait_s: float) -> RequestError:
    return RequestError(
        f"Rate limit reached: tenant {tenant.name} is limited to {limit}.",
        Fault.RATE_LIMITED,
        retry_after_s=wait_s,
    )
