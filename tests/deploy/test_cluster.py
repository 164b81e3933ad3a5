"""The real up.sh on a real Docker engine, with edits of .env under streaming traffic.

WARMROUTE_TEST_DOCKER=machine takes the machine's Docker and the makers' images in place of the test's own.
"""

import collections
import os
import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.deploy.compose_cluster import ComposeCluster, Traffic
from tests.deploy.docker import Docker, own_docker
from tests.support.cluster import free_port, wait_until
from tests.support.models import tiny_model
from tests.support.real import REAL_MODEL, SMALL_CACHE, TIER_GIB
from warmroute_workers.vllm.install import Vllm, own_vllm, provide_nixl

pytestmark = pytest.mark.cluster

ODD_PASSWORD = "ab/c+d=@ %41#?"


@pytest.fixture(scope="class")
def docker(tmp_path_factory):
    if os.environ.get("WARMROUTE_TEST_DOCKER") == "machine":
        yield Docker(
            {
                name: value
                for name, value in os.environ.items()
                if name.startswith(("PATH", "HOME", "DOCKER_"))
            }
        )
        return
    with own_docker(tmp_path_factory.mktemp("docker") / "log") as engine:
        yield engine


@pytest.fixture(scope="class")
def cluster(docker, tmp_path_factory):
    made = ComposeCluster(docker, tmp_path_factory.mktemp("cluster"))
    yield made
    made.remove()


def replaced_by(cluster, traffic=None, *, is_warm=True, **settings):
    """How many containers of each service an edit ends. No request may fail meanwhile."""
    before = cluster.containers()
    with (traffic or Traffic(cluster.gateway())).flowing(4) as traffic:
        done = cluster.edit(**settings)
    print(
        f"{settings}: {len(traffic.usages)} whole, {traffic.cold_count} cold, {len(traffic.failures)} failed"
    )
    assert done.returncode == 0, done.stdout
    assert traffic.failures == [], done.stdout
    assert (traffic.cold_count == 0) == is_warm
    wait_until(
        lambda: [row["state"] for row in cluster.workers()] == ["ready"] * int(cluster.settings["WORKERS"]),
        describe=cluster.workers,
    )
    after = cluster.containers()
    assert list(after.values()).count("router") == 2
    return collections.Counter(before[each] for each in before.keys() - after.keys())


@pytest.fixture(scope="class")
def simulated(cluster):
    tiny_model(cluster.root / "files/tiny")
    cluster.start(
        "--sim",
        "/files/tiny",
        WORKERS="2",
        WARMROUTE_CPU_TIER_GIB="1",
        WARMROUTE_PEER_PULL="true",
        HAND_OVER_SECONDS="5",
        REDIS_PASSWORD=ODD_PASSWORD,
        DATABASE_PASSWORD=ODD_PASSWORD,
    )


@pytest.mark.usefixtures("simulated")
class TestSimulatedWorkers:
    """Each test goes on with the cluster that the last has left."""

    def test_a_second_run_changes_nothing(self, cluster):
        assert replaced_by(cluster) == {}

    def test_a_new_worker_an_alias_and_keys_leave_the_workers_alone(self, cluster):
        edits = {
            "WARMROUTE_ALIAS": "gpt-*",
            "WARMROUTE_ADMIN_KEY": "the-second-admin-key",
            "WARMROUTE_VIEWER_KEY": "the-first-viewer-key",
        }
        assert replaced_by(cluster, WORKERS="3", **edits) == {"router": 2, "prometheus": 1}
        assert cluster.gateway().post("/v1/completions", {"model": "gpt-5", "prompt": "a"}).status == 200

    def test_prometheus_sees_each_router_and_the_tenants(self, cluster):
        for name in ("warmroute_redis_up", "warmroute_database_up"):
            # Prometheus was restarted too, so it goes on showing the old routers' last values for minutes.
            query = f"last_over_time({name}[15s])"
            wait_until(lambda q=query: [each["value"][1] for each in cluster.prometheus(q)] == ["1", "1"])
        wait_until(lambda: cluster.prometheus('warmroute_prompt_tokens_total{tenant!=""}'))

    def test_a_worker_leaves_warm(self, cluster):
        assert replaced_by(cluster, WORKERS="2") == {"worker": 1}

    def test_new_flags_replace_the_workers_warm(self, cluster):
        assert replaced_by(cluster, VLLM_FLAGS="--max-model-len 8192") == {"worker": 2}
        assert [row["context_tokens"] for row in cluster.workers()] == [8192, 8192]

    def test_a_new_image_replaces_routers_and_workers_warm(self, cluster):
        (cluster.root / "router/warmroute/new.py").touch()
        assert replaced_by(cluster) == {"router": 2, "worker": 2}

    def test_a_new_render_version_and_worker_key_roll_through(self, cluster):
        old = {row["render_version"] for row in cluster.workers()}
        edits = {"WARMROUTE_DEFAULT_CHAT_TEMPLATE_KWARGS": '{"a": 1}', "WARMROUTE_WORKER_API_KEY": "key"}
        assert replaced_by(cluster, is_warm=False, **edits) == {"router": 2, "worker": 2}
        assert old.isdisjoint(row["render_version"] for row in cluster.workers())

    def test_a_bad_edit_stops_at_the_first_container_and_mending_it_goes_on(self, cluster):
        before = cluster.containers()
        with Traffic(cluster.gateway()).flowing(4) as traffic:
            resized = cluster.edit(TENSOR_PARALLEL_SIZE="2")
            assert resized.returncode == 1 and "docker compose down" in resized.stdout
            assert cluster.containers() == before
            broken = cluster.edit(TENSOR_PARALLEL_SIZE="1", VLLM_FLAGS="--revision main")
            assert broken.returncode == 1 and "give it before the --" in broken.stdout
            assert len(cluster.containers("worker").keys() & before.keys()) == 1
        assert traffic.failures == []
        assert replaced_by(cluster, VLLM_FLAGS="--max-model-len 8192") == {}

    def test_a_stopped_worker_is_started_again(self, cluster):
        cluster.docker("stop", next(iter(cluster.containers("worker"))))
        assert replaced_by(cluster) == {}

    def test_a_new_port_replaces_only_the_gateway(self, cluster):
        before = cluster.containers()
        assert cluster.edit(GATEWAY_PORT=str(free_port())).returncode == 0
        assert [before[each] for each in before.keys() - cluster.containers().keys()] == ["gateway"]
        assert cluster.gateway().get("/v1/models").status == 200

    def test_without_a_router_the_gateway_answers_as_the_api_does(self, cluster):
        with Traffic(cluster.gateway()).flowing(1) as traffic:
            cluster.docker("stop", *cluster.containers("router"))
            wait_until(lambda: traffic.failures)
        for path, kind in [("/v1/chat/completions", "server_error"), ("/v1/messages", "api_error")]:
            answer = cluster.gateway().post(path, {})
            assert (answer.status, answer.headers["retry-after"]) == (503, "2")
            assert answer.headers["content-type"] == "application/json"
            assert answer.json()["error"]["type"] == kind


@pytest.fixture(scope="module")
def downloads():
    """vLLM's CPU build and a model. Its wider scope puts it before `docker`, which leaves the network."""
    vllm = Vllm(own_vllm(False, print), True)
    provide_nixl(vllm, print)
    return vllm.command.parents[1], snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"])


@pytest.mark.slow
def test_real_workers_pull_kv_across_containers_while_they_are_replaced(downloads, docker, cluster):
    environment, model = downloads
    if not docker.has_image(image := f"vllm:{environment.name}"):
        docker.build_stand_in(image, environment / "lib")
    shutil.copytree(model, cluster.root / "files/model")
    (cluster.deploy / "no-gpus.yaml").write_text("services: {worker: {deploy: {resources: !reset null}}}")
    flags = " ".join([*SMALL_CACHE, "--max-num-seqs=4"])
    cluster.start(
        "/files/model",
        COMPOSE_FILE="compose.yaml:no-gpus.yaml",
        GPUS="0,1",
        WORKERS="2",
        VLLM_IMAGE=image,
        VLLM_FLAGS=flags,
        WARMROUTE_CPU_TIER_GIB=str(TIER_GIB),
        WARMROUTE_PEER_PULL="true",
        HAND_OVER_SECONDS="20",
    )
    traffic = Traffic(cluster.gateway(), reply_tokens=4, repeats=100)
    assert replaced_by(cluster, traffic, VLLM_FLAGS=f"{flags} --seed=1") == {"worker": 2}
    assert [(row["simulated"], row["peer_pull"]) for row in cluster.workers()] == [(False, True)] * 2
    assert cluster.prometheus('warmroute_kv_moves_total{kind="pull"} > 0')
