"""Picks a few figures out of a Prometheus page.

A page is about 90 kB, nearly all histograms. Parsing it all would take milliseconds.
"""

import math
import re
from collections.abc import Iterator

from warmroute.fleet.client.probe import Prober

_LABEL = re.compile(rb'(?<!\w)(\w+)="((?:[^"\\]|\\.)*)"')


async def read_metrics(prober: Prober) -> bytes:
    answer = await prober.ask("/metrics")
    if answer.status in (307, 308):  # where it is mounted as an application of its own
        answer = await prober.ask("/metrics/")
    return answer.body if answer.status == 200 else b""


def read_start_time(page: bytes) -> float | None:
    return next((value for _, value in samples(page, b"process_start_time_seconds")), None)


def read_labels(labels: bytes) -> dict[str, str]:
    return {name.decode(): value.decode(errors="replace") for name, value in _LABEL.findall(labels)}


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
