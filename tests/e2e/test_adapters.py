"""LoRA adapters that are registered once, at /admin/adapters, on simulated workers."""

import contextlib

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.redis import RedisServer

ADAPTERS = "/admin/adapters"
BLUE = {"name": "blue", "path": "/adapters/blue"}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tiny_model(tmp_path)) as cluster:
        yield cluster


def chat(model, text="Say a word. " * 40, **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 2, **fields}


def cached_tokens(router, model):
    answer = router.post("/v1/chat/completions", chat(model))
    assert (answer.status, answer.headers["x-warmroute-model"]) == (200, model), answer.body
    reported = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert (answer.json()["model"], int(answer.headers["x-warmroute-predicted-cached-tokens"])) == (
        model,
        reported,
    )
    return reported


def models(server):
    return [card["id"] for card in server.get("/v1/models").json()["data"]]


def loaded(worker):
    return models(worker)[1:]


def test_an_adapters_life(cluster):
    workers = cluster.add_workers(2)
    router = cluster.add_router("--max-queue-wait-s=1")
    (row,) = router.post(ADAPTERS, BLUE).json()
    (holder,) = [worker for worker in workers if loaded(worker)]
    assert row == BLUE | {"model": "sim", "workers": [holder.url]} and models(router) == ["sim", "blue"]
    assert cached_tokens(router, "sim") == cached_tokens(router, "blue") == 0 < cached_tokens(router, "blue")

    first_weights = loaded(holder)
    assert router.post(ADAPTERS, BLUE).status == 200
    assert cached_tokens(router, "blue") == 0 < cached_tokens(router, "blue")
    wait_until(lambda: len(loaded(holder)) == 1)
    assert loaded(holder) != first_weights

    second_weights = loaded(holder)
    holder.restart()
    wait_until(lambda: loaded(holder) == second_weights)

    router.kill()
    router = cluster.add_router()
    assert [row["path"] for row in router.get(ADAPTERS).json()] == [BLUE["path"]]

    assert router.request("DELETE", ADAPTERS, BLUE).json() == []
    assert not any(map(loaded, workers)) and models(router) == ["sim"]
    assert router.post("/v1/chat/completions", chat("blue")).status == 404
    assert router.request("DELETE", ADAPTERS + "?name=blue").status == 404

    for wrong in ({"name": "sim"}, {"name": "a\nb"}, {"name": "blue@wr1"}, {"path": ""}, {"model": "other"}):
        assert router.post(ADAPTERS, BLUE | wrong).status == 400


def test_it_spreads_when_its_holder_is_busy_and_moves_when_its_holders_go(cluster):
    workers = cluster.add_workers(2, time_scale=1)
    router = cluster.add_router()
    router.post(ADAPTERS, BLUE)
    with contextlib.ExitStack() as streams:
        for number in range(3):
            assert sum(bool(loaded(worker)) for worker in workers) == 1
            body = chat("blue", str(number), stream=True, max_tokens=3000, ignore_eos=True)
            assert streams.enter_context(router.open("POST", "/v1/chat/completions", body)).status == 200
        wait_until(lambda: all(map(loaded, workers)))
    fresh = cluster.add_worker()
    router.post("/admin/workers", {"url": fresh.url})
    router.wait_for([fresh])
    assert not loaded(fresh)
    for worker in workers:
        worker.kill()
    router.wait_for(workers, "down")
    assert router.post("/v1/chat/completions", chat("blue")).headers["x-warmroute-worker"] == fresh.url


def test_replicas_agree_and_a_deleted_adapter_stays_deleted(cluster):
    worker = cluster.add_worker()
    with RedisServer() as redis:
        first, second = (cluster.add_router(f"--redis={redis.url}") for _ in range(2))
        first.post(ADAPTERS, BLUE)
        wait_until(lambda: "blue" in models(second))
        assert second.post("/v1/chat/completions", chat("blue")).status == 200
        first.process.freeze()
        assert second.request("DELETE", ADAPTERS, BLUE).status == 200
        first.process.thaw()
        wait_until(lambda: "blue" not in models(first) and not loaded(worker))
        assert "blue" not in models(second)
