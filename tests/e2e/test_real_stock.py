"""A real vLLM that was started by hand: no add-on, no KV events and no parsers."""

import json

import pytest

from tests.support.real import REAL_MODEL, SMALL_CACHE, running, vllm_command

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

CHAT = "/v1/chat/completions"
STORY = {
    "model": REAL_MODEL,
    "messages": [{"role": "user", "content": "Tell me a long story about a lighthouse."}],
    "temperature": 0,
    "max_tokens": 48,
}
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


@pytest.fixture(scope="module")
def stock():
    command = [vllm_command(), "serve", REAL_MODEL, "--host=127.0.0.1", "--dtype=float32", "--enforce-eager"]
    command += [*SMALL_CACHE, "--kv-cache-memory-bytes=1G"]
    with running(lambda port: [*command, f"--port={port}"], 1, QUIET) as [server]:
        yield server


def test_probes_verify_it_and_the_operator_hears_what_it_lacks(real_cluster, stock):
    assert stock.get("/warmroute/info").status == 404
    router = real_cluster.add_router(workers=[stock])
    warnings = " ".join(router.workers()[stock.url]["warnings"])
    assert all(lack in warnings for lack in ("add-on", "KV events", "tool parser", "cached tokens"))
    first, second = (router.post(CHAT, STORY | {"max_tokens": 2}) for _ in range(2))
    assert first.headers["x-warmroute-prompt-mode"] == "ids"
    assert int(second.headers["x-warmroute-predicted-cached-tokens"]) > 0


def test_probes_refuse_it_for_a_router_with_another_template(real_cluster, stock):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    router = real_cluster.add_router(workers=[stock], render={"chat_template": template}, wait=False)
    router.wait_for([stock], "mismatch")
    assert "--chat-template" in router.workers()[stock.url]["reason"]
    assert router.post(CHAT, STORY).status == 503


def test_killing_it_in_mid_stream_leaves_one_coherent_answer(real_cluster, real_workers, stock):
    """Last, since it ends the worker."""
    spare = real_workers[0]
    unbroken = spare.post(CHAT, STORY).json()
    # With several tokens to an event, the dying worker also holds some that the client never gets.
    router = real_cluster.add_router(workers=[stock, spare])
    assert router.post("/admin/workers/drain", {"url": spare.url}).status == 200
    body = STORY | {"stream": True, "stream_interval": 4, "stream_options": {"include_usage": True}}
    with router.open("POST", CHAT, body) as response:
        assert response.headers["x-warmroute-worker"] == stock.url
        assert router.post("/admin/workers/undrain", {"url": spare.url}).status == 200
        lines = [response.readline() for _ in range(10)]
        stock.process.kill()
        lines += response.readlines()
    *chunks, last = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert router.metric("warmroute_continuations_total") == 1
    assert (
        "".join(each["delta"].get("content") or "" for each in choices)
        == unbroken["choices"][0]["message"]["content"]
    )
    assert [each["finish_reason"] for each in choices if each["finish_reason"]] == ["length"]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert [last["usage"][key] for key in ("prompt_tokens", "completion_tokens")] == [
        unbroken["usage"]["prompt_tokens"],
        48,
    ]
