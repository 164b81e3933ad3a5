"""Picks a few figures out of a Prometheus page.

A page is about 90 kB, nearly all histograms. Parsing it all would take milliseconds.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmroute.fleet.client.probe import Prober
from warmroute.fleet.engines.info import RankLoad

_LABEL = re.compile(rb'(?<!\w)(\w+)="((?:[^"\\]|\\.)*)"')
_ONE_PRIORITY = re.compile(rb'\bpriority="[^"]')


class LoadMetrics(NamedTuple):
    """An engine's names for the figures of a `RankLoad`."""

    rank_label: re.Pattern[bytes]  # finds the data-parallel rank among a sample's labels
    names: dict[str, bytes]  # by field of RankLoad
    read_tier_blocks: Callable[[bytes], int] | None = None

    def read(self, page: bytes) -> dict[int, RankLoad]:
        loads: dict[int, RankLoad] = {}
        for field, name in self.names.items():
            for labels, value in samples(page, name):
                if _ONE_PRIORITY.search(labels):  # these requests are also in the sample for all priorities
                    continue
                rank = self.rank_label.search(labels)
                load = loads.setdefault(int(rank[1]) if rank else 0, RankLoad())
                # A rank may have several samples: its GPUs repeat a gauge, and a counter comes in parts.
                before = getattr(load, field)
                setattr(load, field, before + value if field == "generated_tokens" else max(before, value))
        tier_blocks = self.read_tier_blocks(page) if self.read_tier_blocks else 0
        for load in loads.values():
            load.cpu_tier_blocks = tier_blocks
        return loads


async def read_metrics(prober: Prober) -> bytes:
    answer = await prober.ask("/metrics")
    if answer.status in (307, 308):  # some servers redirect to the path with a slash
        answer = await prober.ask("/metrics/")
    return answer.body if answer.status == 200 else b""


def read_start_time(page: bytes) -> float | None:
    return next((value for _, value in samples(page, b"process_start_time_seconds")), None)


def read_labels(page: bytes, name: bytes) -> dict[str, str]:
    """The labels of a metric's first sample, which is how an `_info` metric carries its settings."""
    labels = next((labels for labels, _ in samples(page, name)), b"")
    return {key.decode(): value.decode(errors="replace") for key, value in _LABEL.findall(labels)}


def samples(page: bytes, name: bytes) -> Iterator[tuple[bytes, float]]:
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
