"""No one gets in by accident, and no caller reaches what is another's."""

import json
import signal
import stat
import time
from pathlib import Path

import pytest
from websockets.sync.client import connect

from tests.support.cluster import free_port, wait_until

MESSAGES = [{"role": "user", "content": "Read this with care. " * 40}]
CHAT = {"model": "sim", "messages": MESSAGES, "max_tokens": 1}
RESPONSE = {"model": "sim", "input": MESSAGES, "max_output_tokens": 16}
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140"}
REBOUND = {"Host": "evil.example:8000", "Origin": "http://evil.example:8000"}


@pytest.fixture(scope="module")
def keyless(cluster):
    return cluster.add_router("--cors-origin=https://app.example")


@pytest.fixture(scope="module")
def keyed(cluster):
    (cluster.folder / "keyed.toml").write_text("")
    flags = ["--config", cluster.folder / "keyed.toml", "--database", cluster.folder / "keyed.db"]
    return cluster.add_router(*flags, "--api-key=alice", "--api-key=bob", "--alias=gpt-*", admin_key="root")


def key(secret):
    return {"x-api-key": secret}


def admin(router, method, path, body=None):
    answer = router.request(method, f"/admin/{path}", body, router.admin_headers)
    assert answer.status == 200, answer.body
    return answer.json()


def reload(cluster, router, **keys_by_tenant):
    tables = [
        f'[[tenants]]\nname = "{name}"\n' + ("" if keys is None else f"keys = {json.dumps(keys)}\n")
        for name, keys in keys_by_tenant.items()
    ]
    (cluster.folder / "keyed.toml").write_text("".join(tables))
    admin(router, "POST", "reload")


def status(router, secret):
    return router.get("/v1/models", key(secret)).status


def cached_tokens(router, secret):
    usage = router.post("/v1/chat/completions", CHAT, key(secret)).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def store(router, secret):
    return router.post("/v1/responses", RESPONSE, key(secret)).json()


def reads(router, secret, response):
    return router.get(f"/v1/responses/{response['id']}", key(secret)).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://evil.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        REBOUND,
        {"Host": "evil.example:8000", **BROWSER},
        {"Host": "evil.example:8000", "Referer": "http://evil.example:8000/"},
    ],
)
def test_a_web_page_cannot_use_a_keyless_router(cluster, keyless, headers):
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/embeddings", "/tokenize"):
        assert keyless.post(path, CHAT, headers).status == 403
    for path in ("/v1/models", "/v1/responses/resp_1", "/metrics"):
        assert keyless.get(path, headers).status == 403


def test_a_rebound_page_gets_no_websocket(keyless):
    handshake = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
    handshake["Sec-WebSocket-Key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    assert keyless.get("/v1/responses", handshake | REBOUND).status == 403
    with keyless.open("GET", "/v1/responses", None, handshake | {"Host": "router.lan"}) as response:
        assert response.status == 101


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "warmroute.default.svc:8000"},
        {"Host": "gateway:8000", "X-Forwarded-For": "10.0.0.7", "Sec-Fetch-Mode": "cors"},
        {"Host": "gpu-box", "User-Agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.5"},
        {"Host": "gpu-box", "Origin": "https://app.example", **BROWSER},
        {"Host": "10.0.0.5:8000", "Origin": "http://10.0.0.5:8000", **BROWSER},
        BROWSER,
    ],
)
def test_programs_and_listed_pages_can(keyless, headers):
    assert keyless.post("/v1/chat/completions", CHAT, headers).status == 200
    assert keyless.get("/v1/models", headers).status == 200


def test_each_plain_key_has_its_own_cache_and_responses(keyed):
    assert cached_tokens(keyed, "alice") == cached_tokens(keyed, "bob") == 0 < cached_tokens(keyed, "alice")
    response = store(keyed, "alice")
    path, bob = f"/v1/responses/{response['id']}", key("bob")
    continued = RESPONSE | {"previous_response_id": response["id"]}
    named = RESPONSE | {"input": [{"type": "item_reference", "id": response["output"][-1]["id"]}, *MESSAGES]}
    assert keyed.get(path, bob).status == keyed.get(f"{path}/input_items", bob).status == 404
    assert keyed.request("DELETE", path, None, bob).status == 404
    for body in (continued, named):
        for route in ("", "/input_tokens"):
            assert keyed.post(f"/v1/responses{route}", body, bob).status in (400, 404)
            assert keyed.post(f"/v1/responses{route}", body, key("alice")).status == 200
    with connect(f"ws://127.0.0.1:{keyed.port}/v1/responses", additional_headers=bob, proxy=None) as socket:
        socket.send(json.dumps({"type": "response.create"} | continued))
        assert json.loads(socket.recv())["type"] == "error"
    assert reads(keyed, "alice", response)


def test_responses_that_have_no_owner_stay_readable_by_all_plain_keys(cluster):
    (config := cluster.folder / "later.toml").write_text("")
    router = cluster.add_router("--config", config, admin_key="root")
    response = store(router, "")
    config.write_text('api_key = ["alice", "bob"]\n[[tenants]]\nname = "red"\nkeys = ["red"]')
    admin(router, "POST", "reload")
    assert [reads(router, who, response) for who in ("alice", "bob", "red")] == [True, True, False]
    later = router.post(
        "/v1/responses", RESPONSE | {"previous_response_id": response["id"]}, key("bob")
    ).json()
    assert reads(router, "bob", later) and not reads(router, "alice", later)


def test_an_empty_list_of_keys_shuts_out_stored_keys(cluster, keyed):
    reload(cluster, keyed, red=None)
    stored = admin(keyed, "POST", "keys", {"tenant": "red"})["key"]
    assert status(keyed, stored) == 200
    reload(cluster, keyed, red=[])
    assert status(keyed, stored) == 401
    reload(cluster, keyed, red=["red"])
    assert status(keyed, stored) == 200


@pytest.mark.parametrize("successor", ["stored", "file"])
def test_keys_do_not_pass_to_a_later_tenant_of_the_name(cluster, keyed, successor):
    name = f"to-{successor}"
    reload(cluster, keyed, **{name: ["first"]})
    stored = admin(keyed, "POST", "keys", {"tenant": name})["key"]
    reload(cluster, keyed)
    reload(cluster, keyed, **{name: ["first"]})  # a mistake, undone
    assert status(keyed, stored) == 200
    reload(cluster, keyed)
    if successor == "file":
        reload(cluster, keyed, **{name: ["second"]})
    else:
        admin(keyed, "PUT", f"tenants/{name}")
    assert status(keyed, stored) == 401
    assert wait_until(lambda: admin(keyed, "GET", f"keys?tenant={name}")[0]["revoked_at"])
    assert status(keyed, admin(keyed, "POST", "keys", {"tenant": name})["key"]) == 200


def test_a_new_tenant_has_nothing_of_a_deleted_one_and_its_metrics_go(keyed):
    admin(keyed, "PUT", "tenants/acme", {"keys": ["old"]})
    response = store(keyed, "old")
    admin(keyed, "PUT", "tenants/acme", {"max_concurrency": 9})
    assert reads(keyed, "old", response) and cached_tokens(keyed, "old")
    assert b'tenant="acme"' in keyed.get("/metrics", keyed.admin_headers).body
    assert b"tenant=" not in keyed.get("/metrics").body + keyed.get("/metrics", key("old")).body
    total = keyed.metric("warmroute_prompt_tokens_total")
    admin(keyed, "DELETE", "tenants/acme")
    assert b"acme" not in keyed.get("/metrics", keyed.admin_headers).body
    assert keyed.metric("warmroute_prompt_tokens_total") == total > 0
    admin(keyed, "PUT", "tenants/acme", {"keys": ["new"]})
    assert not reads(keyed, "new", response) and not cached_tokens(keyed, "new")


def test_a_tenant_that_moves_into_the_database_keeps_its_responses(cluster, keyed):
    reload(cluster, keyed, mover=["mover"])
    response = store(keyed, "mover")
    reload(cluster, keyed)
    admin(keyed, "PUT", "tenants/mover", {"keys": ["mover"]})
    assert reads(keyed, "mover", response)


def test_only_a_listed_adapter_is_seen_and_no_alias_answers_for_a_deleted_one(keyed):
    adapter = {"name": "gpt-acme", "path": "/adapters/acme"}
    admin(keyed, "POST", "adapters", adapter)
    admin(keyed, "PUT", "tenants/base", {"keys": ["base"], "models": ["sim"]})
    admin(keyed, "PUT", "tenants/tuned", {"keys": ["tuned"], "models": ["sim", "gpt-a*"]})

    def statuses(secret):
        routes = ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/tokenize")
        answers = [keyed.post(route, CHAT | {"model": "gpt-acme"}, key(secret)) for route in routes]
        return {each.status for each in (*answers, keyed.get("/v1/models/gpt-acme", key(secret)))}

    assert (statuses("base"), statuses("tuned"), statuses("alice")) == ({403}, {200}, {200})
    assert b"acme" not in keyed.get("/v1/models", key("base")).body
    admin(keyed, "DELETE", "adapters", adapter)
    assert statuses("tuned") == statuses("alice") == {404}
    assert keyed.post("/v1/chat/completions", CHAT | {"model": "gpt-5"}, key("base")).status == 200


def test_embeddings_come_from_one_model(cluster):
    (config := cluster.folder / "two.toml").write_text(f"""
        [[models]]
        served_model_name = "down"
        upstream = "http://127.0.0.1:{free_port()}/v1"
        fallback = "sim"
        [[models]]
        served_model_name = "sim"
        [[aliases]]
        name = "either"
        weights = {{ down = 1, sim = 1 }}
    """)
    router = cluster.add_router("--config", config)
    assert router.post("/v1/chat/completions", CHAT | {"model": "down"}).status == 200
    statuses = [
        router.post("/v1/embeddings", {"model": name, "input": "a"}).status for name in ("down", "either")
    ]
    assert statuses[0] in (502, 503) and statuses[1] == 400


def test_only_its_owner_reads_the_database(cluster, keyed):
    assert {stat.S_IMODE(file.stat().st_mode) for file in cluster.folder.glob("keyed.db*")} == {0o600}


def test_a_reload_during_the_imports_does_not_kill_the_router(cluster):
    process = cluster.run("serve", f"--model={cluster.settings.model}", f"--port={free_port()}")
    while "msgspec" not in Path(f"/proc/{process.pid}/maps").read_text():  # among the first imports
        assert process.popen.poll() is None
        time.sleep(0.002)
    process.popen.send_signal(signal.SIGHUP)
    process.wait_until(lambda: "configuration reloaded" in process.output())


def test_a_worker_without_a_key_stays_on_loopback(cluster):
    process = cluster.run("worker", "--engine=sim", "--model=never-loaded", "--host=0.0.0.0")
    assert process.popen.wait(60) == 1 and "--worker-api-key" in process.output()
