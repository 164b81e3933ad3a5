"""The metrics that are read off the router's state when Prometheus asks."""

import time
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmroute.fleet.rank import Rank
from warmroute.fleet.worker import WorkerState
from warmroute.gateway.http.connections import Connections
from warmroute.gateway.models.pool import Pool
from warmroute.gateway.state import Gateway
from warmroute.gateway.telemetry.log_writer import dropped_line_count

# A name that ends in _total is a counter. A reading of None leaves the series out.
_RANK_READINGS: dict[str, tuple[str, Callable[[Rank], float | None]]] = {
    "inflight": ("This router's open requests.", lambda rank: rank.target.inflight),
    "running": ("Requests it says that it runs.", lambda rank: rank.load.running if rank.load else None),
    "waiting": ("Requests it says that it queues.", lambda rank: rank.load.waiting if rank.load else None),
    "kv_usage": (
        "Share of KV memory in live requests.",
        lambda rank: rank.load.kv_usage if rank.load else None,
    ),
    "index_blocks": ("Blocks that the index holds.", lambda rank: rank.target.index.block_count),
    "capacity_blocks": ("Blocks that fit.", lambda rank: rank.target.index.capacity_blocks),
    "index_complete": ("1 if the index has missed no KV event.", lambda rank: rank.is_index_complete),
    "cpu_tier_tokens": ("Tokens in its host memory.", lambda rank: rank.cpu_tier_tokens),
    "cpu_tier_capacity_tokens": (
        "Tokens that fit there, if told.",
        lambda rank: rank.cpu_tier_capacity_tokens,
    ),
    "disk_tier_tokens": ("Tokens on its disk.", lambda rank: rank.target.index.disk_tier_tokens),
    "events_connected": ("1 if KV events can arrive.", lambda rank: bool(rank.feed and rank.feed.connected)),
    "event_lag_seconds": (
        "Age of the last batch on arrival.",
        lambda rank: rank.feed.lag_s if rank.feed else None,
    ),
    "event_batches_total": ("Batches of KV events.", lambda rank: rank.feed.batches if rank.feed else None),
    "event_gaps_total": ("Gaps in the KV events.", lambda rank: rank.feed.gaps if rank.feed else None),
    "event_unrepaired_gaps_total": (
        "Gaps that replay left.",
        lambda rank: rank.feed.unrepaired_gaps if rank.feed else None,
    ),
}
_POOL_READINGS: dict[str, tuple[str, Callable[[Pool], float]]] = {
    "queue_length": ("Requests that wait in the router.", lambda pool: pool.scheduler.queue_length),
    "wanted_workers": (
        "Workers that the live conversations need.",
        lambda pool: pool.scheduler.wanted_workers(time.monotonic()),
    ),
    "prompt_cache_bytes": ("Memory in reusable ids.", lambda pool: pool.renderer.encoder.cache_bytes_used),
    "engine_step_backs_total": (
        "Fast engines dropped for differing.",
        lambda pool: pool.renderer.fallback_count,
    ),
}


class StateCollector(Collector):
    def __init__(self, gateway: Gateway, connections: Connections) -> None:
        self._gateway = gateway
        self._connections = connections

    def collect(self) -> Iterator[Metric]:
        pools = list(self._gateway.catalog.pools.values())
        yield from _model_families(pools)
        yield from _worker_families(pools)
        for name, text, value in _router_readings(self._gateway, self._connections):
            if value is not None:
                family = _family(name, text)
                family.add_metric([], value)
                yield family


def _router_readings(gateway: Gateway, connections: Connections) -> Iterator[tuple[str, str, float | None]]:
    replication, conversations = gateway.replication, gateway.conversations
    yield "open_body_bytes", "Bodies of open requests.", gateway.body_reader.memory.total
    yield "stored_response_bytes", "Responses kept in this process.", replication.stored_bytes
    yield "redis_up", "1 if Redis answers.", replication.redis.is_up
    yield "redis_losses_total", "Times that Redis was found emptied.", replication.redis.losses
    yield "replica_peers", "Other replicas heard from.", replication.redis.peer_count
    yield "connections", "Open connections of clients.", connections.count
    yield "connection_limit", "How many may have a request open.", connections.limit
    yield "connections_evicted_total", "Idle ones closed to make room.", connections.closed_for_room
    yield "log_lines_dropped_total", "Lines that nobody read in time.", dropped_line_count()
    yield "conversation_cache_bytes", "Memory in kept conversations.", conversations.used_bytes
    yield "conversation_cache_hits_total", "Requests that extended one.", conversations.hit_count
    yield "conversation_cache_step_backs_total", "Failed spot checks.", conversations.failed_check_count
    if gateway.capture:
        yield "capture_up", "1 until a full disk or its size ends it.", not gateway.capture.is_stopped
    if accounts := gateway.accounts:
        unwritten, dropped = accounts.ledger.unwritten_requests, accounts.ledger.dropped_requests
        yield "database_up", "1 if it can be read and written.", accounts.problem is None
        yield "usage_unwritten_requests", "Requests whose usage waits for the database.", unwritten
        yield "usage_dropped_requests_total", "Requests whose usage found the buffer full.", dropped


def _model_families(pools: list[Pool]) -> Iterator[Metric]:
    info = _family("model_info", "Always 1.", "model", "render_version")
    for pool in pools:
        info.add_metric([pool.name, pool.renderer.render_version], 1)
    yield info
    ahead = _family(
        "prefill_ahead_tokens_total", "Tokens computed before a client asked.", "model", "outcome"
    )
    for pool in pools:
        for outcome, tokens in pool.scheduler.ahead.tokens.items():
            ahead.add_metric([pool.name, outcome], tokens)
    yield ahead
    for name, (text, read) in _POOL_READINGS.items():
        family = _family(name, text, "model")
        for pool in pools:
            family.add_metric([pool.name], read(pool))
        yield family


def _worker_families(pools: list[Pool]) -> Iterator[Metric]:
    workers = [(pool.name, worker) for pool in pools for worker in pool.fleet.workers.values()]
    states = _family("worker_state", "1 for the state that it is in.", "model", "worker", "state")
    for model, worker in workers:
        for state in WorkerState:
            states.add_metric([model, worker.url, state.value], worker.state is state)
    yield states
    for name, (text, read) in _RANK_READINGS.items():
        family = _family(f"worker_{name}", text, "model", "worker", "rank")
        for model, worker in workers:
            for rank in worker.ranks:
                if (value := read(rank)) is not None:
                    family.add_metric([model, worker.url, str(rank.number or 0)], value)
        yield family


def _family(name: str, text: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"warmroute_{name}", text, labels=labels)
