"""The sums behind the status page."""

import random

import msgspec
import pytest

from warmroute.gateway.record import TIERS, Record
from warmroute.gateway.telemetry.metrics import Metrics
from warmroute.gateway.telemetry.recent import Digest, RecentRecords, summarize_window
from warmroute.routing.misses import Cause, Miss


def served(ended_unix_s, worker, cached_tokens, request_id="same"):
    return Record(
        id=request_id,
        route="/v1/completions",
        started_unix_s=ended_unix_s - 1,
        duration_s=1,
        worker=worker,
        prompt_tokens=100,
        charged_prompt_tokens=100,
        predicted_cached_tokens=80,
        cached_tokens=cached_tokens,
        missed_tokens={"new": 100 - cached_tokens},
    )


def digest_of(records, since_unix_s):
    recent = RecentRecords()
    for record in records:
        recent.add(record)
    return msgspec.json.decode(msgspec.json.encode(recent.digest(since_unix_s, 5)), type=Digest)


def test_processes_are_summed_by_worker_and_by_step_whatever_ids_clients_choose():
    one = digest_of([served(90, "a", 0), served(101, "a", 80), served(105, "a", 80)], 100)
    window = summarize_window([one, digest_of([served(105.5, "b", 20)], 100)], 0, 106.5)
    assert (window["requests"], window["hit_rate"], window["missed_tokens"]) == (3, 0.6, {"new": 120})
    assert window["exact_prediction_rate"] == 2 / 3
    assert {worker: sums["hit_rate"] for worker, sums in window["workers"].items()} == {"a": 0.8, "b": 0.2}
    assert [step["hit_rate"] for step in window["steps"]] == [0.8, None, 0.5]


def test_the_window_shortens_once_records_are_dropped_so_that_the_rate_stays_true():
    busy = digest_of([served(100 + step / 128, "a", 80, str(step % 3000)) for step in range(60 * 128)], 100)
    window = summarize_window([busy, digest_of([served(101, "b", 0)], 100)], 0, 160 - 1 / 128)
    assert window["length_s"] < 60 and window["requests"] / window["length_s"] == 128
    assert list(window["workers"]) == ["a"]


def any_record(chance):
    """A request of any ending, on a worker or an upstream, with predictions that may be far off."""
    record = Record(id="", route="", started_unix_s=1, model="m", tenant="t", prompt_mode="ids")
    record.outcome = chance.choice(["ok"] * 4 + ["hung_up", "worker_failed"])
    record.worker = chance.choice(["worker", "worker", "upstream", None])
    if record.worker == "worker":
        record.tier_tokens = {
            tier: chance.randint(1, 500) for tier in chance.sample(TIERS, chance.randint(0, 4))
        }
        record.predicted_cached_tokens = sum(record.tier_tokens.values())
    for _ in range(chance.choice([1, 1, 3])):  # its prompts
        tokens = chance.randint(1, 2000)
        record.prompt_tokens += tokens
        if record.worker is None or chance.random() < 0.2:  # no count of cached tokens came
            continue
        cached = chance.choice([0, tokens, chance.randint(0, tokens)])
        if record.worker == "upstream":
            record.cached_tokens = (record.cached_tokens or 0) + cached
        else:
            ahead = chance.choice([0, cached // 2])
            record.ahead_tokens += ahead
            miss = Miss({chance.choice(list(Cause)).value: tokens - cached + ahead})
            record.add_cache_use(chance.choice([cached, tokens]), cached, miss)
    record.charged_prompt_tokens = record.prompt_tokens * (chance.random() < 0.9)  # counting is free
    return record


@pytest.mark.parametrize("seed", range(30))
def test_every_token_has_one_source_and_the_sums_are_those_of_the_metrics(seed):
    chance, metrics = random.Random(seed), Metrics()
    records = [any_record(chance) for _ in range(chance.choice([1, 5, 100]))]
    for record in records:
        metrics.observe(record)

    def counted(name, **labels):
        return metrics.registry.get_sample_value(f"warmroute_{name}_total", {"model": "m"} | labels) or 0

    window = summarize_window([digest_of(records[::2], 0), digest_of(records[1::2], 0)], 0, 2)
    sources = window["token_sources"]
    assert all(tokens > 0 for tokens in sources.values())
    assert sum(sources.values()) == window["prompt_tokens"] == counted("prompt_tokens", tenant="t")
    hit_tokens = sum(sources[name] for name in (*TIERS, "upstream_cached"))
    assert hit_tokens == window["cached_tokens"] == counted("cached_tokens", tenant="t")
    assert [sources[cause] for cause in Cause] == [counted("missed_tokens", cause=cause) for cause in Cause]
    assert window["workers"].get("upstream", {}).get("exact_prediction_rate") is None
