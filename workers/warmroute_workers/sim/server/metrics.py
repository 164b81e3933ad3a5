"""The part of vLLM's /metrics that routers read."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from warmroute_workers.sim.server.options import SimOptions
from warmroute_workers.sim.server.rank import Rank

_GAUGES: dict[str, Callable[[Rank], float]] = {
    "num_requests_running": lambda rank: len(rank.engine.running),
    "num_requests_waiting": lambda rank: len(rank.engine.waiting) + rank.deferred_count,
    "kv_cache_usage_perc": lambda rank: rank.engine.kv_usage,
}
_COUNTERS: dict[str, Callable[[Rank], float]] = {
    "num_preemptions": lambda rank: rank.engine.preemptions,
    "prefix_cache_queries": lambda rank: rank.prompt_tokens,
    "prefix_cache_hits": lambda rank: _device_hit_tokens(rank),
    "prompt_tokens": lambda rank: rank.prompt_tokens,
    "prompt_tokens_cached": lambda rank: rank.cached_tokens,
    "generation_tokens": lambda rank: rank.output_tokens,
}


class Metrics(Collector):
    def __init__(self, ranks: Sequence[Rank], model: str, options: SimOptions) -> None:
        self._ranks, self._model, self._options = ranks, model, options
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for kind, readers in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, read in readers.items():
                family = kind(f"vllm:{name}", "Simulated.", labels=["engine", "model_name"])
                for number, rank in enumerate(self._ranks):
                    family.add_metric([str(number), self._model], read(rank))
                yield family
        yield from self._about_moves()
        cache = GaugeMetricFamily("vllm:cache_config_info", "Simulated.")
        for number, rank in enumerate(self._ranks):
            block_tokens, block_count = rank.engine.block_tokens, rank.engine.pool.usable_blocks + 1
            context_tokens = self._options.context_tokens or block_tokens
            labels = {
                "engine": number,
                "block_size": block_tokens,
                "num_gpu_blocks": block_count * len(self._ranks),  # vLLM adds up all ranks
                "kv_cache_size_tokens": rank.engine.cache.needs.stated_tokens(block_count, context_tokens),
                "prefix_match_unit": rank.engine.layout.match_unit_tokens or None,
                "enable_prefix_caching": True,
                "hash_block_size": None,
                "sliding_window": None,
            }
            cache.add_sample(cache.name, {name: str(value) for name, value in labels.items()}, 1)
        yield cache

    def _about_moves(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for number, rank in enumerate(self._ranks):
            for name, labels, value in _move_samples(rank, self._options):
                base, _, suffix = name.rpartition("_")
                kind = {"total": "counter", "count": "summary", "sum": "summary"}.get(suffix, "gauge")
                base = name if kind == "gauge" else base
                family = families.setdefault(base, Metric(base, "Simulated.", kind))
                family.add_sample(name, {"engine": str(number), "model_name": self._model, **labels}, value)
        yield from families.values()


def _device_hit_tokens(rank: Rank) -> int:
    return rank.cached_tokens - rank.moves.host_hit_tokens - rank.moves.peer_hit_tokens


def _move_samples(rank: Rank, options: SimOptions) -> Iterator[tuple[str, dict[str, str], float]]:
    moves, times, token_bytes = rank.moves, rank.engine.times, options.kv_token_bytes or 0
    on_device = _device_hit_tokens(rank)
    for reason, count in ("capacity", len(rank.engine.waiting)), ("deferred", rank.deferred_count):
        yield "vllm:num_requests_waiting_by_reason", {"reason": reason}, count
    for source, count in (
        ("device", on_device),
        ("host", moves.host_hit_tokens),
        ("p2p", moves.peer_hit_tokens),
    ):
        yield "vllm:prompt_tokens_cached_by_source_total", {"source": source}, count
    if rank.engine.tier or options.role:
        yield "vllm:external_prefix_cache_queries_total", {}, rank.prompt_tokens - on_device
        yield "vllm:external_prefix_cache_hits_total", {}, rank.cached_tokens - on_device
        yield "sim:wrong_kv_requests_total", {}, moves.wrong_kv_requests
    if rank.engine.tier:
        for way, tokens in ("store", moves.stored_tokens), ("load", moves.loaded_tokens):
            yield f"vllm:kv_offload_{way}_bytes_total", {}, tokens * token_bytes
            yield f"vllm:kv_offload_{way}_time_total", {}, tokens * times.tier_token_s * options.time_scale
    if (tier := rank.engine.tier) and rank.prompt_tokens:  # vLLM's appear with the engine's first step
        sizes = {"cpu_num_chunks": str(tier.capacity_blocks), "cpu_blocks_per_chunk": "1"}
        yield "vllm:kv_offload_config_info", sizes, 1
        yield "vllm:kv_offload_cpu_cache_resident_perc", {}, tier.fill
    if moves.pulled_tokens:
        yield "vllm:kv_offload_tiering_read_bytes_total", {"tier": "1:p2p"}, moves.pulled_tokens * token_bytes
    if options.role:
        seconds = moves.handed_over_tokens * times.peer_token_s * options.time_scale
        for name, total in (
            ("bytes_transferred", moves.handed_over_tokens * token_bytes),
            ("xfer_time_seconds", seconds),
        ):
            yield f"vllm:nixl_{name}_count", {}, moves.hand_overs
            yield f"vllm:nixl_{name}_sum", {}, total
        yield "vllm:nixl_num_failed_transfers_total", {}, moves.failed_hand_overs
        yield "vllm:nixl_num_kv_expired_reqs_total", {}, moves.expired_leases
