"""KV that real vLLM has moved gives the answer of KV that it computed.

Text alone would not show it, since a model often writes the same words from wrong KV.
"""

import random
import secrets

import psutil
import pytest

from tests.support.real import BLOCK_TOKENS, REAL_MODEL, TIER_GIB, empty_caches, moving_pair

pytestmark = pytest.mark.vllm

PROMPT = random.Random(0).choices(range(300, 20000), k=200)
WHOLE_BLOCKS = len(PROMPT) // BLOCK_TOKENS * BLOCK_TOKENS
BY_SOURCE = "vllm:prompt_tokens_cached_by_source_total"


@pytest.fixture(scope="module")
def pair():
    with moving_pair() as workers:
        yield workers


@pytest.fixture(scope="module")
def plain(pair):
    answer = complete(pair[1], secrets.token_hex())
    assert cached_tokens(answer) == 0
    return answer.json()["choices"][0]["logprobs"]


@pytest.fixture
def salt():
    return secrets.token_hex()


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
        assert (info["max_sequences"], info["priority_policy"]) == (4, True)


def test_nothing_listens_beyond_loopback(pair):
    if not hasattr(pair[0], "process"):
        pytest.skip("these workers were started elsewhere")
    family = [each for worker in pair for each in psutil.Process(worker.process.pid).children(recursive=True)]
    sockets = [each for member in family for each in member.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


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
        hint = {"kv_request_id": asked_salt, "remote_host": channel["host"], "remote_port": channel["port"]}
        answer = complete(worker, asked_salt, kv_transfer_params={"remote_kv_source": hint})
        assert cached_tokens(answer) == expected
        assert_same(answer, plain)


def test_a_hand_over(pair, plain, salt):
    prefiller, decoder = pair
    first = complete(prefiller, salt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    before = decoder.metric("vllm:nixl_bytes_transferred_sum")
    assert_same(complete(decoder, salt, kv_transfer_params=first.json()["kv_transfer_params"]), plain)
    assert decoder.metric("vllm:nixl_bytes_transferred_sum") > before
