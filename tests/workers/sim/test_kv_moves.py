"""The simulated worker's tier, pulls and hand-overs: against recordings of real vLLM, and their traps."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.workers.test_contract import COMPLETIONS, STREAM, complete, ids, replay

RECORDED = {"block_tokens": 32, "block_count": 13, "kv_token_bytes": 1_474_560 // 32}
COMPARED_METRICS = (
    "vllm:prompt_tokens_cached",
    "vllm:prefix_cache_",
    "vllm:external_prefix_cache_",
    "vllm:kv_offload_store_bytes",
    "vllm:kv_offload_load_bytes",
    "vllm:kv_offload_tiering_read_bytes",
    "vllm:nixl_bytes_transferred_count",
)
PROMPT = ids(100)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model")), fast_engines=False) as cluster:
        yield cluster


def pull_from(source, rank=0):
    port = source.get("/warmroute/info").json()["peer_pull"]["port"] + rank
    return {"remote_kv_source": {"kv_request_id": "one", "remote_host": "127.0.0.1", "remote_port": port}}


def prefill(worker, prompt=PROMPT):
    return complete(worker, prompt, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]


def run(worker, params=None, prompt=PROMPT):
    """The reply's words with their logprobs, and its cached tokens."""
    reply = complete(worker, prompt, max_tokens=4, logprobs=1, kv_transfer_params=params)
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def shape(event):
    """An event without its hashes, and with the number of its tokens. A removal is one for each block."""
    if event["type"] == "BlockRemoved":
        return [f"removed from {event['medium']}"] * len(event["block_hashes"])
    tokens = event["token_ids"] if isinstance(event["token_ids"], int) else len(event["token_ids"])
    blanked = {"block_hashes": len(event["block_hashes"]), "token_ids": tokens}
    return [json.dumps(event | blanked | {"parent_block_hash": event["parent_block_hash"] is None})]


def compared_metrics(worker):
    samples = Counter()
    for family in text_string_to_metric_families(worker.get("/metrics").body.decode()):
        for name, labels, value, *_ in family.samples:
            label = "".join(f'{{{key}="{labels[key]}"}}' for key in ("source", "tier") if key in labels)
            samples[name + label] += value * name.startswith(COMPARED_METRICS)
    return +samples


@pytest.mark.parametrize(
    ("recording", "options"), [("peer-pull", {"peer_pull": True}), ("prefill-decode", {"role": "both"})]
)
def test_counts_events_and_metrics_equal_those_of_real_vllm(cluster, recording, options):
    path = Path(__file__).parents[1] / "captures" / f"{recording}-0.32.0.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    numbers = sorted({line["worker"] for line in lines})
    workers = dict(zip(numbers, cluster.add_workers(2, **RECORDED, **options), strict=True))
    events, metrics = {number: [] for number in numbers}, {number: Counter() for number in numbers}
    hand_over = None
    for line in lines:
        number = line["worker"]
        if line["kind"] == "pub":
            events[number] += [each for event in line["payload"][1] for each in shape(event)]
        elif line["kind"] == "metrics_change":
            metrics[number].update(
                {k: v for k, v in line["change"].items() if k.startswith(COMPARED_METRICS)}
            )
        else:
            body, real = line["request"], line["reply"]
            params = body.setdefault("kv_transfer_params", {})
            for holder, key in (body, "prompt"), (params, "prompt_token_ids"):
                if key in holder:
                    holder[key] = [300 + each % 250 for each in holder[key]]
            if "remote_kv_source" in params:
                params |= pull_from(workers[numbers[0]])
            elif params.get("do_remote_prefill"):
                params |= hand_over
            answer = workers[number].post(line["path"], body)
            reply = answer.events()[-1] if body.get("stream") else answer.json()
            hand_over = reply.get("kv_transfer_params")
            assert list(hand_over or {}) == list(real.get("kv_transfer_params", {})), line["name"]
            counts = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (reply, real)]
            assert counts[0] == counts[1], line["name"]
    for number, worker in workers.items():
        ours = [each for _, batch in replay(worker) for event in batch for each in shape(event)]
        assert Counter(ours) == Counter(events[number])
        assert [("CPU" in e) for e in ours if "Stored" in e] == [
            ("CPU" in e) for e in events[number] if "Stored" in e
        ]
        assert compared_metrics(worker) == metrics[number]
        assert worker.wrong_kv_requests() == 0


def test_a_plain_reset_keeps_the_tier_and_an_external_one_empties_it(cluster):
    worker = cluster.add_worker(cpu_tier_bytes=1 << 30)
    for query, cached_tokens in ("", 0), ("", 96), ("?reset_external=true", 0):
        assert worker.post(f"/reset_prefix_cache{query}").json() == {"success": True}
        assert run(worker, prompt=ids(96))[1] == cached_tokens


def test_each_rank_serves_its_own_tier(cluster):
    source, puller = cluster.add_worker(peer_pull=True, ranks=2), cluster.add_worker(peer_pull=True)
    source.post(COMPLETIONS, {"prompt": PROMPT, "max_tokens": 1}, {"X-data-parallel-rank": "1"})
    assert run(puller, pull_from(source, 0), PROMPT[:40])[1] == 0
    assert run(puller, pull_from(source, 1))[1] == 96


def test_a_frozen_source_costs_time_while_others_run(cluster):
    source, puller = cluster.add_workers(2, peer_pull=True, peer_timeout_s=1.0)
    right, params = run(source)[0], pull_from(source)
    source.faults(hang=True)
    with ThreadPoolExecutor() as threads:
        late = threads.submit(run, puller, params)
        wait_until(
            lambda: puller.metric("vllm:num_requests_waiting_by_reason", reason="deferred") or late.done()
        )
        run(puller, prompt=ids(5))
        assert late.result() == (right, 0)


def test_a_source_that_is_gone_delays_each_request_after_the_first(cluster):
    source, puller = cluster.add_workers(2, peer_pull=True, peer_timeout_s=0.1)
    params = pull_from(source)
    source.kill()
    assert run(puller, params)[1] == 0
    started = time.monotonic()
    assert run(puller, params, ids(50, first=301))[1] == 0
    assert time.monotonic() - started >= 0.29


@pytest.mark.parametrize("misuse", ["none", "twice", "late", "other ids", "shorter", "five more"])
def test_a_misused_hand_over_gives_wrong_kv_that_stays_and_spreads(cluster, misuse):
    prefiller = cluster.add_worker(role="prefill", hand_over_lease_s=0.01 if misuse == "late" else 60)
    decoder, other = cluster.add_workers(2, role="decode", peer_pull=True, checks_lease=misuse != "late")
    prompt = {"other ids": ids(100, 301), "shorter": ids(40), "five more": ids(105)}.get(misuse, PROMPT)
    hand_over = prefill(prefiller)
    if misuse == "twice":
        run(cluster.add_worker(role="decode"), hand_over)
    if misuse == "late":
        wait_until(lambda: prefiller.metric("vllm:nixl_num_kv_expired_reqs_total"))
    replies = [
        run(decoder, hand_over, prompt),
        run(decoder, None, prompt),
        run(other, pull_from(decoder), prompt),
    ]
    wait_until(lambda: prefiller.metric("vllm:kv_cache_usage_perc") == 0)
    right = run(prefiller, None, prompt)[0]
    assert [words == right for words, _ in replies] == [misuse == "none"] * 3
    assert decoder.wrong_kv_requests() == (0 if misuse == "none" else 2)
    decoder.post("/reset_prefix_cache?reset_external=true")
    assert [run(decoder, None, prompt)[0] for _ in range(2)] == [right, right]


def test_a_prompt_that_is_blocks_longer_than_its_hand_over_kills_the_decoder(cluster):
    prefiller, decoder = cluster.add_workers(2, role="both")
    assert (
        decoder.post(COMPLETIONS, {"prompt": ids(200), "kv_transfer_params": prefill(prefiller)}).status
        == 500
    )
    assert decoder.get("/health").status == 503


def test_blocks_are_held_until_the_decoder_takes_or_refuses_them(cluster):
    prefiller, decoder = cluster.add_workers(2, role="both")
    body = {"model": "unknown", "prompt": PROMPT, "kv_transfer_params": prefill(prefiller)}
    assert prefiller.metric("vllm:kv_cache_usage_perc") > 0
    assert decoder.post(COMPLETIONS, body).status == 404
    wait_until(lambda: prefiller.metric("vllm:kv_cache_usage_perc") == 0, 20)


def test_a_prefiller_that_is_gone_means_computing_or_an_error(cluster):
    prefiller, computing = cluster.add_workers(2, role="both")
    failing = cluster.add_worker(role="decode", recomputes_failed_loads=False)
    right, hand_over = run(prefiller)[0], prefill(prefiller)
    prefiller.kill()
    assert run(computing, hand_over)[0] == right
    body = {"prompt": PROMPT, "kv_transfer_params": hand_over}
    assert failing.post(COMPLETIONS, body).status == 500
    assert failing.post(COMPLETIONS, body | STREAM).events()[0]["error"]["code"] == 500
