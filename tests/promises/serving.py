"""What a running release shows its clients, and what it leaves with them and in Redis."""

import base64
import contextlib
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

import warmroute
from tests.support.cluster import Cluster, Reply, Server, ToolCall, wait_until
from tests.support.models import tiny_model
from tests.support.redis import RedisServer

KEY = {"x-api-key": "key"}
ADMIN = {"x-api-key": "root"}
CONFIG = """\
format_version = 1
admin_key = "root"
response_ttl_s = 86400
keep_alive_interval_s = 0.5

[[tenants]]
name = "team"
keys = ["key"]
requests_per_minute = 6000
tokens_per_minute = 1000000
cache_group = "friends"
"""
ABSENT_WORKER = "http://127.0.0.1:9"
CHAT = {"model": "sim", "messages": [{"role": "user", "content": "Hello. " * 40}], "max_tokens": 4}
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_THINKING_CALL = Reply(reasoning="I should read é.", tool_calls=[ToolCall("read", {"path": "a.py"})])


class Running(NamedTuple):
    redis: RedisServer
    worker: Server
    router: Server


@contextlib.contextmanager
def running(config=CONFIG, dumped_keys=()):
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as redis,
        Cluster(tiny_model(folder)) as cluster,
    ):
        with redis.client() as client:
            for key, dump in dict(dumped_keys).items():
                client.restore(key, 0, base64.b64decode(dump))
        (file := cluster.folder / "warmroute.toml").write_text(config)
        worker = cluster.add_worker()
        router = cluster.add_router("--redis", redis.url, "--config", file, admin_key="root")
        router.headers |= KEY
        wait_until(lambda: router.metric("warmroute_redis_up"))
        yield Running(redis, worker, router)


def candidate_paths():
    sources = [file.read_text() for file in Path(warmroute.__file__).parent.rglob("*.py")]
    paths = {path for source in sources for path in re.findall(r'"(/[a-z][\w/]*)"', source)}
    return sorted(path + "x" * path.endswith("/") for path in paths)


def describe_http(router, paths):
    """Its routes among `paths`, its reply headers, its metrics and the keys of its admin replies."""
    found = set()
    for path in paths:  # no route takes this method, so the refusal lists all that it does take
        answer = router.request("PROPFIND", path, {}, ADMIN if path.startswith("/admin") else KEY)
        found |= {f"route {method} {path}" for method in re.findall(r"\w+", answer.headers.get("allow", ""))}
    for _ in range(2):
        answer = router.post("/v1/chat/completions", CHAT)
        found |= {f"header {name.lower()}" for name in answer.headers}
    for path in ("/admin/status", "/admin/workers", f"/admin/requests/{answer.headers['x-request-id']}"):
        found |= set(_keys(router.get(path, ADMIN).json(), f"field {'/'.join(path.split('/')[:3])} "))
    for family in text_string_to_metric_families(router.get("/metrics", ADMIN).body.decode()):
        found.add(f"metric {family.name} {family.type}")
        found |= {f"label {family.name} {label}" for sample in family.samples for label in sample.labels}
    return sorted(found)


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, path)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name.isidentifier() and not path.endswith("missed_tokens."):  # not a worker's URL, or a cause
                yield path + name
                yield from _keys(item, f"{path}{name}.")


def ids_sent(running, path, body):
    """The prompt that a request becomes."""
    answer = running.router.post(path, body)
    assert answer.status == 200, answer.body
    return running.worker.requests()[-1]["body"]["kv_transfer_params"]["prompt_token_ids"]


def store_everything(running):
    """Leaves one of each stored thing, and returns them with the requests that use them."""
    from warmroute.api.encoded import outward_call_id

    redis, worker, router = running
    worker.script(*[_THINKING_CALL] * 3, Reply(text="It is empty."), Reply(text="We read a.py, é."))
    asked = {
        "model": "sim",
        "input": "Read a.py.",
        "tools": [{"type": "function", "name": "read", "parameters": _SCHEMA}],
    }
    unstored = router.post("/v1/responses", asked | {"store": False}).json()
    question = {"role": "user", "content": "Read a.py."}
    tools = [{"name": "read", "input_schema": _SCHEMA}]
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": "omitted"}
    message = {
        "model": "sim",
        "max_tokens": 2048,
        "tools": tools,
        "thinking": thinking,
        "messages": [question],
    }
    blocks = router.post("/v1/messages", message).json()["content"]
    first = router.post("/v1/responses", asked).json()
    second = router.post(
        "/v1/responses", asked | {"previous_response_id": first["id"], "input": [_output(first)]}
    ).json()
    rules = {"role": "developer", "content": "Be brief."}
    to_compact = {"model": "sim", "previous_response_id": second["id"], "input": [rules]}
    summary = router.post("/v1/responses/compact", to_compact).json()["output"]
    blocks[-1]["id"] = call_id = outward_call_id("functions.read:0")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": "42"}]}
    item = {"type": "item_reference", "id": second["output"][-1]["id"]}
    uses = [
        ("/v1/responses", asked | {"input": [*summary, question], "store": False}),
        ("/v1/responses", asked | {"input": [question, item, question], "store": False}),
        ("/v1/responses", asked | {"previous_response_id": second["id"], "input": "Thanks.", "store": False}),
        (
            "/v1/responses",
            asked | {"previous_response_id": first["id"], "input": [_output(first)], "store": False},
        ),
        (
            "/v1/responses",
            asked | {"input": [question, *unstored["output"], _output(unstored)], "store": False},
        ),
        (
            "/v1/messages",
            message | {"messages": [question, {"role": "assistant", "content": blocks}, result]},
        ),
    ]
    uses = [{"path": path, "body": body, "ids": ids_sent(running, path, body)} for path, body in uses]
    for path in ("/admin/workers", "/admin/workers/drain"):
        assert router.post(path, {"url": ABSENT_WORKER}, ADMIN).status == 200
    return {
        "config": CONFIG,
        "responses": [first, second],
        "input_items": {
            each["id"]: router.get(f"/v1/responses/{each['id']}/input_items").json()
            for each in (first, second)
        },
        "uses": uses,
        "call_ids": {call_id: "functions.read:0"},
        "salt": worker.requests()[-1]["body"]["cache_salt"],
        "info": worker.get("/warmroute/info").json(),
        "worker": worker.url,
        "report": _report_of_an_open_request(running),
        "redis": _dump(redis),
    }


def _output(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": "42"}


def _report_of_an_open_request(running):
    redis, worker, router = running
    worker.faults(hang=True)
    with redis.client() as client, router.open("POST", "/v1/chat/completions", CHAT | {"stream": True}):
        [(_, fields)] = client.xrevrange("warmroute:v1:reports", count=1)
    worker.faults()
    return {name.decode(): base64.b64encode(value).decode() for name, value in fields.items()}


def _dump(redis):
    with redis.client() as client:
        keys = sorted(key for key in client.scan_iter() if client.type(key) != b"stream")
        return {key.decode(): base64.b64encode(client.dump(key)).decode() for key in keys}
