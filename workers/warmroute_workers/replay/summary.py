"""What a replay measured."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import ceil, exp, log
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace


class Timing(Struct, gc=False):
    """One answered request. Times run from when it was first sent, so queueing and refusals count."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ttft_s: float
    e2e_s: float
    sent_at: float = 0.0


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
    ttft_p90_s: float = 0.0
    ttft_p95_s: float = 0.0
    ttft_max_s: float = 0.0
    token_gap_p99_s: float | None = None  # between a reply's tokens; known only in a simulation
    prefill_s: float = 0.0  # the simulated workers' time on prompts, all together
    pulls: int = 0
    splits: int = 0


class TokenGaps:
    """Counts the gaps between tokens in bins 2% wide."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, gap_s: float, count: int) -> None:
        self._counts[round(log(gap_s) * 50)] += count

    def percentile_s(self, share: float) -> float | None:
        left = share * self._counts.total()
        for position in sorted(self._counts):
            if (left := left - self._counts[position]) <= 0:
                return exp(position / 50)
        return None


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
        ttft_p90_s=_percentile(first_tokens_s, 0.9),
        ttft_p95_s=_percentile(first_tokens_s, 0.95),
        ttft_max_s=first_tokens_s[-1],
    )


def summarize_window(timings: Sequence[Timing], start_s: float, end_s: float, *, refusals: int) -> Summary:
    """A steady stretch of a simulation, in which a request that is kept waiting counts too.

    The mean end-to-end time is by Little's law: the time spent in open requests, over the requests ended.
    """
    overlapping = [each for each in timings if each.sent_at < end_s and each.sent_at + each.e2e_s > start_s]
    ended = [each for each in overlapping if each.sent_at + each.e2e_s <= end_s]
    open_s = sum(min(each.sent_at + each.e2e_s, end_s) - max(each.sent_at, start_s) for each in overlapping)
    done = summarize(ended, end_s - start_s, refusals=refusals, simulated=True)
    return replace(
        summarize(
            [_as_of(each, end_s) for each in overlapping], end_s - start_s, refusals=refusals, simulated=True
        ),
        hit_rate=done.hit_rate,
        e2e_mean_s=open_s / len(ended),
        requests=len(ended),
        output_tokens_per_s=done.output_tokens_per_s,
    )


def as_table(results: Mapping[str, Summary]) -> str:
    headings = (
        "hit rate",
        "TTFT mean",
        "TTFT p90",
        "TTFT p99",
        "TTFT max",
        "e2e mean",
        "e2e p99",
        "tokens/s",
        "refused",
    )
    rows: list[Sequence[str]] = [("policy", *headings)]
    for name, each in results.items():
        first_tokens_s = each.ttft_mean_s, each.ttft_p90_s, each.ttft_p99_s, each.ttft_max_s
        times = [f"{s:.2f} s" for s in (*first_tokens_s, each.e2e_mean_s, each.e2e_p99_s)]
        cells = name, f"{each.hit_rate:.1%}", *times, f"{each.output_tokens_per_s:.0f}", str(each.refusals)
        rows.append(cells)
    lines = [f"{name:<13}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in rows]
    first = next(iter(results.values()))
    return "\n".join([*lines, f"{first.requests} requests, {'simulated' if first.simulated else 'live'}."])


def _as_of(timing: Timing, now: float) -> Timing:
    age_s = now - timing.sent_at
    return replace(timing, ttft_s=min(timing.ttft_s, age_s), e2e_s=min(timing.e2e_s, age_s))


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[ceil(share * len(ordered)) - 1]
