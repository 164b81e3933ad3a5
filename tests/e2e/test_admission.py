"""Admission comes before work, accounts are right however a request ends, and failures say why."""

import socket

import msgspec
import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.dialects import DIALECTS, question
from tests.support.models import tiny_model

CONFIG = """
api_key = ["plain"]
[[tenants]]
name = "one"
keys = ["one"]
requests_per_minute = 1
[[tenants]]
name = "metered"
keys = ["metered"]
tokens_per_minute = 6000
[[tenants]]
name = "other"
keys = ["other"]
"""
PRIVATE = "zq7private"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        (cluster.folder / "warmroute.toml").write_text(CONFIG)
        yield cluster


def add_router(cluster, workers):
    router = cluster.add_router(
        "--config", cluster.folder / "warmroute.toml", workers=workers, admin_key="root"
    )
    router.headers["x-api-key"] = "plain"
    return router


@pytest.fixture(scope="module")
def worker(cluster):
    return cluster.add_worker(max_running=4)


@pytest.fixture(scope="module")
def router(cluster, worker):
    return add_router(cluster, [worker])


def record_of(router, request_id):
    path = f"/admin/requests/{request_id}"
    return wait_until(
        lambda: (answer := router.get(path, router.admin_headers)).status == 200 and answer.json()
    )


def sent(router, path, body, *headers, announced_bytes=None):
    """A connection whose request has been written, and whose reply nobody reads."""
    content = msgspec.json.encode(body)
    head = [
        f"POST {path} HTTP/1.1",
        "host: x",
        f"content-length: {announced_bytes or len(content)}",
        *headers,
    ]
    connection = socket.create_connection(("127.0.0.1", router.port), timeout=60)
    connection.sendall("\r\n".join([*head, "", ""]).encode() + content)
    return connection


def test_a_client_over_its_rate_is_refused_before_its_body_is_read(router):
    assert router.post(*question("chat", "Hi", stream=False), {"x-api-key": "one"}).status == 200
    for dialect in DIALECTS:
        with sent(
            router, *question(dialect, "Hi", stream=False), "x-api-key: one", announced_bytes=1 << 20
        ) as connection:
            assert connection.recv(12)[9:] == (b"503" if dialect == "responses" else b"429")


@pytest.mark.parametrize("unstreamable", [{}, {"prompt_logprobs": 1}], ids=str)
def test_a_prompt_that_reached_a_worker_is_charged_though_its_client_left(cluster, worker, unstreamable):
    router, asked = (
        add_router(cluster, [worker]),
        question("chat", "tell me more " * 1800, stream=False, **unstreamable),
    )
    worker.faults(hang=True)
    with sent(router, *asked, "x-api-key: metered", "x-request-id: left"):
        wait_until(worker.open_requests)
    record = record_of(router, "left")
    worker.faults()
    assert (record["outcome"], record["charged_prompt_tokens"]) == ("hung_up", record["prompt_tokens"])
    assert router.post(*asked, {"x-api-key": "metered"}).status == 429


def test_a_crowd_that_hangs_up_leaves_the_model_free(router, worker):
    worker.faults(hang=True)
    crowd = [
        sent(router, *question("chat", f"{n} " + "tell me " * 200, stream=True), "x-api-key: plain")
        for n in range(600)
    ]
    wait_until(lambda: router.metric("warmroute_queue_length") > 550)
    for connection in crowd:
        connection.close()
    worker.faults()
    wait_until(
        lambda: not router.metric("warmroute_queue_length") + router.metric("warmroute_worker_inflight")
    )
    assert router.post(*question("chat", "Hi", stream=False)).status == 200
    assert "Traceback" not in router.process.output()


def test_a_quarantine_holds_for_one_tenant_and_ends_with_its_workers(cluster):
    broken, sound = cluster.add_workers(2), cluster.add_worker()
    router, ping = add_router(cluster, broken), question("chat", "ping", stream=False)
    for worker in broken:
        worker.faults(status=500)
    assert router.post(*ping).status == 502
    router.post("/admin/workers", {"url": sound.url}, router.admin_headers)
    router.wait_for([sound])
    for worker in broken:
        router.post("/admin/workers/drain", {"url": worker.url}, router.admin_headers)
    assert [router.post(*ping, {"x-api-key": key}).status for key in ("plain", "other")] == [503, 200]
    for worker in broken:
        router.request("DELETE", "/admin/workers", {"url": worker.url}, router.admin_headers)
    wait_until(lambda: list(router.workers()) == [sound.url])
    assert router.post(*ping).status == 200


def mutations(value):
    """The body with private text in one place at a time: as a value, in a list, and as a key."""
    yield from (PRIVATE, [PRIVATE], {PRIVATE: PRIVATE}, f"it's \"{PRIVATE}")
    if isinstance(value, dict | list):
        for place in value if isinstance(value, dict) else range(len(value)):
            for changed in mutations(value[place]):
                copy = value.copy()
                copy[place] = changed
                yield copy


SCHEMA = {"type": "object"}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "42"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "text"},
        "logit_bias": {"5": 1},
        "max_tokens": 1,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Hi"}}]}
        ],
        "tools": [{"type": "custom", "name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "f"},
        "max_output_tokens": 1,
    },
}


@pytest.mark.parametrize("path", BODIES)
def test_a_failure_has_a_reason_that_quotes_no_prompt(router, path):
    answers = [
        router.post(path, body)
        for body in mutations(BODIES[path] | {"model": None})
        if not isinstance(body, dict) or not body.get("model")
    ]
    records = [
        record_of(router, answer.headers["x-request-id"]) for answer in answers if answer.status != 200
    ]
    assert len(records) > 30 and all(record["reason"] for record in records)
    assert [record["reason"] for record in records if PRIVATE in str(record)] == []
    assert PRIVATE not in router.process.output()


def test_the_reason_names_the_field_or_the_model(router):
    path, body = question("chat", "Hi", stream=False)
    field, model = (
        record_of(router, router.post(path, body | wrong).headers["x-request-id"])
        for wrong in ({"max_tokens": -1}, {"model": "gone"})
    )
    assert field["param"] == "max_tokens" and ">= 1" in field["reason"] and "`gone`" in model["reason"]
