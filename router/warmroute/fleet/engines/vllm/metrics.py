"""The few figures that the router takes from a worker's /metrics page.

A page is about 90 kB, nearly all histograms. Parsing it all would take milliseconds.
"""

import math
import re
from collections.abc import Iterator

import msgspec

_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
_ENGINE = re.compile(rb'\bengine="(\d{1,4})"')


class RankLoad(msgspec.Struct):
    running: float = 0
    waiting: float = 0
    kv_usage: float = 0
    generated_tokens: float = 0


_LOAD_METRICS = {
    "running": b"vllm:num_requests_running",
    "waiting": b"vllm:num_requests_waiting",
    "kv_usage": b"vllm:kv_cache_usage_perc",
    "generated_tokens": b"vllm:generation_tokens_total",
}


def read_loads(page: bytes) -> dict[int, RankLoad]:
    loads: dict[int, RankLoad] = {}
    for field, name in _LOAD_METRICS.items():
        for labels, value in _samples(page, name):
            engine = _ENGINE.search(labels)
            setattr(loads.setdefault(int(engine[1]) if engine else 0, RankLoad()), field, value)
    return loads


def read_start_time(page: bytes) -> float | None:
    return next((value for _, value in _samples(page, b"process_start_time_seconds")), None)


def read_cache_config(page: bytes) -> dict[str, str]:
    labels = next((labels for labels, _ in _samples(page, b"vllm:cache_config_info")), b"")
    return {name.decode(): value.decode(errors="replace") for name, value in _LABEL.findall(labels)}


def _samples(page: bytes, name: bytes) -> Iterator[tuple[bytes, float]]:
    """The labels and value of each sample. The format keeps a metric's lines together, so stop after them."""
    found = False
    start = page.find(name)
    while start >= 0:
        end = page.find(b"\n", start)
        end = len(page) if end < 0 else end
        rest = page[start + len(name) : end]
        if (start == 0 or page[start - 1] == ord("\n")) and rest[:1] in (b"{", b" "):
            found = True
            labels, _, tail = rest.rpartition(b"}")
            if (value := _number(tail)) is not None:
                yield labels, value
        if found and not page.startswith(name, end + 1):
            return
        start = page.find(name, end)


def _number(text: bytes) -> float | None:
    try:
        value = float(text.split()[0])
    except (ValueError, IndexError):
        return None
    return value if math.isfinite(value) and value >= 0 else None
