from warmroute.settings import Price, ServerSettings, Settings
from warmroute.storage.rows import SUMS, UsageGroup
from warmroute.tenants.ledger import Ledger


def test_tokens_computed_ahead_are_billed_as_cached_and_cost_nobody_a_miss():
    ledger, group = (
        Ledger(Settings(server=ServerSettings(), models=[])),
        UsageGroup("2027-01-01", "t", "k", "m"),
    )
    ledger.add(group, Price(input=1e6, cached=0), 1000, 900, 0, {"changed": 630, "new": 70})
    sums = dict(zip(SUMS, ledger._open.usage[group], strict=True))
    assert (sums["missed_changed_tokens"], sums["missed_new_tokens"], sums["client_miss_cost"]) == (
        30,
        70,
        30,
    )
