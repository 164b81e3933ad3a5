"""The Compose files as the real docker-compose reads them, and their commands run as local processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.deploy.containers import (
    DEPLOY,
    PATH,
    Container,
    container_engine,
    image_defaults,
    require,
    write_program,
)
from tests.support.cluster import Server, wait_until
from tests.support.models import tiny_model
from warmroute.config import variable_name
from warmroute.settings import RenderSettings, ServerSettings

SECRETS = {
    name: f"{name}0"
    for name in ("WARMROUTE_API_KEY", "WARMROUTE_ADMIN_KEY", "REDIS_PASSWORD", "GRAFANA_PASSWORD")
}
GPU, SIMULATED = ["-f", "compose.yaml"], ["-f", "compose.yaml", "-f", "compose.sim.yaml"]


def run_config(files, variables):
    require("docker-compose")
    command = ["docker-compose", *files, "--env-file", ".env.example", "config", "--format", "json"]
    return subprocess.run(command, cwd=DEPLOY, env={"PATH": PATH} | variables, capture_output=True, text=True)


def config(files, **variables):
    done = run_config(files, SECRETS | variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    refused = run_config(GPU, {name: value for name, value in SECRETS.items() if name != secret})
    assert refused.returncode != 0 and secret in refused.stderr


def test_the_example_lists_every_variable():
    used = set(re.findall(r"\$\{(\w+)", (DEPLOY / "compose.yaml").read_text()))
    assert used | {"COMPOSE_FILE", "HAND_OVER_SECONDS"} == set(
        re.findall(r"^(\w+)=", (DEPLOY / ".env.example").read_text(), re.M)
    )


@pytest.mark.parametrize("files", [GPU, SIMULATED])
def test_what_is_published_private_and_watched(files):
    cluster = config(files)
    services = cluster["services"]
    assert {name for name, service in services.items() if "ports" in service} == {"gateway", "grafana"}
    near_workers = {
        name for name in services if services[name]["networks"].keys() & services["worker"]["networks"]
    }
    assert (
        near_workers == {"worker", "prefill", "router", "redis"}
        and cluster["networks"]["private"]["internal"]
    )
    assert ("nvidia" in json.dumps(services)) == (files == GPU)
    for service in services.values():
        assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]
        assert re.search(r"^warmroute-|:v?\d+\.\d+", service["image"])
        assert all(
            Path(each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind"
        )
    for name in ("gateway", "router", "worker", "prefill"):
        minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", services[name]["stop_grace_period"]).groups()
        assert int(minutes) * 60 + int(seconds) > ServerSettings().drain_timeout_s


def test_the_router_and_the_workers_get_every_rendering_setting():
    only_speed = {"fast_engines", "prompt_cache_mib"}
    given = {variable_name(name): name for name in set(RenderSettings.__struct_fields__) - only_speed}
    services = config(GPU, **given)["services"]
    assert given.items() <= services["router"]["environment"].items()
    assert given.items() <= services["worker"]["environment"].items()


@pytest.mark.parametrize("files", [GPU, SIMULATED])
def test_one_variable_turns_on_each_of_a_tier_pulls_prefill_workers_and_the_database(files):
    def facts(**variables):
        services = config(files, **variables)["services"]
        router, worker, prefill = (services[name]["environment"] for name in ("router", "worker", "prefill"))
        replicas = {name: services[name]["deploy"]["replicas"] for name in ("prefill", "database")}
        assert prefill["WARMROUTE_ROLE"] == "prefill"
        return (
            router
            | worker
            | replicas
            | {"shm": services["worker"].get("shm_size"), "url": router["WARMROUTE_DATABASE"]}
        )

    def changes(**variables):
        return dict(facts(**variables).items() - usual.items())

    usual = facts()
    assert (usual["prefill"], usual["database"], usual["url"]) == (0, 0, "")
    tier = changes(WARMROUTE_CPU_TIER_GIB="200")
    assert tier["WARMROUTE_CPU_TIER_GIB"] == "200" and (files == SIMULATED or int(tier["shm"]) > 216 << 30)
    assert changes(WARMROUTE_PEER_PULL="true") == {"WARMROUTE_PEER_PULL": "true"}
    assert changes(PREFILL_WORKERS="2") == {
        "prefill": 2,
        "WARMROUTE_ROLE": "decode",
        "WARMROUTE_PREFILL_WORKER": "dns+http://prefill:8000",
    }
    assert changes(DATABASE_PASSWORD="word") == {
        "database": 1,
        "url": "postgresql://warmroute@database/warmroute",
        "PGPASSWORD": "word",
    }


def test_the_worker_image_constrains_only_what_vllms_image_lacks():
    program = re.search(r"awk -F== '(.*)'", (DEPLOY / "worker.Dockerfile").read_text())[1]
    command = ["awk", "-F==", program, "-", DEPLOY.parent / "constraints.txt"]
    lacking = subprocess.check_output(command, input="jinja2==3.0\nhuggingface-hub==1\n", text=True).lower()
    assert ("jinja2==" in lacking, "hub==" in lacking, "fastokens==" in lacking) == (False, False, True)


@pytest.mark.parametrize("dockerfile", ["router.Dockerfile", "worker.Dockerfile"])
def test_an_image_copies_only_what_the_context_has_and_is_not_root(dockerfile):
    text = (DEPLOY / dockerfile).read_text()
    context = re.findall(r"^!(.*)", (DEPLOY.parent / ".dockerignore").read_text(), re.M)
    copied = [source for line in re.findall(r"^COPY ([^-].*)", text, re.M) for source in line.split()[:-1]]
    assert copied and all(source in context and (DEPLOY.parent / source).exists() for source in copied)
    assert re.findall(r"^USER (.*)", text, re.M)[-1] == "10001"


def start(engine, cluster, name, folder, **more_environment):
    service = cluster["services"][name]
    entrypoint, environment = [], {}
    if name == "prometheus":
        entrypoint = ["prometheus"]
    elif service["image"].startswith("warmroute-"):
        entrypoint, environment = image_defaults(
            DEPLOY / f"{service['image'].removeprefix('warmroute-')}.Dockerfile"
        )
    # A named volume becomes a folder, and the path of a bound one is absolute.
    mounts = {each["target"]: folder / each["source"] for each in service.get("volumes", [])}
    for path in mounts.values():
        if not path.exists():
            path.mkdir()
    for each in service.get("configs", []):  # it lies beside the files that are bound into its folder
        target, own = Path(each["target"]), folder / f"{name}-configs"
        own.mkdir(exist_ok=True)
        (own / target.name).write_text(cluster["configs"][each["source"]]["content"])
        mounts |= {
            at: shutil.copy(path, own) for at, path in mounts.items() if Path(at).parent == target.parent
        }
    command = [*(service.get("entrypoint") or entrypoint), *service["command"]]
    environment |= service.get("environment", {}) | more_environment
    return engine.run(Container(name, command, environment, list(service["networks"]), mounts))


def is_healthy(cluster, container):
    assert container.process.poll() is None, f"{container.name} has ended"
    kind, *command = cluster["services"][container.name]["healthcheck"]["test"]
    return container.succeeds(["sh", "-c", *command] if kind == "CMD-SHELL" else command)


def model_variables(tmp_path):
    tiny_model(tmp_path / "files/tiny")
    return {
        "FILES": str(tmp_path / "files"),
        "WARMROUTE_MODEL": "/files/tiny",
        "WARMROUTE_SERVED_MODEL_NAME": "tiny",
    }


def test_the_cluster_runs_and_survives_the_loss_of_a_router(tmp_path):
    require("haproxy", "redis-server", "prometheus", "wget")
    moves = {"WARMROUTE_CPU_TIER_GIB": "1", "WARMROUTE_PEER_PULL": "true", "PREFILL_WORKERS": "1"}
    keys = {"WARMROUTE_WORKER_API_KEY": "worker-key", "WARMROUTE_VIEWER_KEY": "the-long-viewer-key"}
    cluster = config(SIMULATED, **model_variables(tmp_path), **moves, **keys)
    with container_engine(tmp_path) as engine:
        gateway = Server(f"http://{start(engine, cluster, 'gateway', tmp_path).address}:8000")
        assert not is_healthy(cluster, engine.containers[0])
        for name in ("prometheus", "redis", "worker", "prefill", "router"):
            for _ in range(cluster["services"][name].get("deploy", {}).get("replicas", 1)):
                start(engine, cluster, name, tmp_path)
        routers = [Server(f"http://{each.address}:8000") for each in engine.named("router")]
        for router in routers:
            wait_until(lambda router=router: router.metric("warmroute_worker_events_connected") >= 2)
            wait_until(lambda router=router: router.metric("warmroute_replica_peers") == 1)
        for container in engine.containers:
            wait_until(lambda container=container: is_healthy(cluster, container))
        check_the_gateway(gateway, routers)

        prometheus = Server(f"http://{engine.named('prometheus')[0].address}:9090")
        wait_until(
            lambda: (
                len(prometheus.get("/api/v1/query?query=warmroute_redis_up").json()["data"]["result"]) == 2
            )
        )
        wait_until(
            lambda: b'"tenant"' in prometheus.get("/api/v1/query?query=warmroute_prompt_tokens_total").body
        )
        workers = [each.addresses["private"] for each in engine.named("worker")]
        socket.create_connection((workers[0], 5557)).close()
        assert not engine.named("gateway")[0].succeeds(["wget", "-qO-", f"http://{workers[0]}:8000/health"])

        (lost := engine.named("router")[0].process).kill()
        lost.wait()  # a request that it had begun to read would be lost with it
        answers = [chat(gateway) for _ in range(4)]
        assert [answer.body for answer in answers if answer.status != 200] == []
        for name in ("gateway", "router", "worker"):
            container = engine.named(name)[-1]
            container.process.send_signal(
                getattr(signal, cluster["services"][name].get("stop_signal", "SIGTERM"))
            )
            assert container.process.wait(60) == 0


def test_the_gateway_finds_the_last_router_when_the_others_end_together(tmp_path):
    """A dead router has the fewest connections, so retries would go to and fro between two of them."""
    require("haproxy")
    (tmp_path / "ready").touch()
    (tmp_path / "health").touch()
    os.mkfifo(tmp_path / "slow")  # a stand-in never answers for this file
    with container_engine(tmp_path) as engine, contextlib.ExitStack() as stack:

        def add_router():
            command = ["python3", "-m", "http.server", "8000"]
            return engine.run(Container("router", command, {}, ["front"], {}))

        add_router()
        address = start(engine, config(SIMULATED), "gateway", tmp_path).address
        gateway = Server(f"http://{address}:8000")
        wait_until(lambda: gateway.get("/ready").status == 200)
        for _ in range(4):
            stack.enter_context(socket.create_connection((address, 8000))).send(b"GET /slow HTTP/1.0\r\n\r\n")
        leaving = [add_router(), add_router()]
        time.sleep(4)  # until the gateway has found and checked them, which no reply shows
        for router in leaving:
            router.process.kill()
            router.process.wait()
        assert [gateway.get("/ready").status for _ in range(4)] == [200] * 4


def chat(server, key=SECRETS["WARMROUTE_API_KEY"]):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Hello. " * 50}], "max_tokens": 2}
    return server.post("/v1/chat/completions", body, {"x-api-key": key})


def check_the_gateway(gateway, routers):
    admin = {"x-api-key": SECRETS["WARMROUTE_ADMIN_KEY"]}
    assert (chat(gateway, "wrong").status, gateway.get("/metrics").status) == (401, 404)
    wait_until(
        lambda: (
            chat(gateway).status == 200
            and all(each.metric("warmroute_requests_total", status=200) for each in routers)
        )
    )
    assert chat(gateway).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    wait_until(lambda: gateway.get("/admin/workers", admin).status == 200)
    wait_until(lambda: [row["state"] for row in gateway.get("/admin/workers", admin).json()] == ["ready"] * 3)
    for request_id in [chat(router).headers["x-request-id"] for router in routers]:
        path = f"/admin/requests/{request_id}"
        wait_until(
            lambda path=path: gateway.get(path, admin).status == 200
        )  # each backend has its own checks
        assert [gateway.get(path, admin).status for _ in routers] == [200, 200]
    assert gateway.get("/admin/requests/none", admin).status == 404
    assert [gateway.get(path).status for path in ("/status", "/status/page.js")] == [200, 200]
    assert len({gateway.get("/admin/status", admin).json()["started_unix_s"] for _ in range(4)}) == 1


def test_gpu_workers_start_vllm_on_gpus_of_their_own(tmp_path):
    """vLLM is a stand-in that notes how it was started."""
    require("flock")
    variables = {"TENSOR_PARALLEL_SIZE": "2", "GPUS": "4,5,6,7", "VLLM_FLAGS": "--max-model-len 4096"}
    cluster = config(GPU, **model_variables(tmp_path), **variables)
    note = 'echo "$@" >note; mv note "vllm-on-$CUDA_VISIBLE_DEVICES"'
    vllm = write_program(tmp_path / "bin/vllm", f'[ "$2" != --help=all ] || exit; {note}; exec sleep 300')
    with container_engine(tmp_path) as engine:
        for gpus in ("4,5", "6,7"):
            start(engine, cluster, "worker", tmp_path, WARMROUTE_VLLM=str(vllm))
            arguments = wait_until((tmp_path / f"vllm-on-{gpus}").read_text)
    for wanted in ("--tensor-parallel-size 2", "--max-model-len 4096", "tcp://*:5557", "--tool-call-parser"):
        assert wanted in arguments
