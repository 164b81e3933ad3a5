"""Three routers on a real Redis, while Redis and a replica fail."""

import itertools
import random

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.redis import RedisServer

CONFIG = """
api_key = ["plain"]
[[tenants]]
name = "pair"
keys = ["pair"]
max_concurrency = 2
"""
BODY = {"model": "sim", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2}
WORDS = ["return", "class", "import", "function", "object", "string", "number", "name"]


@pytest.fixture(scope="module")
def redis():
    with RedisServer(password="redis-password", tls=True) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_workers(3)
        (cluster.folder / "warmroute.toml").write_text(CONFIG)
        yield cluster


@pytest.fixture(scope="module")
def replicas(cluster, redis):
    routers = [add_replica(cluster, redis) for _ in range(3)]
    yield routers
    assert not any("redis-password" in router.process.output() for router in routers)


def add_replica(cluster, redis):
    flags = ["--redis", redis.url, "--config", cluster.folder / "warmroute.toml", "--log-level=debug"]
    flags.append("--keep-alive-interval-s=0.1")  # a stream opens before its first token
    router = cluster.add_router(*flags, admin_key="root")
    router.headers["x-api-key"] = "plain"
    return router


def all_read(routers, metric, value):
    wait_until(lambda: all(router.metric(metric) == value for router in routers))


def test_conversations_that_hop_between_replicas_hit_as_on_one(cluster, replicas):
    def hit_rate(routers, salt):
        words, totals, next_router = random.Random(1), [0, 0], itertools.cycle(routers).__next__
        conversations = [[] for _ in range(7)]
        for _, messages in itertools.product(range(4), conversations):
            messages.append({"role": "user", "content": " ".join(words.choices(WORDS, k=200))})
            reply = (
                next_router()
                .post("/v1/chat/completions", BODY | {"messages": messages, "cache_salt": salt})
                .json()
            )
            messages.append({"role": "assistant", "content": "Yes."})
            totals[0] += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            totals[1] += reply["usage"]["prompt_tokens"]
        return totals[0] / totals[1]

    all_read(replicas, "warmroute_replica_peers", 2)
    for worker in cluster.workers:
        worker.faults(drop_events=True)  # so that only Redis can tell a replica where a conversation is
    try:
        alone, together = hit_rate(replicas[:1], "alone"), hit_rate(replicas, "together")
    finally:
        for worker in cluster.workers:
            worker.faults()
    assert alone > 0.5 and together == pytest.approx(alone, abs=0.03)


@pytest.mark.parametrize(("fault", "repair"), [("freeze", "thaw"), ("kill", "start")])
def test_generation_goes_on_without_redis_and_no_response_is_lost(redis, replicas, fault, repair):
    first, second, _ = replicas
    body = {"model": "sim", "input": "Hello.", "max_output_tokens": 16}
    all_read(replicas, "warmroute_redis_up", 1)
    stored = [first.post("/v1/responses", body).json()["id"]]
    getattr(redis, fault)()
    try:
        stored.append(first.post("/v1/responses", body).json()["id"])  # before the router has noticed
        all_read(replicas, "warmroute_redis_up", 0)
        stored.append(first.post("/v1/responses", body).json()["id"])
        assert [router.post("/v1/chat/completions", BODY).status for router in replicas] == [200] * 3
        refused = second.post("/v1/responses", body | {"previous_response_id": stored[0]})
        assert (refused.status, refused.headers["retry-after"]) == (503, "2") and b"Redis" in refused.body
    finally:
        getattr(redis, repair)()
    for response_id in stored:
        follow_up = body | {"previous_response_id": response_id}
        statuses = []
        wait_until(
            lambda f=follow_up, s=statuses: s.append(second.post("/v1/responses", f).status) or s[-1] != 503
        )
        assert statuses[-1] == 200
    all_read(replicas, "warmroute_replica_peers", 2)


def test_a_dead_replicas_load_and_quota_expire(cluster, redis, replicas):
    doomed, survivor, pair = add_replica(cluster, redis), replicas[0], {"x-api-key": "pair"}

    def peer_load():
        return sum(row["peer_inflight"] for row in survivor.workers().values())

    for worker in cluster.workers:
        worker.faults(hang=True)
    streams = [doomed.open("POST", "/v1/chat/completions", BODY | {"stream": True}, pair) for _ in range(2)]
    wait_until(lambda: peer_load() == 2)
    assert survivor.post("/v1/chat/completions", BODY, pair).status == 429
    doomed.kill()
    for worker in cluster.workers:
        worker.faults()
    wait_until(lambda: peer_load() == 0 and survivor.post("/v1/chat/completions", BODY, pair).status == 200)
    for stream in streams:
        stream.close()
