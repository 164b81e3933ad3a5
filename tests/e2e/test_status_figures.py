"""The sums behind the status page."""

import msgspec

from warmroute.gateway.record import Record
from warmroute.gateway.telemetry.recent import Digest, RecentRecords, summarize_window


def served(ended_unix_s, worker, cached_tokens, request_id="same"):
    return Record(
        id=request_id,
        route="/v1/completions",
        started_unix_s=ended_unix_s - 1,
        duration_s=1,
        worker=worker,
        prompt_tokens=100,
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
