"""What this process answers when one behind the same port asks it. The asker's own process answers too."""

import time
from collections import Counter
from collections.abc import Callable

import msgspec

from warmroute.gateway.state import Gateway
from warmroute.gateway.telemetry.recent import RECORDS_SHOWN, Search, describe

_WINDOW_S = 60.0


def process_answers(gateway: Gateway) -> dict[str, Callable[[str], bytes]]:
    """By topic. See `ProcessGroup.ask`."""

    def recent(_: str) -> bytes:
        pools = gateway.catalog.pools.values()
        digest = gateway.recent.digest(time.time() - _WINDOW_S, RECORDS_SHOWN)
        digest.ahead_tokens = sum((Counter(pool.scheduler.ahead.tokens) for pool in pools), Counter[str]())
        return msgspec.json.encode(digest)

    def request(request_id: str) -> bytes:
        record = gateway.recent.get(request_id)
        return msgspec.json.encode(describe(record)) if record else b""

    def requests(search: str) -> bytes:
        return msgspec.json.encode(gateway.recent.find(msgspec.json.decode(search, type=Search)))

    def metrics_page(names_tenants: str) -> bytes:
        gateway.metrics.keep_only(gateway.tenant_names())
        return gateway.metrics.page(names_tenants=bool(names_tenants))

    def follow_reload(reloaded_number: str) -> bytes:
        if reloaded_number != str(gateway.processes.number):
            gateway.reload_soon()
        return b""

    def follow_accounts(asked: str) -> bytes:
        step, since_s = asked.split()
        return b"behind" if gateway.accounts and gateway.accounts.hurry(step, float(since_s)) else b""

    return {
        "accounts": follow_accounts,
        "keys": gateway.trade_keys,
        "metrics": metrics_page,
        "recent": recent,
        "request": request,
        "requests": requests,
        "reload": follow_reload,
    }
