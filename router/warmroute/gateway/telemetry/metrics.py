"""What the router counts. Every label takes its values from the settings or from a fixed set."""

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from warmroute.fleet.client.failures import FailureKind
from warmroute.gateway.record import TIERS, Record
from warmroute.routing.misses import Cause

_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_STEP_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class _SummedOverTenants(Collector):
    """A registry's metrics without the label `tenant`."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._retired: defaultdict[tuple[str, str], float] = defaultdict(float)  # by sample name and model

    def keep(self, sample: Sample) -> None:
        """Goes on counting a series that is removed, since a sum that falls looks like a restart."""
        self._retired[sample.name, sample.labels["model"]] += sample.value

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            name = f"{family.name}_total"
            sums = {model: value for (retired, model), value in self._retired.items() if retired == name}
            for sample in family.samples:
                if "tenant" in sample.labels:
                    sums[sample.labels["model"]] = sums.get(sample.labels["model"], 0) + sample.value
            if sums:
                family.samples = [Sample(name, {"model": model}, value) for model, value in sums.items()]
            yield family


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._summed = _SummedOverTenants(self.registry)
        self._by_tenant: list[Counter] = []  # each has the labels `model` and `tenant`
        ProcessCollector(namespace="warmroute", registry=self.registry)
        self._requests = self._counter(
            "requests", "Requests that ended.", "model", "route", "status", "outcome"
        )
        self._modes = self._counter("prompts", "Rendered requests, by prompt mode.", "model", "mode")
        self._repairs = self._counter("repairs", "Items mended or skipped in requests.", "model", "kind")
        self._failures = self._counter("worker_failures", "Attempts that a worker failed.", "model", "kind")
        self._retries = self._counter("retries", "Requests sent on to another worker.", "model")
        self._continuations = self._counter("continuations", "Streams continued elsewhere.", "model")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens billed.", "model", "tenant")
        self._unfinished_tokens = self._counter(
            "unfinished_prompt_tokens", "Those of requests that were cancelled or failed.", "model", "tenant"
        )
        self._cached_tokens = self._counter("cached_tokens", "Those that were cached.", "model", "tenant")
        self._output_tokens = self._counter("completion_tokens", "Tokens generated.", "model", "tenant")
        self._predicted = self._counter("predicted_cached_tokens", "Cached tokens foreseen.", "model")
        self._estimated = self._counter(
            "estimated_prompt_tokens", "Prompt tokens whose hits and misses are estimates.", "model"
        )
        self._mispredicted = self._counter(
            "mispredicted_tokens", "How far predictions were over or under.", "model", "direction"
        )
        self._missed = self._counter("missed_tokens", "Uncached prompt tokens, by cause.", "model", "cause")
        self._tier_tokens = self._counter(
            "predicted_tier_tokens", "Cached tokens foreseen, by where they were.", "model", "tier"
        )
        self._moves = self._counter("kv_moves", "Requests that got KV from another worker.", "model", "kind")
        self._failed_moves = self._counter("failed_kv_moves", "Moves that gave way to computing.", "model")
        self._fallbacks = self._counter("fallbacks", "Requests that it passed to another model.", "model")
        self._reloads = self._counter("reloads", "Reloads of the configuration.", "result")
        self._duration = self._histogram("request_duration", "From arrival to the end.", _LATENCY_BUCKETS_S)
        self._first_token = self._histogram("time_to_first_token", "Queue included.", _LATENCY_BUCKETS_S)
        self._between = self._histogram("time_between_tokens", "Each reply's mean.", _STEP_BUCKETS_S)
        self._queue = self._histogram("queue_time", "Waiting in the router.", _LATENCY_BUCKETS_S)
        self._render = self._histogram("render_time", "From messages to ids.", _STEP_BUCKETS_S)
        for result in ("ok", "refused"):
            self._reloads.labels(result)
        # `labels` takes a lock and checks its arguments, which costs more than the update.
        self._count = cache(Counter.labels)
        self._time = cache(Histogram.labels)

    def add_model(self, model: str) -> None:
        """Start the rare series at zero, since `increase` misses a counter's first value."""
        for counter in (self._retries, self._continuations, self._failed_moves, self._fallbacks):
            counter.labels(model)
        for counter, values in (
            (self._failures, [kind.value for kind in FailureKind]),
            (self._mispredicted, ("over", "under")),
            (self._tier_tokens, TIERS),
            (self._moves, ("pull", "split")),
            (self._modes, ("ids", "worker")),
            (self._missed, [cause.value for cause in Cause]),
        ):
            for value in values:
                counter.labels(model, value)

    def page(self, *, names_tenants: bool) -> bytes:
        return generate_latest(self.registry if names_tenants else self._summed)

    def keep_only(self, tenants: Container[str]) -> None:
        """Removes the series of tenants that no longer exist."""
        for counter in self._by_tenant:
            for sample in next(iter(counter.collect())).samples:
                if sample.labels["tenant"] not in tenants:
                    self._summed.keep(sample)
                    counter.remove(*sample.labels.values())
                    self._count.cache_clear()

    def count_reload(self, *, ok: bool) -> None:
        self._reloads.labels("ok" if ok else "refused").inc()

    def observe(self, record: Record) -> None:
        count, model = self._count, record.model or ""
        count(self._requests, model, record.route, record.status, record.outcome).inc()
        for fallback in record.fallbacks:
            count(self._fallbacks, fallback.model).inc()
        if record.prompt_mode is None:
            return
        count(self._modes, model, record.prompt_mode).inc()
        for kind, item_count in record.repairs.items():
            count(self._repairs, model, kind).inc(item_count)
        if record.failures:
            self._observe_failures(record, model)
        if record.kv_move:
            count(self._moves, model, record.kv_move).inc()
        if record.failed_moves:
            count(self._failed_moves, model).inc(record.failed_moves)
        if record.worker is not None:
            self._observe_tokens(record, model)
        for histogram, seconds in (
            (self._render, record.render_s),
            (self._queue, record.queue_s),
            (self._first_token, record.first_token_s),
            (self._between, _time_between_tokens_s(record)),
            (self._duration, record.duration_s if record.worker else None),
        ):
            if seconds is not None:
                self._time(histogram, model).observe(seconds)

    def _observe_failures(self, record: Record, model: str) -> None:
        for failure in record.failures:
            self._count(self._failures, model, failure.kind).inc()
        retry_count = sum(failure.worker != record.worker for failure in record.failures)
        self._count(self._retries, model).inc(retry_count)
        self._count(self._continuations, model).inc(record.continuations)

    def _observe_tokens(self, record: Record, model: str) -> None:
        count = self._count
        count(self._output_tokens, model, record.tenant).inc(record.completion_tokens)
        unfinished = count(self._unfinished_tokens, model, record.tenant)  # this starts the series at zero
        if record.outcome != "ok":
            unfinished.inc(record.charged_prompt_tokens)
        if not record.is_answered:
            return
        count(self._prompt_tokens, model, record.tenant).inc(record.prompt_tokens)
        count(self._cached_tokens, model, record.tenant).inc(record.hit_tokens)
        if (predicted := record.predicted_cached_tokens) is None:  # an upstream's cache is not known
            return
        count(self._predicted, model).inc(predicted)
        count(self._estimated, model).inc(record.estimated_prompt_tokens)
        for tier, tokens in record.tier_tokens.items():
            count(self._tier_tokens, model, tier).inc(tokens)
        if record.has_cache_use and (error := predicted - record.hit_tokens - record.ahead_tokens):
            count(self._mispredicted, model, "over" if error > 0 else "under").inc(abs(error))
        for cause, tokens in record.missed_tokens.items():
            count(self._missed, model, cause).inc(tokens)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        counter = Counter(name, text, labels, namespace="warmroute", registry=self.registry)
        if "tenant" in labels:
            self._by_tenant.append(counter)
        return counter

    def _histogram(self, name: str, text: str, buckets_s: tuple[float, ...]) -> Histogram:
        return Histogram(
            name,
            text,
            ["model"],
            namespace="warmroute",
            unit="seconds",
            registry=self.registry,
            buckets=buckets_s,
        )


def _time_between_tokens_s(record: Record) -> float | None:
    if record.first_token_s is None or record.completion_tokens < 2:
        return None
    return (record.duration_s - record.first_token_s) / (record.completion_tokens - 1)
