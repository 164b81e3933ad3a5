"""The few figures that the router takes from vLLM's /metrics page."""

import re

from warmroute.fleet.engines.info import RankLoad, Report
from warmroute.fleet.engines.metrics_page import read_labels, read_start_time, samples

_ENGINE = re.compile(rb'\bengine="(\d{1,4})"')
_LOAD_METRICS = {
    "running": b"vllm:num_requests_running",
    "waiting": b"vllm:num_requests_waiting",
    "kv_usage": b"vllm:kv_cache_usage_perc",
    "generated_tokens": b"vllm:generation_tokens_total",
}


def read_report(page: bytes) -> Report:
    return Report(read_start_time(page), read_loads(page))


def read_loads(page: bytes) -> dict[int, RankLoad]:
    loads: dict[int, RankLoad] = {}
    for field, name in _LOAD_METRICS.items():
        for labels, value in samples(page, name):
            engine = _ENGINE.search(labels)
            setattr(loads.setdefault(int(engine[1]) if engine else 0, RankLoad()), field, value)
    return loads


def read_tier_config(page: bytes) -> dict[str, str]:
    """Empty before 0.35."""
    return read_labels(next((labels for labels, _ in samples(page, b"vllm:kv_offload_config_info")), b""))


def read_cache_config(page: bytes) -> dict[str, str]:
    return read_labels(next((labels for labels, _ in samples(page, b"vllm:cache_config_info")), b""))
