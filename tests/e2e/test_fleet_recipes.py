"""The recipes for existing servers and for an upgrade, run as written but for the model and the addresses."""

import os
import re
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e.test_real_stock import QUIET
from tests.support.cluster import Cluster, Router, free_port
from tests.support.models import tiny_model
from tests.support.real import REAL_MODEL, SMALL_CACHE, running, vllm_command
from tests.support.shared import REPOSITORY

MODEL = "Qwen/Qwen3-8B"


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
    replies = shell(ask).lower()
    first, second = map(int, re.findall(r"x-warmroute-predicted-cached-tokens: (\d+)", replies))
    assert first < second and len(set(re.findall(r"x-warmroute-worker: (\S+)", replies))) == 1
    return findings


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


def test_an_upgrade_fails_no_request(tmp_path):
    model = tiny_model(tmp_path)
    with Cluster(model) as cluster, ThreadPoolExecutor() as threads:
        workers = cluster.add_workers(2)
        router, is_over = cluster.add_router(), threading.Event()

        def keep_asking():
            answers = []
            while len(answers) < 5000 and not is_over.wait(0.02):
                answers.append(router.post("/v1/completions", {"prompt": str(len(answers)), "max_tokens": 2}))
            return answers

        asking = threads.submit(keep_asking)
        try:
            for worker in workers:
                replacements = {
                    MODEL: model,
                    "http://127.0.0.1:8000": router.url,
                    "http://gpu1:8000": worker.url,
                }
                compare, drain, _, undrain = steps("upgrade-a-model.md", replacements)
                if worker is workers[0]:
                    new, running_now = re.findall(r'render_version(?: |":")([\w-]+)', shell(compare))
                    assert new == running_now
                shell(drain)
                worker.kill()
                router.process.wait_until(
                    lambda worker=worker: "connect" in router.workers()[worker.url]["reason"]
                )
                worker.restart()
                shell(re.search(r"^row.*\n", drain, re.M)[0] + undrain)
        finally:
            is_over.set()
        assert {answer.status for answer in asking.result()} == {200}
