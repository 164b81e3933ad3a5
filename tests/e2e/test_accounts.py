"""--database, as operators and clients see it."""

import contextlib
import csv
import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest
from click.testing import CliRunner

from tests.support.cluster import Cluster, free_port, wait_until
from tests.support.dialects import hear
from tests.support.models import tiny_model
from tests.support.postgres import PASSWORD, PostgresServer
from tests.support.redis import RedisServer
from tests.support.shared import REPOSITORY
from warmroute_workers.__main__ import main

RECIPE = (REPOSITORY / "docs/recipes/team-key.md").read_text().replace("\\\n", "")
MESSAGES = [{"role": "user", "content": "Read this with care. " * 20}]
CHAT = {"model": "sim", "messages": MESSAGES, "max_tokens": 4}
COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_worker()
        (cluster.folder / "warmroute.toml").write_text(re.search(r"```toml\n(.*?)```", RECIPE, re.S)[1])
        yield cluster


@pytest.fixture(scope="module")
def router(cluster):
    """It starts as the recipe says, but for the model and its worker."""
    flags = shlex.split(re.search(r"\$ warmroute serve (.*) --model", RECIPE)[1])
    flags = [flag if flag.startswith("--") else cluster.folder / flag for flag in flags]
    return cluster.add_router(*flags, "--log-level=debug", admin_key="root")


def admin(router, method, path, body=None):
    answer = router.request(method, f"/admin/{path}", body, router.admin_headers)
    assert answer.status == 200, answer.body
    return answer.json()


def new_key(router, tenant, **limits):
    admin(router, "PUT", f"tenants/{tenant}", limits)
    key = admin(router, "POST", "keys", {"tenant": tenant, "name": "test"})
    return key | {"headers": {"x-api-key": key["key"]}}


def test_the_recipe_runs(cluster, router):
    commands = [line for line in re.findall(r"^\$ (.*)", RECIPE, re.M) if " serve " not in line]
    commands.insert(1, "WARMROUTE_ADMIN_KEY=root")
    script = "\n".join([*commands, 'echo "$KEY"']).replace("curl ", "curl --fail ")
    script = script.replace("Qwen/Qwen3-8B", "sim").replace("http://127.0.0.1:8000", router.url)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "WARMROUTE_URL": router.url}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=cluster.folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"search +search staging +key_\w+ +1 ", done.stdout) and "key.revoke" in done.stdout
    with (cluster.folder / "usage.csv").open() as file:
        assert [row["completion_tokens"] for row in csv.DictReader(file) if row["tenant"] == "search"] == [
            "8"
        ]
    key = done.stdout.split()[-1]
    assert b"revoked" in router.post("/v1/chat/completions", CHAT, {"x-api-key": key}).body
    stored = b"".join(file.read_bytes() for file in cluster.folder.glob("accounts.db*"))
    assert key.encode() not in stored and key not in router.process.output()


def test_the_commands_change_only_what_they_are_given_and_explain_refusals(router):
    def run(line, **changes):
        environment = {"WARMROUTE_URL": router.url, "WARMROUTE_ADMIN_KEY": "root"} | changes
        return CliRunner().invoke(main, shlex.split(line), env=environment)

    run("tenants set cli --budget 5 --max-concurrency 2 --model sim")
    run("tenants set cli --priority low --unset max-concurrency")
    [tenant] = [each for each in json.loads(run("tenants list --json").output) if each["name"] == "cli"]
    assert [tenant[name] for name in ("budget", "max_concurrency", "models", "priority")] == [
        5,
        None,
        ["sim"],
        "low",
    ]
    key = json.loads(run("keys create cli --json").output)
    assert "expired" in run(f"keys expire {key['id']}").output
    assert "active" in run(f"keys expire {key['id']} 2999-01-01").output
    assert run("tenants delete cli").exit_code == 0
    for result, cause in (
        (run("keys create cli"), "no tenant 'cli'"),
        (run("keys list", WARMROUTE_ADMIN_KEY=key["key"]), "--admin-key"),
        (run("usage --from yesterday"), "a date"),
        (run("audit", WARMROUTE_URL=f"http://127.0.0.1:{free_port()}"), "cannot be reached"),
    ):
        assert result.exit_code == 1 and cause in result.output


def test_the_ledger_equals_the_replies_of_every_dialect(router):
    key = new_key(router, "summed")
    assert router.post("/v1/chat/completions", CHAT).status == 401
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key=key["key"])
    usages = [
        client.chat.completions.create(**CHAT).usage,
        list(client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True}))[
            -1
        ].usage,
        client.completions.create(model="sim", prompt=["One.", "Two."], max_tokens=3).usage,
    ]
    replies = [
        (each.prompt_tokens, each.prompt_tokens_details.cached_tokens, each.completion_tokens)
        for each in usages
    ]
    usage = client.responses.create(model="sim", input=MESSAGES, max_output_tokens=16).usage
    replies.append((usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens))
    messages = anthropic.Anthropic(base_url=router.url, api_key=key["key"]).messages
    usage = messages.create(**CHAT).usage
    cached = usage.cache_read_input_tokens
    replies.append(
        (usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0), cached, usage.output_tokens)
    )
    messages.count_tokens(model="sim", messages=MESSAGES)
    assert router.post("/v1/chat/completions", CHAT | {"max_tokens": -1}, key["headers"]).status == 400

    [row] = router.get("/v1/usage", key["headers"]).json()
    prompt, cached, output = map(sum, zip(*replies, strict=True))
    assert [row[name] for name in ("requests", *COUNTS)] == [5, prompt, cached, output] and cached
    assert row["cost"] == pytest.approx(((prompt - cached) * 0.30 + cached * 0.03 + output * 1.20) / 1e6)
    assert sum(value for name, value in row.items() if name.startswith("missed_")) == prompt - cached
    assert admin(router, "GET", "usage?tenant=summed&from=&to=") == [row]
    assert router.get("/admin/usage", key["headers"]).status == 401


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_pays_for_its_prompt(cluster, router, stream):
    key, worker = new_key(router, f"rude-{stream}", tokens_per_minute=1), cluster.workers[0]
    tokens = router.post("/tokenize", {"messages": MESSAGES}, new_key(router, "counter")["headers"]).json()[
        "count"
    ]
    worker.faults(hang=True)
    with pytest.raises(TimeoutError):
        wait_until(lambda: not worker.open_requests())
        router.request("POST", "/v1/chat/completions", CHAT | {"stream": stream}, key["headers"], timeout_s=1)
    [row] = wait_until(lambda: admin(router, "GET", f"usage?key_id={key['id']}"))
    worker.faults()
    assert (row["requests"], row["prompt_tokens"], row["completion_tokens"]) == (1, tokens, 0)
    assert router.post("/v1/chat/completions", b"never parsed", key["headers"]).status == 429


def test_a_spent_budget_is_named_and_no_sdk_retries(router):
    key = new_key(router, "poor", budget=1e-9, budget_period="day")
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key=key["key"])
    client.chat.completions.create(**CHAT)
    for ask in (
        lambda: client.chat.completions.create(**CHAT),
        lambda: client.responses.create(model="sim", input="Hi.", stream=True),
        lambda: anthropic.Anthropic(base_url=router.url, api_key=key["key"]).messages.create(**CHAT),
    ):
        with pytest.raises(
            (openai.APIStatusError, anthropic.APIStatusError), match=r"budget of .* resets at"
        ) as refusal:
            ask()
        assert refusal.value.status_code == 402
        assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    assert router.get("/v1/usage", key["headers"]).status == 200
    admin(router, "PUT", "tenants/poor", {"budget": 1})
    client.chat.completions.create(**CHAT)


def test_changes_to_the_fleet_are_in_the_audit_trail(cluster, router):
    for action in ("workers/drain", "workers/undrain"):
        admin(router, "POST", action, {"url": cluster.workers[0].url})
    admin(router, "POST", "reload")
    router.wait_for(cluster.workers)
    trail = admin(router, "GET", "audit?limit=3")
    assert [entry["action"] for entry in trail] == ["settings.reload", "worker.undrain", "worker.drain"]
    assert admin(router, "GET", f"audit?limit=1&before={trail[0]['id']}") == trail[1:2]


def test_replicas_share_keys_and_usage_through_an_outage_and_a_kill(cluster):
    def status(router, key):
        return router.post("/v1/chat/completions", CHAT, key["headers"]).status

    with PostgresServer() as postgres:
        flags = ["--database", postgres.new_database()]
        one, other = (cluster.add_router(*flags, admin_key="root") for _ in range(2))
        kept, leaked = new_key(one, "shared"), new_key(one, "shared")
        wait_until(lambda: status(other, leaked) == 200)
        admin(one, "DELETE", f"keys/{leaked['id']}")
        wait_until(lambda: other.get("/v1/models", leaked["headers"]).status == 401)

        postgres.stop()
        wait_until(lambda: other.metric("warmroute_database_up") == 0)
        assert [status(one, kept), status(other, kept), status(other, leaked)] == [200, 200, 401]
        assert other.get("/ready").status == 200 and admin(other, "GET", "status")["database"]["problem"]
        assert other.get("/admin/usage", other.admin_headers).status == 503
        postgres.start()
        wait_until(lambda: other.metric("warmroute_usage_unwritten_requests") == 0)
        other.kill()
        assert status(one, kept) == 200
        assert one.process.terminate() == 0
        last = cluster.add_router(*flags, admin_key="root")
        assert [row["requests"] for row in admin(last, "GET", "usage")] == [4]
        assert PASSWORD not in one.process.output() + other.process.output()
        last.kill()


def test_processes_on_one_sqlite_file_answer_as_one_router(cluster, tmp_path):
    with RedisServer() as redis:
        flags = ["--database", tmp_path / "accounts.db", "--processes=2", "--redis", redis.url]
        router = cluster.add_router(*flags, admin_key="root", environment={"TMPDIR": str(cluster.folder)})
        wait_until(lambda: router.process.output().count("listening on") == 2)
        for served in range(1, 13):
            assert router.post("/v1/chat/completions", CHAT, new_key(router, "busy")["headers"]).status == 200
            assert [row["requests"] for row in admin(router, "GET", "usage")] == [served]
        key = new_key(router, "busy")
        (tmp_path / "accounts.db-unwritten").touch()  # so that no folder can be made
        with contextlib.closing(sqlite3.connect(tmp_path / "accounts.db")) as lock:
            lock.execute("BEGIN IMMEDIATE")
            assert router.post("/v1/chat/completions", CHAT, key["headers"]).status == 200
            assert router.get("/admin/usage", router.admin_headers).status == 503
            assert router.process.terminate() == 1
        assert "usage of 1 requests is lost" in router.process.output()


def test_without_the_flag_no_database_library_is_imported(cluster):
    router = cluster.add_router(environment={"PYTHONPROFILEIMPORTTIME": "1"})
    assert router.post("/v1/chat/completions", CHAT).status == 200
    answer = router.get("/admin/keys")
    assert answer.status == 404 and b"--database" in answer.body
    imported = set(re.findall(r"^import time:.*\| +(\w+)", router.process.output(), re.M))
    assert "aiohttp" in imported and not imported & {"sqlalchemy", "alembic", "psycopg"}


def test_responses_and_usage_outlive_a_router_that_stops_while_its_database_is_locked(cluster, tmp_path):
    flags = ["--database", tmp_path / "accounts.db", "--api-key=key"]
    first = cluster.add_router(*flags, admin_key="root")
    client = openai.OpenAI(base_url=f"{first.url}/v1", api_key="key")
    stored = client.responses.create(model="sim", input="Hi.")
    admin(first, "GET", "usage")
    with contextlib.closing(sqlite3.connect(tmp_path / "accounts.db")) as lock:
        lock.execute("BEGIN IMMEDIATE")
        client.chat.completions.create(**CHAT)
        assert first.process.terminate() == 0
    second = cluster.add_router(*flags, admin_key="root")
    client = client.with_options(base_url=f"{second.url}/v1")
    assert client.responses.retrieve(stored.id) == stored
    later = client.responses.create(model="sim", input="Go on.", previous_response_id=stored.id)
    assert later.usage.input_tokens > stored.usage.total_tokens
    assert [row["requests"] for row in admin(second, "GET", "usage")] == [3]
    gone = {"type": "reasoning", "id": f"rs_{'0' * 36}", "summary": []}
    with pytest.raises(openai.NotFoundError, match="expired"):
        client.responses.create(model="sim", input=[*MESSAGES, gone, *MESSAGES])
    second.kill()


def test_a_response_that_cannot_be_stored_says_so(cluster):
    router = cluster.add_router("--response-store-mib=1")
    # The first is too big only with its reply. The second never reaches a worker.
    for size_bytes, is_sent in ((2**20 - 200, True), (2**20, False)):
        item = {"role": "user", "content": "Hi.", "note": "x" * size_bytes}
        for stream in (False, True):
            answer = router.post("/v1/responses", {"model": "sim", "input": [item], "stream": stream})
            assert b"too big" in answer.body and hear("responses", answer.body).endings == ["error"]
            assert bool(answer.headers.get("x-warmroute-worker")) == is_sent
    router.kill()
