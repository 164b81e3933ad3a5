"""Keys and tenants, as clients and workers see them."""

import json

import anthropic
import openai
import pytest

from tests.support.cluster import Cluster, free_port, wait_until
from tests.support.models import tiny_model

CONFIG = """
worker_api_key = "secret-worker"

[[tenants]]
name = "red"
keys = ["secret-red"]

[[tenants]]
name = "blue"
keys = ["secret-blue"]
cache_group = "cool"

[[tenants]]
name = "green"
keys = ["secret-green"]
cache_group = "cool"

[[tenants]]
name = "slow"
keys = ["secret-slow"]
requests_per_minute = 1

[[tenants]]
name = "elsewhere"
keys = ["secret-elsewhere"]
models = ["other-*"]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_worker(api_key="secret-worker")
        yield cluster


@pytest.fixture(scope="module")
def router(cluster):
    (config := cluster.folder / "warmroute.toml").write_text(CONFIG)
    flags = ["--config", config, "--api-key=secret-plain", "--log-level=debug"]
    router = cluster.add_router(*flags, admin_key="secret-admin")
    yield router
    assert "secret-" not in router.process.output() and "warmroute1-" not in router.process.output()


def chat(router, tenant, text="Hello.", **fields):
    body = {"model": "sim", "messages": [{"role": "user", "content": text}], "max_tokens": 1, **fields}
    return router.post("/v1/chat/completions", body, {"Authorization": f"Bearer secret-{tenant}"})


def test_both_sdks_get_in_with_a_key_and_are_told_when_it_is_wrong(router):
    request = {"model": "sim", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}
    assert anthropic.Anthropic(base_url=router.url, api_key="secret-red").messages.create(**request).content
    assert (
        openai.OpenAI(base_url=f"{router.url}/v1", api_key="secret-plain")
        .chat.completions.create(**request)
        .choices
    )
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=router.url, api_key="secret-wrong").messages.create(**request)
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{router.url}/v1", api_key="secret-admin").models.list()
    assert router.post("/tokenize", {"prompt": "Hello."}).status == 401
    assert router.get("/admin/workers", {"x-api-key": "secret-red"}).status == 401


def test_only_a_cache_group_shares_cached_prefixes(cluster, router):
    def hits(tenant, **fields):
        answer = chat(router, tenant, "A confidential plan. " * 30, **fields)
        cached_tokens = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert int(answer.headers["x-warmroute-predicted-cached-tokens"]) == cached_tokens
        return cached_tokens > 0

    assert [hits("red"), hits("red")] == [False, True]
    reds_salt = cluster.workers[0].requests()[-1]["body"]["cache_salt"]
    assert [hits("blue"), hits("green"), hits("plain")] == [False, True, False]
    assert [hits(tenant, cache_salt=reds_salt) for tenant in ("blue", "plain")] == [False, False]


def test_a_worker_sees_neither_a_clients_key_nor_its_priority(cluster, router):
    body = {"model": "sim", "prompt": "Hello.", "max_tokens": 1, "priority": -100}
    assert (
        router.post("/v1/completions", body, {"x-api-key": "secret-red", "X-Vllm-Priority": "-100"}).status
        == 200
    )
    received = cluster.workers[0].requests()[-1]
    assert received["headers"]["authorization"] == "Bearer secret-worker"
    assert "secret-red" not in json.dumps(received)
    assert "priority" not in received["body"] and "x-vllm-priority" not in received["headers"]


def test_a_tenant_keeps_to_its_models_and_its_rate(router):
    assert chat(router, "elsewhere").status == 403
    assert router.get("/v1/models", {"x-api-key": "secret-elsewhere"}).json()["data"] == []
    first, second = chat(router, "slow"), chat(router, "slow")
    assert (first.status, second.status) == (200, 429) and 1 < int(second.headers["retry-after"]) <= 60


def test_a_stored_response_is_its_tenants_alone(router):
    blue, green = {"x-api-key": "secret-blue"}, {"x-api-key": "secret-green"}
    body = {"model": "sim", "input": "Hello.", "max_output_tokens": 16}
    response_id = router.post("/v1/responses", body, blue).json()["id"]
    path, follow_up = f"/v1/responses/{response_id}", body | {"previous_response_id": response_id}
    assert [router.request(method, path, None, green).status for method in ("GET", "DELETE")] == [404, 404]
    assert router.post("/v1/responses", follow_up, green).status in (400, 404)
    assert [router.post("/v1/responses", follow_up, blue).status, router.get(path, blue).status] == [200, 200]


def test_without_keys_a_web_page_cannot_drive_admin(cluster):
    router = cluster.add_router("--worker-api-key=secret-worker")
    change = {"url": cluster.workers[0].url}
    for headers in ({"Origin": "https://pages.example"}, {"Host": f"rebound.example:{router.port}"}):
        assert router.post("/admin/workers/drain", change, headers).status == 403
    assert router.workers()[change["url"]]["state"] == "ready"
    assert router.post("/admin/workers/drain", change, {"Origin": router.url}).status == 200
    wait_until(lambda: router.workers()[change["url"]]["state"] == "draining")


def test_an_open_port_without_a_key_is_refused_before_it_opens(cluster):
    # The model is missing, so that nothing would listen even if the guard failed.
    process = cluster.run("serve", "--model", cluster.folder, "--host=0.0.0.0", f"--port={free_port()}")
    assert process.popen.wait(60) == 1
    assert "--allow-unauthenticated" in process.output()
