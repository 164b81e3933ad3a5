"""`--processes N`: several processes that clients and operators see as one router."""

import http.client
import json
import os
import re
import signal
import socket

import psutil
import pytest

from tests.support.cluster import free_port, wait_until
from tests.support.redis import RedisServer

BODY = {"model": "sim", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2}
CONFIG = """
api_key = ["{key}"]
[[tenants]]
name = "slow"
keys = ["slow"]
requests_per_minute = 1
"""


@pytest.fixture
def router(cluster):
    (cluster.folder / "warmroute.toml").write_text(CONFIG.format(key="old"))
    with RedisServer() as redis:
        flags = ["--processes=2", "--redis", redis.url, "--config", cluster.folder / "warmroute.toml"]
        flags.append("--keep-alive-interval-s=0.1")  # a stream opens before its first token
        router = cluster.add_router(*flags, admin_key="root", environment={"TMPDIR": str(cluster.folder)})
        router.headers["x-api-key"] = "old"
        wait_until(lambda: is_whole(router))
        yield router
        cluster.workers[0].faults()
        router.process.terminate()


def children(router):
    return psutil.Process(router.process.pid).children()


def is_whole(router):
    listening = router.process.output().count("listening on")
    return (
        listening >= 2 + router.process.output().count("replacing")
        and router.metric("warmroute_replica_peers") == 2
    )


def through(router, child, method, path, body=None, headers=()):
    """A request that `child` takes, since the others are stopped until it has accepted the connection."""
    others = [each for each in children(router) if each != child]
    for other in others:
        other.suspend()
        wait_until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
    connection = http.client.HTTPConnection("127.0.0.1", router.port, timeout=60)
    try:
        connection.request("GET", "/health")
        connection.getresponse().read()
    finally:
        for other in others:
            other.resume()
    content = None if body is None else json.dumps(body)
    connection.request(method, path, content, router.headers | dict(headers) | {"Connection": "close"})
    return connection.getresponse()


def test_what_one_process_does_the_other_knows(cluster, router):
    first, second = children(router)
    admin, chat = router.admin_headers, ("POST", "/v1/chat/completions", BODY)
    request_ids = [through(router, child, *chat).headers["x-request-id"] for child in (first, first, second)]
    assert through(router, second, "GET", f"/admin/requests/{request_ids[0]}", None, admin).status == 200
    for child in (first, second):
        page = through(router, child, "GET", "/metrics").read().decode()
        assert sorted(re.findall(r'^warmroute_requests_total\{.*process="\d".* (\S+)$', page, re.M)) == [
            "1.0",
            "2.0",
        ]

    assert through(router, first, *chat, {"x-api-key": "slow"}).status == 200
    stored = json.load(
        through(router, first, "POST", "/v1/responses", {"input": "Hi.", "max_output_tokens": 16})
    )
    assert json.load(through(router, second, "GET", f"/v1/responses/{stored['id']}")) == stored

    # Reports come in order, so a process that knows of the drain knows of the request before it.
    drain = ("POST", "/admin/workers/drain", {"url": cluster.workers[0].url}, admin)
    assert through(router, first, *drain).status == 200
    wait_until(lambda: router.metric("warmroute_worker_state", state="draining") == 2)
    assert through(router, second, *chat, {"x-api-key": "slow"}).status == 429


def test_a_reload_reaches_all_and_the_replacement_of_a_dead_one(cluster, router):
    (cluster.folder / "warmroute.toml").write_text(CONFIG.format(key="new"))
    assert router.post("/admin/reload", {}, router.admin_headers).status == 200
    wait_until(lambda: router.metric("warmroute_reloads_total", result="ok") == 2)
    (cluster.folder / "warmroute.toml").write_text("not TOML")
    os.kill(router.process.pid, signal.SIGHUP)
    wait_until(lambda: router.metric("warmroute_reloads_total", result="refused") == 2)

    dead, router.headers["x-api-key"] = children(router)[0], "new"
    dead.kill()
    wait_until(lambda: "replacing" in router.process.output())
    assert router.post("/v1/chat/completions", BODY).status == 200
    wait_until(lambda: is_whole(router))
    assert [
        through(router, child, "POST", "/v1/chat/completions", BODY).status for child in children(router)
    ] == [200] * 2


def test_sigterm_drains_every_process(cluster, router):
    worker, processes = cluster.workers[0], children(router)
    worker.faults(hang=True)
    streams = [
        through(router, each, "POST", "/v1/chat/completions", BODY | {"stream": True}) for each in processes
    ]
    router.process.popen.terminate()
    wait_until(lambda: refuses_connections(router.port))
    worker.faults()
    assert [b'finish_reason":"length' in stream.read() for stream in streams] == [True, True]
    assert router.process.popen.wait(60) == 0
    assert not any(each.is_running() for each in processes) and not list(cluster.folder.glob("warmroute-*"))


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_processes_end_when_their_supervisor_is_killed(router):
    processes = children(router)
    router.process.kill()
    wait_until(
        lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)
    )


def test_what_cannot_start_says_why_once(cluster):
    def refusal(*flags):
        process = cluster.run("serve", "--model", cluster.folder / "no-model", *flags)
        assert process.popen.wait(60) == 1
        [line] = process.output().splitlines()
        return line

    assert "needs --redis" in refusal("--processes=2", "--port=0")
    assert "no-model" in refusal("--processes=2", "--port=0", f"--redis=redis://127.0.0.1:{free_port()}")
    assert "in use" in refusal(f"--port={cluster.workers[0].port}")
