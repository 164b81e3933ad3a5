"""Crowds of connections, a log that nobody reads, and an early signal."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess

import pytest

from tests.support.cluster import WARMROUTE, Router, Server, free_port, wait_until
from tests.support.cluster import Process as Command
from tests.support.redis import RedisServer

COMPLETION = {"prompt": "hello", "max_tokens": 4}
TENANTS = '[[tenants]]\nname = "a"\nkeys = ["a"]\n[[tenants]]\nname = "b"\nkeys = ["b"]\n'


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def serve_command(cluster, port, *flags):
    model = [f"--model={cluster.settings.model}", "--served-model-name=sim"]
    return [*WARMROUTE, "serve", *model, f"--worker={cluster.workers[0].url}", f"--port={port}", *flags]


def connect(stack, router):
    return stack.enter_context(socket.create_connection(("127.0.0.1", router.port)))


def test_idle_connections_cannot_use_up_the_descriptors(cluster, stack, tmp_path):
    port = free_port()
    process = Command(
        ["sh", "-c", 'ulimit -n 64; exec "$@"', "sh", *serve_command(cluster, port)], tmp_path / "log"
    )
    stack.callback(process.kill)
    router = Router(port, process)
    router.wait_for(cluster.workers)
    older = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)))

    def status_on_older():
        older.request("POST", "/v1/completions", json.dumps(COMPLETION))
        with older.getresponse() as response:
            response.read()
            return response.status

    assert status_on_older() == 200
    for _ in range(80):
        connect(stack, router)
    assert router.post("/v1/completions", COMPLETION).status == 200
    assert status_on_older() == 200
    assert router.metric("warmroute_connections_evicted_total") >= 55
    assert "ejected" not in process.output()


def test_a_tenant_that_takes_every_connection_shuts_out_only_itself(cluster, stack, tmp_path):
    (tmp_path / "config.toml").write_text(TENANTS)
    router = cluster.add_router(
        "--max-connections=8", f"--config={tmp_path / 'config.toml'}", admin_key="root"
    )

    def post(key):
        return router.post("/v1/messages", {}, {"x-api-key": key})

    for _ in range(8):
        head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: a\r\ncontent-length: 99\r\n\r\n{"
        connect(stack, router).sendall(head)
    wait_until(lambda: router.metric("warmroute_open_body_bytes") == 8)
    refusal = post("a")
    assert (refusal.json()["error"]["type"], refusal.headers["retry-after"]) == ("overloaded_error", "2")
    assert (post("b").status, router.get("/health").status) == (400, 200)
    stack.close()
    wait_until(lambda: post("a").status == 400)
    wait_until(lambda: router.metric("warmroute_connections") == 1)


def test_a_log_that_nobody_reads_costs_only_lines(cluster, stack):
    port = free_port()
    process = stack.enter_context(subprocess.Popen(serve_command(cluster, port), stderr=subprocess.PIPE))
    stack.callback(process.kill)
    router = Server(f"http://127.0.0.1:{port}")
    wait_until(lambda: router.get("/health").status == 200)

    def fill_log():
        dropped_count, client = router.metric("warmroute_log_lines_dropped_total"), connect(stack, router)
        replies = stack.enter_context(client.makefile("rb"))
        for _ in range(20):
            client.sendall(b"GET /nothing HTTP/1.1\r\nhost: x\r\n\r\n" * 500)
            for _ in range(500):
                while b"HTTP/1.1 404" not in (line := replies.readline()):
                    assert line
            if router.metric("warmroute_log_lines_dropped_total") > dropped_count:
                return
        raise AssertionError("no line was dropped")

    fill_log()
    assert router.post("/v1/completions", COMPLETION).status == 200
    assert any("lines of the log were dropped" in json.loads(line)["message"] for line in process.stderr)
    fill_log()
    process.terminate()
    assert process.wait(60) == 0


@pytest.mark.parametrize("process_count", [1, 2])
def test_a_reload_that_comes_during_the_start_is_done_after_it(cluster, stack, tmp_path, process_count):
    port, config = free_port(), tmp_path / "config.toml"
    flags = [f"--config={config}", f"--processes={process_count}"]
    flags += [f"--redis={stack.enter_context(RedisServer()).url}"] if process_count > 1 else []
    os.mkfifo(config)  # holds the start until the signal is sent
    process = Command(serve_command(cluster, port, *flags), tmp_path / "log")
    stack.callback(process.kill)
    with config.open("w") as first_version:
        process.popen.send_signal(signal.SIGHUP)
        config.unlink()
        config.write_text('api_key = ["new"]')
        first_version.write('api_key = ["old"]')
    process.wait_until(lambda: process.output().count("configuration reloaded") >= process_count)
    router = Server(f"http://127.0.0.1:{port}", {"x-api-key": "new"})
    process.wait_until(lambda: router.get("/v1/models").status == 200)
