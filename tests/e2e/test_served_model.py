"""A router that is given only URLs learns the model, and its commit, from the workers."""

import pytest

from tests.support.cluster import Cluster, free_port
from tests.support.hub import serving_hub
from tests.support.models import TINY_TEMPLATE, tiny_model

HELLO = {"model": "sim", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2}


def serve(cluster, *flags, environment=()):
    return cluster.serve("--probe-interval-s=0.2", *flags, environment=environment)


def doctor(cluster, *workers):
    process = cluster.run("doctor", *(f"--worker={worker.url}" for worker in workers))
    return process.popen.wait(60), process.output()


def on_a_new_machine(hub, folder):
    places = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home"), "HF_HUB_CACHE": str(folder / "hub")}
    return places | {
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tiny_model(tmp_path / "model")) as cluster:
        yield cluster


def test_the_router_waits_for_a_first_worker_and_keeps_its_model_at_a_reload(cluster):
    port = free_port()
    router = serve(cluster, f"--worker=http://127.0.0.1:{port}")
    router.process.wait_until(lambda: "--model is not given" in router.process.output())
    worker = cluster.add_worker(port=port, addon=False, events=False)
    router.wait_for([worker])
    assert router.post("/v1/chat/completions", HELLO).status == 200
    worker.kill()
    assert router.post("/admin/reload").status == 200
    assert [card["id"] for card in router.get("/v1/models").json()["data"]] == ["sim"]


def test_doctor_learns_the_model_or_says_why_it_cannot(cluster, tmp_path):
    first = cluster.add_worker()
    other = cluster.add_worker(render={"model": str(tiny_model(tmp_path / "other"))})
    status, output = doctor(cluster, first)
    assert status == 0 and f"Model {tmp_path}/model" in output
    assert "different models" in doctor(cluster, first, other)[1]
    (tmp_path / "other").rename(tmp_path / "elsewhere")
    assert "not on this machine" in doctor(cluster, other)[1]
    other.kill()
    status, output = doctor(cluster, other)
    assert status == 1 and "cannot connect" in output


@pytest.mark.parametrize("flags", [[], ["--model=maker/model", "--served-model-name=sim"]])
def test_a_new_commit_on_the_hub_does_not_take_the_service_down(tmp_path, monkeypatch, flags):
    with (
        serving_hub(tiny_model(tmp_path / "old"), tmp_path / "cache", monkeypatch) as hub,
        Cluster("maker/model") as cluster,
    ):
        worker, drained = cluster.add_workers(2)
        hub.commits["b" * 40] = tiny_model(tmp_path / "new", template="Now. " + TINY_TEMPLATE)
        fresh = on_a_new_machine(hub, tmp_path)
        router = serve(
            cluster, f"--worker={worker.url}", f"--worker={drained.url}", *flags, environment=fresh
        )
        router.wait_for([worker, drained])
        old_tokens = router.post("/v1/chat/completions", HELLO).json()["usage"]["prompt_tokens"]

        assert router.post("/admin/workers/drain", {"url": drained.url}).status == 200
        worker.kill()
        cluster.add_worker(port=worker.port, render={"revision": "b" * 40})
        router.process.wait_until(lambda: "taking commit " + "b" * 40 in router.process.output())
        router.wait_for([worker])
        assert router.post("/v1/chat/completions", HELLO).json()["usage"]["prompt_tokens"] > old_tokens
        assert router.workers()[drained.url]["state"] == "draining"
        assert router.post("/admin/reload").status == 200


def test_a_commit_that_the_hub_has_dropped_gives_way_to_the_newest(tmp_path, monkeypatch):
    with (
        serving_hub(tiny_model(tmp_path / "old"), tmp_path / "cache", monkeypatch) as hub,
        Cluster("maker/model") as cluster,
    ):
        worker = cluster.add_worker()
        hub.commits = {"b" * 40: tmp_path / "old"}
        router = serve(cluster, f"--worker={worker.url}", environment=on_a_new_machine(hub, tmp_path))
        router.wait_for([worker])
        assert "trying the newest commit" in router.process.output()
