"""The metrics of the database and of the usage that waits for it."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmroute.tenants.accounts import Accounts


class LedgerCollector(Collector):
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts

    def collect(self) -> Iterator[Metric]:
        ledger, is_up = self._accounts.ledger, self._accounts.problem is None
        yield GaugeMetricFamily("warmroute_database_up", "1 if it can be read and written.", is_up)
        yield GaugeMetricFamily(
            "warmroute_usage_unwritten_requests",
            "Requests whose usage waits for the database.",
            ledger.unwritten_requests,
        )
        yield CounterMetricFamily(
            "warmroute_usage_dropped_requests_total",
            "Requests whose usage found the buffer full.",
            ledger.dropped_requests,
        )
