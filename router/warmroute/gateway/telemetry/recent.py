"""The latest requests, and the sums over them that the status page shows."""

import math
from collections import Counter, defaultdict, deque
from itertools import chain, islice, takewhile
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from warmroute.errors import Fault
from warmroute.gateway.record import TIERS, Record
from warmroute.request import JsonObject
from warmroute.routing.misses import Cause

RECORDS_SHOWN = 25  # on the status page
_KEPT_RECORDS = 2048
_KEPT_FAILURES = 1024
_STEP_S = 2.0
_NOT_FAILED = ("ok", "hung_up")
OUTCOMES = (*_NOT_FAILED, "failed", *(fault.value for fault in Fault))  # "failed" is any fault


class Search(Struct, forbid_unknown_fields=True):
    tenant: str | None = None
    outcome: str | None = None
    limit: Annotated[int, Meta(gt=0, le=1000)] = 100


class Sample(Struct, array_like=True, gc=False):
    """The part of a record that goes into sums. Thousands travel between processes at each poll."""

    ended_unix_s: float
    failed: bool
    worker: str | None
    first_token_s: float | None
    token_sources: dict[str, int]  # empty unless it was answered
    cached_tokens: int
    estimated_prompt_tokens: int
    was_foreseen: bool | None  # None without both a prediction and a worker's count
    move_outcome: str | None

    @classmethod
    def of(cls, record: Record) -> "Sample":
        failed, sources = record.outcome not in _NOT_FAILED, record.token_sources()
        predicted, cached = record.predicted_cached_tokens, record.cached_tokens if sources else None
        was_foreseen = None if predicted is None or cached is None else predicted == cached
        return cls(
            ended_unix_s(record), failed, record.worker, record.first_token_s, sources,
            record.hit_tokens if sources else 0, record.estimated_prompt_tokens, was_foreseen,
            record.move_outcome,
        )  # fmt: skip


class Digest(Struct):
    """One process's latest requests, newest first."""

    records: list[Record]
    samples: list[Sample]
    complete_since_unix_s: float  # later than was asked for, if older records have been dropped
    ahead_tokens: dict[str, int] = {}  # used and wasted, since the process started


class RecentRecords:
    def __init__(self) -> None:
        self._records: deque[Record] = deque()
        # A tenant's failures outlast the records, which a busy router goes through in seconds.
        self._old_failures: deque[Record] = deque(maxlen=_KEPT_FAILURES)
        self._by_id: dict[str, Record] = {}  # the latest of each id, since clients choose them
        self._dropped_until_unix_s = 0.0

    def add(self, record: Record) -> None:
        self._records.appendleft(record)
        for name in _ids_of(record):
            self._by_id[name] = record
        if len(self._records) > _KEPT_RECORDS:
            oldest = self._records.pop()
            self._dropped_until_unix_s = ended_unix_s(oldest)
            if oldest.tenant and oldest.outcome not in _NOT_FAILED:
                self._old_failures.appendleft(oldest)
            for name in _ids_of(oldest):
                if self._by_id[name] is oldest:
                    del self._by_id[name]

    def get(self, request_id: str) -> Record | None:
        return self._by_id.get(request_id)

    def find(self, search: Search) -> list[Record]:
        def matches(record: Record) -> bool:
            outcomes = (None, record.outcome, None if record.outcome in _NOT_FAILED else "failed")
            return search.tenant in (None, record.tenant) and search.outcome in outcomes

        return list(islice(filter(matches, chain(self._records, self._old_failures)), search.limit))

    def digest(self, since_unix_s: float, record_count: int) -> Digest:
        samples = takewhile(lambda sample: sample.ended_unix_s > since_unix_s, map(Sample.of, self._records))
        records = list(islice(self._records, record_count))
        return Digest(records, list(samples), max(since_unix_s, self._dropped_until_unix_s))


def describe(record: Record) -> JsonObject:
    """A record, with what the sums make of it."""
    return asdict(record) | {"token_sources": record.token_sources(), "move_outcome": record.move_outcome}


def ended_unix_s(record: Record) -> float:
    return record.started_unix_s + record.duration_s


def summarize_window(digests: list[Digest], since_unix_s: float, now_unix_s: float) -> JsonObject:
    """Totals, by worker and by step of time, over the period for which every process has its records."""
    since_unix_s = max(since_unix_s, *(digest.complete_since_unix_s for digest in digests))
    samples = [each for digest in digests for each in digest.samples if each.ended_unix_s > since_unix_s]
    by_worker: defaultdict[str, list[Sample]] = defaultdict(list)
    by_step: defaultdict[float, list[Sample]] = defaultdict(list)
    sources: Counter[str] = Counter()
    for sample in samples:
        sources.update(sample.token_sources)
        if sample.worker:
            by_worker[sample.worker].append(sample)
        by_step[sample.ended_unix_s // _STEP_S].append(sample)
    whole_steps = range(math.ceil(since_unix_s / _STEP_S), int(now_unix_s // _STEP_S))
    return _summarize(samples) | {
        "length_s": now_unix_s - since_unix_s,
        "token_sources": sources,
        "missed_tokens": {cause.value: sources[cause] for cause in Cause if cause in sources},
        "tier_tokens": {tier: sources[tier] for tier in TIERS if tier in sources},
        "kv_moves": Counter(sample.move_outcome for sample in samples if sample.move_outcome),
        "workers": {worker: _summarize(served) for worker, served in by_worker.items()},
        "steps": [_summarize(by_step[step]) for step in whole_steps],
    }


def _summarize(samples: list[Sample]) -> JsonObject:
    answered = [sample.token_sources for sample in samples if sample.token_sources]
    prompt_tokens = sum(sum(sources.values()) for sources in answered)
    cached_tokens = sum(sample.cached_tokens for sample in samples)
    is_any_reported = any(sources.keys() != {"unreported"} for sources in answered)
    foreseen = [sample.was_foreseen for sample in samples if sample.was_foreseen is not None]
    first_token_s = sorted(sample.first_token_s for sample in samples if sample.first_token_s is not None)
    return {
        "requests": len(samples),
        "served": len(answered),
        "errors": sum(sample.failed for sample in samples),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "estimated_prompt_tokens": sum(sample.estimated_prompt_tokens for sample in samples),
        "hit_rate": cached_tokens / prompt_tokens if is_any_reported else None,
        "exact_prediction_rate": sum(foreseen) / len(foreseen) if foreseen else None,
        "first_token_p50_s": _percentile(first_token_s, 0.5),
        "first_token_p99_s": _percentile(first_token_s, 0.99),
    }


def _ids_of(record: Record) -> set[str]:
    return {record.id, record.reply_id or record.id}


def _percentile(ascending: list[float], share: float) -> float | None:
    return ascending[int(len(ascending) * share)] if ascending else None
