"""What a router predicts of simulated workers' caches when it starts late, or their events go wrong."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, free_port_run, wait_until
from tests.support.conversations import converse, evicted_turns, notes
from tests.support.models import tiny_model

SYSTEM_PROMPT = notes(random.Random("system"), 300)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def cluster(model):
    with Cluster(model) as cluster:
        yield cluster


class Conversation:
    def __init__(self, seed):
        self._chance = random.Random(seed)
        self._messages = [{"role": "system", "content": SYSTEM_PROMPT}]

    def turn(self, server):
        """The cached tokens that were predicted, and those that the worker found."""
        self._messages.append({"role": "user", "content": notes(self._chance, 60)})
        body = {"model": "sim", "messages": self._messages, "max_tokens": 20, "ignore_eos": True}
        answer = server.post("/v1/chat/completions", body)
        assert answer.status == 200, answer.body
        self._messages.append(
            {"role": "assistant", "content": answer.json()["choices"][0]["message"]["content"]}
        )
        predicted = int(answer.headers.get("x-warmroute-predicted-cached-tokens", 0))
        return predicted, answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def accuracy(turns):
    return 1 - sum(abs(predicted - found) for predicted, found in turns) / sum(found for _, found in turns)


def events(router, worker):
    return router.workers()[worker.url]["ranks"][0]["events"]


def listening_router(cluster, *flags):
    router = cluster.add_router(*flags)
    wait_until(lambda: all(events(router, worker)["connected"] for worker in cluster.workers))
    return router


@pytest.mark.parametrize("addon", [True, False], ids=["add-on", "stock"])
def test_a_restarted_router_knows_the_caches_after_one_turn_though_replay_has_rolled_over(cluster, addon):
    cluster.add_workers(2, addon=addon, replay_batches=4, max_step_tokens=64)
    conversations = [Conversation(seed) for seed in range(8)]

    def one_turn_each(router):
        with ThreadPoolExecutor(4) as clients:
            return list(clients.map(lambda conversation: conversation.turn(router), conversations))

    first = listening_router(cluster)
    for _ in range(3):
        one_turn_each(first)
    first.kill()
    late = listening_router(cluster)
    assert accuracy(one_turn_each(late)) < 0.9, "replay should have been too short to tell it"
    assert accuracy(one_turn_each(late)) >= 0.95
    assert accuracy([*one_turn_each(late), Conversation("new").turn(late)]) >= 0.95


def test_a_restarted_router_learns_all_from_a_replay_buffer_that_has_it(cluster):
    [worker], conversation = cluster.add_workers(1), Conversation(0)
    conversation.turn(worker)
    predicted, found = conversation.turn(listening_router(cluster))
    assert predicted == found > 300


@pytest.mark.parametrize(("fault", "count"), [("drop_events", "gaps"), ("garble_events", "bad_frames")])
def test_batches_lost_on_the_way_are_fetched_by_replay(cluster, fault, count):
    [worker], router = cluster.add_workers(1), listening_router(cluster)
    assert worker.post("/reset_prefix_cache").json()["success"]  # of the probes' blocks

    def announce(first_id, block_count):
        body = {"model": "sim", "prompt": [first_id] * (16 * block_count + 1), "max_tokens": 1}
        assert worker.post("/v1/completions", body).status == 200
        return body

    worker.faults(**{fault: True})
    unseen = announce(10, 50)
    worker.faults()
    announce(11, 7)
    wait_until(lambda: router.metric("warmroute_worker_index_blocks") == 57)
    assert router.post("/v1/completions", unseen).headers["x-warmroute-predicted-cached-tokens"] == "800"
    feed = events(router, worker)
    assert feed[count] > 0 == feed["unrepaired_gaps"]


def test_drift_heals_through_cached_tokens_at_an_endpoint_given_by_hand_without_replay(cluster):
    port = free_port_run(2)
    worker = cluster.add_worker(events_port=port, lists_event_sources=False, addon=False)
    router = listening_router(cluster, f"--kv-events={worker.url}=tcp://127.0.0.1:{port}")
    known, unseen = Conversation(0), Conversation(1)
    known.turn(router)
    worker.faults(garble_events=True)
    assert worker.post("/reset_prefix_cache").json()["success"]
    unseen.turn(worker)
    wait_until(lambda: events(router, worker)["bad_frames"])
    worker.faults()
    predicted, found = known.turn(router)
    assert predicted > found + 100
    predicted, found = unseen.turn(router)
    assert predicted < found - 100
    assert accuracy([each.turn(router) for each in (known, unseen)]) >= 0.95


def test_a_worker_without_events_is_routed_by_history_within_its_capacity_and_the_operator_is_told(cluster):
    worker = cluster.add_worker(events=False, block_tokens=32, block_count=60)
    router = cluster.add_router()
    turns = converse(router, "sim", [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 0, 0], words=30)
    [returning] = evicted_turns(turns, 32)
    evicted_tokens = turns[1].prompt_tokens // 32 * 32 - returning.cached_tokens
    assert router.metric("warmroute_missed_tokens_total", cause="evicted") == evicted_tokens
    assert accuracy([(turn.predicted_tokens, turn.cached_tokens) for turn in turns]) >= 0.9
    row = router.workers()[worker.url]
    assert (row["block_tokens"], row["capacity_blocks"]) == (32, 60)
    assert "routed by history" in row["warnings"][0] and "routed by history" in router.process.output()


def test_predictions_include_the_cpu_tier_whose_size_is_told_late(cluster):
    worker = cluster.add_worker(block_count=251, kv_token_bytes=1, cpu_tier_bytes=400 * 16)
    router, chance = listening_router(cluster), random.Random(0)
    conversations = [Conversation(seed) for seed in range(10)]
    turns = [chance.choice(conversations).turn(router) for _ in range(50)]
    assert worker.metric("vllm:prompt_tokens_cached_by_source_total", source="host") > 2000
    assert accuracy(turns) >= 0.98  # a reply can overtake the last events
    wait_until(lambda: router.workers()[worker.url]["ranks"][0]["cpu_tier_capacity_tokens"] == 400 * 16)
    assert router.metric("warmroute_missed_tokens_total", cause="tier_evicted") > 0
    assert router.metric("warmroute_missed_tokens_total", cause="evicted") == 0
