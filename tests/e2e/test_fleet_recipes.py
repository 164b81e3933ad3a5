"""The recipes for existing servers, LiteLLM and an upgrade: as written, but for model and addresses."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.test_real_stock import QUIET
from tests.support.cluster import Cluster, Process, Router, Server, free_port, free_port_run
from tests.support.models import tiny_model
from tests.support.real import REAL_MODEL, SMALL_CACHE, running, vllm_command
from tests.support.shared import REPOSITORY
from tests.support.traffic import steady_traffic

MODEL = "Qwen/Qwen3-8B"
LITELLM_ALONE = {
    "LITELLM_MASTER_KEY": "sk-for-this-test",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


def steps(recipe, replacements):
    """The commands of each block, as one script."""
    text = (REPOSITORY / "docs/recipes" / recipe).read_text().replace("\\\n", "")
    for theirs, ours in replacements.items():
        text = text.replace(theirs, str(ours))
    return [
        re.sub(r"^\$ ", "", block, flags=re.M) for block in re.findall(r"```console\n(.*?)```", text, re.S)
    ]


def shell(script):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "-ec", script.replace("curl ", "curl --fail ")]
    done = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_front_of(cluster, model, workers):
    port = free_port()
    addresses = {f"http://gpu{number}:8000": worker.url for number, worker in enumerate(workers, 1)}
    check, serve, ask, _ = steps(
        "existing-vllm.md", {MODEL: model, "http://127.0.0.1:8000": f"http://127.0.0.1:{port}", **addresses}
    )
    findings = shell(check)
    router = Router(port, cluster.run(*shlex.split(serve)[1:], f"--port={port}"))
    router.wait_for(workers)
    with steady_traffic(router, str(model)):
        assert_a_hit_is_expected(shell(ask))
    return findings


def assert_a_hit_is_expected(replies):
    first, second = map(int, re.findall(r"x-warmroute-predicted-cached-tokens: (\d+)", replies.lower()))
    assert first < second and len(set(re.findall(r"x-warmroute-worker: (\S+)", replies.lower()))) == 1


def test_existing_servers(tmp_path):
    model = tiny_model(tmp_path)
    with Cluster(model, served_model_name=None) as cluster:
        assert "0 faults" in in_front_of(cluster, model, cluster.add_workers(2, addon=False, events=False))


@pytest.mark.vllm
@pytest.mark.slow
def test_existing_servers_with_the_recipes_own_vllm_command(real_cluster, tmp_path):
    # Its sockets go into files here, so that they listen on no network.
    *_, command = steps("existing-vllm.md", {MODEL: REAL_MODEL, "tcp://*:": f"ipc://{tmp_path}/"})
    flags = [
        *shlex.split(command)[1:],
        "--host=127.0.0.1",
        "--enforce-eager",
        "--dtype=float32",
        *SMALL_CACHE,
        "--kv-cache-memory-bytes=1G",
    ]
    with running(lambda port: [vllm_command(), *flags, f"--port={port}"], 1, QUIET) as (worker,):
        assert "its KV events flow" in in_front_of(real_cluster, REAL_MODEL, [worker, worker])


def test_an_upgrade_fails_no_request_and_keeps_the_kv_events(tmp_path):
    model = tiny_model(tmp_path)
    with Cluster(model, served_model_name=None) as cluster:
        workers = cluster.add_workers(2)
        router = cluster.add_router(environment={"WARMROUTE_WORKER_API_KEY": "replace-me"})
        with steady_traffic(router, str(model)):
            for worker in workers:
                events_port = free_port_run(2)
                replacements = {
                    MODEL: model,
                    "http://127.0.0.1:8000": router.url,
                    "http://gpu1:8000": worker.url,
                    "--host 0.0.0.0 --port 8000": f"--engine sim --time-scale 0 --port {worker.port}",
                    "5557": events_port,
                }
                compare, drain, restart, undrain = steps("upgrade-a-model.md", replacements)
                if worker is workers[0]:
                    new, running_now = re.findall(r'render_version(?: |":")([\w-]+)', shell(compare))
                    assert new == running_now
                shell(drain)
                worker.kill()
                router.process.wait_until(
                    lambda worker=worker: "connect" in router.workers()[worker.url]["reason"]
                )
                export, command = map(shlex.split, restart.splitlines())
                cluster.run(*command[1:], environment=[export[1].split("=")])
                shell(re.search(r"^row.*\n", drain, re.M)[0] + undrain)
                row = router.workers()[worker.url]
                assert row["ranks"][0]["events"]["endpoint"].endswith(f":{events_port}")
                assert (row["peer_pull"], row["context_tokens"]) == (True, 32768)


def test_keeping_litellm(tmp_path):
    """With WARMROUTE_TEST_LITELLM, the path of a `litellm` command, it runs through the real proxy."""
    with Cluster(tiny_model(tmp_path / "model")) as cluster:
        workers, port, front_port = (
            cluster.add_workers(2, addon=False, events=False),
            free_port(),
            free_port(),
        )
        litellm = os.environ.get("WARMROUTE_TEST_LITELLM")
        replacements = {f"http://gpu-{number}:8000": worker.url for number, worker in enumerate(workers, 1)}
        replacements |= {":4000": f":{front_port if litellm else port}", "$LITELLM_KEY": "sk-for-this-test"}
        serve, ask = steps("keep-litellm.md", replacements)
        Router(port, cluster.run(*shlex.split(serve)[1:], f"--port={port}")).wait_for(workers)
        text = (REPOSITORY / "docs/recipes/keep-litellm.md").read_text().replace(":8000/v1", f":{port}/v1")
        (file := tmp_path / "litellm.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.S)[1])
        front = Server(f"http://127.0.0.1:{port}", {"Authorization": "Bearer sk-for-this-test"})
        with contextlib.ExitStack() as stack:
            if litellm:
                command = [litellm, "--config", file, "--host", "127.0.0.1", "--port", front_port]
                proxy = Process([*command, "--telemetry", "False"], tmp_path / "litellm.log", LITELLM_ALONE)
                stack.callback(proxy.kill)
                front = Server(f"http://127.0.0.1:{front_port}", front.headers)
                proxy.wait_until(lambda: front.get("/health/liveliness").status == 200, timeout_s=240)
            with steady_traffic(front, "coder"):
                assert_a_hit_is_expected(shell(ask))
