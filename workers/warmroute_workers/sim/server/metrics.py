"""The part of vLLM's /metrics that routers read."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from warmroute_workers.sim.server.rank import Rank

_GAUGES: dict[str, Callable[[Rank], float]] = {
    "num_requests_running": lambda rank: len(rank.engine.running),
    "num_requests_waiting": lambda rank: len(rank.engine.waiting),
    "kv_cache_usage_perc": lambda rank: rank.engine.kv_usage,
}
_COUNTERS: dict[str, Callable[[Rank], float]] = {
    "num_preemptions": lambda rank: rank.engine.preemptions,
    "prefix_cache_queries": lambda rank: rank.prompt_tokens,
    "prefix_cache_hits": lambda rank: rank.cached_tokens,
    "prompt_tokens": lambda rank: rank.prompt_tokens,
    "prompt_tokens_cached": lambda rank: rank.cached_tokens,
    "generation_tokens": lambda rank: rank.output_tokens,
}


class Metrics(Collector):
    def __init__(self, ranks: Sequence[Rank], model: str) -> None:
        self._ranks, self._model = ranks, model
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
        cache = GaugeMetricFamily("vllm:cache_config_info", "Simulated.")
        for number, rank in enumerate(self._ranks):
            block_tokens, block_count = rank.engine.block_tokens, rank.engine.pool.usable_blocks + 1
            labels = {
                "engine": number,
                "block_size": block_tokens,
                "num_gpu_blocks": block_count,
                "kv_cache_size_tokens": block_count * block_tokens,
                "enable_prefix_caching": True,
                "hash_block_size": None,
                "sliding_window": None,
            }
            cache.add_sample(cache.name, {name: str(value) for name, value in labels.items()}, 1)
        yield cache
