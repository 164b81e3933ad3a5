"""What a replay measured."""

from collections.abc import Mapping, Sequence
from math import ceil
from statistics import fmean

from msgspec import Struct


class Timing(Struct, gc=False):
    """One answered request. Times run from when it was first sent, so queueing and refusals count."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ttft_s: float
    e2e_s: float


class Summary(Struct, kw_only=True):
    hit_rate: float
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p99_s: float
    e2e_mean_s: float
    e2e_p99_s: float
    requests: int
    refusals: int  # each was sent again
    failures: int
    duration_s: float
    output_tokens_per_s: float
    simulated: bool


def summarize(
    timings: Sequence[Timing], duration_s: float, *, refusals: int, failures: int = 0, simulated: bool
) -> Summary:
    first_tokens_s = sorted(timing.ttft_s for timing in timings)
    ends_s = sorted(timing.e2e_s for timing in timings)
    return Summary(
        hit_rate=sum(each.cached_tokens for each in timings) / sum(each.prompt_tokens for each in timings),
        ttft_mean_s=fmean(first_tokens_s),
        ttft_p50_s=_percentile(first_tokens_s, 0.5),
        ttft_p99_s=_percentile(first_tokens_s, 0.99),
        e2e_mean_s=fmean(ends_s),
        e2e_p99_s=_percentile(ends_s, 0.99),
        requests=len(timings),
        refusals=refusals,
        failures=failures,
        duration_s=duration_s,
        output_tokens_per_s=sum(timing.output_tokens for timing in timings) / duration_s,
        simulated=simulated,
    )


def as_table(results: Mapping[str, Summary]) -> str:
    rows: list[Sequence[str]] = [
        ("policy", "hit rate", "TTFT mean", "TTFT p99", "e2e mean", "e2e p99", "tokens/s", "refused")
    ]
    for name, each in results.items():
        times = [f"{s:.2f} s" for s in (each.ttft_mean_s, each.ttft_p99_s, each.e2e_mean_s, each.e2e_p99_s)]
        cells = name, f"{each.hit_rate:.1%}", *times, f"{each.output_tokens_per_s:.0f}", str(each.refusals)
        rows.append(cells)
    lines = [f"{name:<13}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows]
    first = next(iter(results.values()))
    return "\n".join([*lines, f"{first.requests} requests, {'simulated' if first.simulated else 'live'}."])


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[ceil(share * len(ordered)) - 1]
