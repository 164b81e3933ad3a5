"""KV that a worker has moved gives the answer of KV that it computed: on real vLLM, and in its simulation.

Text alone would not show it, since a model often writes the same words from wrong KV.
"""

import random
import secrets
import time

import psutil
import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.real import BLOCK_TOKENS, CACHE_TOKENS, REAL_MODEL, TIER_GIB, empty_caches, moving_pair

PROMPT = random.Random(0).choices(range(300, 550), k=200)
WHOLE_BLOCKS = len(PROMPT) // BLOCK_TOKENS * BLOCK_TOKENS
SOURCE, WORKER = "x-warmroute-kv-source", "x-warmroute-worker"
PREDICTED = "x-warmroute-predicted-cached-tokens"
BY_SOURCE = "vllm:prompt_tokens_cached_by_source_total"


@pytest.fixture(
    scope="module", params=["sim", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])]
)
def cluster(request, tmp_path_factory):
    model = REAL_MODEL if request.param == "vllm" else tiny_model(tmp_path_factory.mktemp("model"))
    with Cluster(model, served_model_name=REAL_MODEL) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def pair(cluster):
    if cluster.settings.model == REAL_MODEL:
        with moving_pair() as workers:
            assert listening_addresses(workers) <= {"127.0.0.1"}
            yield workers
        return
    options = {
        "block_tokens": BLOCK_TOKENS,
        "block_count": CACHE_TOKENS // BLOCK_TOKENS + 1,
        "max_running": 4,
        "time_scale": 10,  # as slow as a CPU, on which even a short prompt is worth pulling
    }
    options |= {"cpu_tier_bytes": int(TIER_GIB * 2**30), "peer_pull": True}
    yield [cluster.add_worker(role=role, **options) for role in ("both", "decode")]


@pytest.fixture(scope="module")
def plain(pair):
    answer = complete(pair[1], secrets.token_hex())
    assert cached_tokens(answer) == 0
    return answer.json()["choices"][0]["logprobs"]


@pytest.fixture
def salt():
    return secrets.token_hex()


def listening_addresses(workers):
    parents = [psutil.Process(worker.process.pid) for worker in workers if hasattr(worker, "process")]
    sockets = [
        each
        for parent in parents
        for child in parent.children(recursive=True)
        for each in child.net_connections()
    ]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def complete(server, salt, prompt=PROMPT, **fields):
    body = {"model": REAL_MODEL, "prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 0}
    answer = server.post("/v1/completions", body | {"cache_salt": salt} | fields)
    assert answer.status == 200, answer.body
    return answer


def cached_tokens(answer):
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_same(answer, plain):
    logprobs = answer.json()["choices"][0]["logprobs"]
    assert logprobs["tokens"] == plain["tokens"]
    assert logprobs["token_logprobs"] == pytest.approx(plain["token_logprobs"], abs=1e-4)


def test_the_add_on_tells_what_each_worker_can_do(pair):
    infos = [worker.get("/warmroute/info").json() for worker in pair]
    assert [info["role"] in ("both", "prefill") for info in infos] == [True, False]
    for info in infos:
        assert (info["cpu_tier_bytes"], info["hand_over_lease_s"]) == (TIER_GIB * 2**30, 30)
        assert info["checks_lease"]
        assert (info["max_sequences"], info["priority_policy"]) == (4, True)
        assert info["simulated"] or info["weights_id"] == infos[0]["weights_id"] is not None


def test_a_tier_hit(pair, plain, salt):
    worker = pair[1]
    complete(worker, salt)
    empty_caches([worker])
    before = worker.metric(BY_SOURCE, source="host")
    answer = complete(worker, salt)
    assert cached_tokens(answer) == worker.metric(BY_SOURCE, source="host") - before == WHOLE_BLOCKS
    assert_same(answer, plain)


def test_a_pull_which_crosses_no_salt(pair, plain, salt):
    source, worker = pair
    complete(source, salt)
    channel = source.get("/warmroute/info").json()["peer_pull"]
    for asked_salt, expected in ((salt + "other", 0), (salt, WHOLE_BLOCKS)):
        hint = {
            "kv_request_id": asked_salt,
            "remote_host": channel["host"] or "127.0.0.1",
            "remote_port": channel["port"],
        }
        answer = complete(worker, asked_salt, kv_transfer_params={"remote_kv_source": hint})
        assert cached_tokens(answer) == expected
        assert_same(answer, plain)


def test_a_hand_over(pair, plain, salt):
    prefiller, decoder = pair
    first = complete(prefiller, salt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    before = decoder.metric("vllm:nixl_bytes_transferred_sum")
    assert_same(complete(decoder, salt, kv_transfer_params=first.json()["kv_transfer_params"]), plain)
    assert decoder.metric("vllm:nixl_bytes_transferred_sum") > before


def test_a_hand_over_that_is_read_late_is_discarded(cluster, pair, plain, salt):
    if cluster.settings.model != REAL_MODEL:
        pytest.skip("test_moves.py has simulated workers with a short lease")
    prefiller, decoder = pair
    checked, unchecked = (
        complete(prefiller, each, max_tokens=1, kv_transfer_params={"do_remote_decode": True}).json()[
            "kv_transfer_params"
        ]
        for each in (salt, salt + "unchecked")
    )
    time.sleep(prefiller.get("/warmroute/info").json()["hand_over_lease_s"])
    for _ in range(3):  # other prompts take the blocks
        complete(prefiller, secrets.token_hex(), PROMPT[::-1] * 5, max_tokens=1)
    assert_same(complete(decoder, salt, kv_transfer_params=checked), plain)
    assert_same(complete(decoder, salt), plain)
    unchecked["remote_blocks_expiry_time"] = None
    with pytest.raises(AssertionError):
        assert_same(complete(decoder, salt + "unchecked", kv_transfer_params=unchecked), plain)


def test_the_router_predicts_a_tier_hit(start_router, pair, plain, salt):
    worker = pair[1]
    router = start_router(workers=[worker])
    complete(router, salt)
    for _ in range(2):  # together they fill the cache, and not the tier
        complete(router, secrets.token_hex(), PROMPT * 5 + PROMPT[:10], max_tokens=1)
    before = worker.metric(BY_SOURCE, source="host")
    answer = complete(router, salt)
    assert int(answer.headers[PREDICTED]) == cached_tokens(answer) == WHOLE_BLOCKS
    assert worker.metric(BY_SOURCE, source="host") > before
    assert_same(answer, plain)


def test_a_drained_worker_hands_its_conversation_over(start_router, pair, plain, salt):
    router = start_router(workers=pair)
    home = complete(router, salt).headers[WORKER]
    wait_until(lambda: router.workers()[home]["ranks"][0]["offloaded_blocks"])
    assert router.post("/admin/workers/drain", {"url": home}).status == 200
    before = sum(worker.metric(BY_SOURCE, source="p2p") for worker in pair)
    answer = complete(router, salt)
    assert answer.headers[SOURCE] == home != answer.headers[WORKER]
    assert int(answer.headers[PREDICTED]) == cached_tokens(answer) == WHOLE_BLOCKS
    assert sum(worker.metric(BY_SOURCE, source="p2p") for worker in pair) - before == WHOLE_BLOCKS
    assert_same(answer, plain)


def test_the_router_splits_a_request_and_computes_it_once_the_prefiller_is_gone(start_router, pair, plain):
    """Last, since it ends a worker."""
    prefiller, decoder = pair
    router = start_router(f"--prefill-worker={prefiller.url}", "--prefill-split=always", workers=[decoder])
    router.wait_for(pair)
    before = decoder.metric("vllm:nixl_bytes_transferred_sum")
    # A source is not named until a round of probes has found it well.
    answer = wait_until(lambda: (tried := complete(router, secrets.token_hex())).headers[SOURCE] and tried)
    assert (answer.headers[SOURCE], answer.headers[WORKER]) == (prefiller.url, decoder.url)
    assert decoder.metric("vllm:nixl_bytes_transferred_sum") > before
    assert_same(answer, plain)

    chat = {"model": REAL_MODEL, "messages": [{"role": "user", "content": "Count: " + "one, two, " * 30}]}
    chat |= {"max_tokens": 6, "temperature": 0, "logprobs": True}
    split, whole = (
        server.post("/v1/chat/completions", chat | {"cache_salt": secrets.token_hex()})
        for server in (router, decoder)
    )
    assert split.headers[SOURCE] == prefiller.url
    ours, theirs = (each.json()["choices"][0]["logprobs"]["content"] for each in (split, whole))
    assert [each["logprob"] for each in ours] == pytest.approx([each["logprob"] for each in theirs], abs=1e-4)
    wait_until(lambda: prefiller.metric("vllm:kv_cache_usage_perc") == 0, 20)  # sooner than the lease ends

    if hasattr(prefiller, "process"):  # not one that was started elsewhere
        (prefiller.process.terminate if prefiller.process else prefiller.kill)()
        assert_same(complete(router, secrets.token_hex()), plain)
