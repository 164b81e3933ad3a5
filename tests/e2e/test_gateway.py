"""What the gateway adds around a request, seen from both sides: by the client, and by the worker."""

import gzip
import json
import socket

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model

CHAT = "/v1/chat/completions"
CONTEXT_TOKENS = 4096


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_workers(2, context_tokens=CONTEXT_TOKENS, adapters=["blue"])
        yield cluster


@pytest.fixture(scope="module")
def router(cluster):
    return cluster.add_router("--alias=claude-*", "--max-body-mib=1", "--client-timeout-s=1")


def chat(content="hi", **fields):
    return {"model": "sim", "messages": [{"role": "user", "content": content}], "max_tokens": 4, **fields}


def seen_by_worker(cluster, answer):
    assert answer.status == 200, answer.body
    (worker,) = [worker for worker in cluster.workers if worker.url == answer.headers["x-warmroute-worker"]]
    return worker.requests()[-1]


def cached_tokens(answer):
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def log_line(router, request_id):
    def find():
        lines = [json.loads(line) for line in router.process.output().splitlines() if request_id in line]
        return lines and lines[0]

    return wait_until(find)


def test_a_reply_says_that_its_worker_is_simulated(router):
    assert "simulated" in router.post(CHAT, chat()).json()["system_fingerprint"]
    stream = router.post(CHAT, chat(stream=True, stream_options={"include_usage": True}))
    assert b"simulated" in stream.body.split(b"data: ")[-2]


def test_the_worker_gets_our_ids_and_none_of_the_clients(cluster, router):
    forged = {"kv_transfer_params": {"prompt_token_ids": [5]}, "vllm_xargs": {"kv_cache_report_mode": "full"}}
    answer = router.post(CHAT, chat(next_year={"a": 1}, stop_token_ids=[7], **forged))
    sent = seen_by_worker(cluster, answer)
    ids = router.post("/tokenize", chat()).json()["tokens"]
    assert sent["body"]["kv_transfer_params"] == {"prompt_token_ids": ids}
    assert "kv_cache_report_mode" not in json.dumps(sent)
    assert (sent["body"]["next_year"], sent["body"]["stream"]) == ({"a": 1}, True)
    assert {2, 7} <= set(sent["body"]["stop_token_ids"])
    assert sent["headers"]["x-warmroute-render-version"] == answer.headers["x-warmroute-render-version"]
    assert (answer.headers["x-warmroute-prompt-mode"], answer.json()["usage"]["prompt_tokens"]) == (
        "ids",
        len(ids),
    )


def test_ignore_eos_leaves_the_stop_ids_out(cluster, router):
    assert "stop_token_ids" not in seen_by_worker(cluster, router.post(CHAT, chat(ignore_eos=True)))["body"]


def test_conversations_spread_then_stay_and_every_prediction_is_right(router):
    system = {"role": "system", "content": "Shared rules for everyone. " * 40}
    histories = [[system] for _ in range(6)]
    homes = [set() for _ in histories]
    for turn in range(3):
        for number, history in enumerate(histories):
            history.append({"role": "user", "content": f"{number} asks thing {turn}. " * 20})
            answer = router.post(CHAT, chat(messages=history))
            history.append(
                {"role": "assistant", "content": answer.json()["choices"][0]["message"]["content"]}
            )
            homes[number].add(answer.headers["x-warmroute-worker"])
            assert int(answer.headers["x-warmroute-predicted-cached-tokens"]) == cached_tokens(answer)
    assert [len(home) for home in homes] == [1] * 6
    assert len(set.union(*homes)) == 2


def test_salts_and_adapters_have_caches_of_their_own(router):
    variants = [{}, {"model": "blue"}, {"cache_salt": "blue"}, {"cache_salt": "red"}]
    first, second = ([router.post(CHAT, chat("salted " * 60, **each)) for each in variants] for _ in range(2))
    assert [cached_tokens(answer) for answer in first[1:]] == [0, 0, 0]
    assert all(cached_tokens(answer) > 60 for answer in second)


def test_a_list_of_prompts_is_one_reply(router):
    prompts = [f"prompt {number}" for number in range(40)]
    ask = {"model": "sim", "max_tokens": 3, "n": 2}
    together = router.post("/v1/completions", ask | {"prompt": prompts}).json()
    alone = [router.post("/v1/completions", ask | {"prompt": prompt}).json() for prompt in prompts]
    assert [choice["index"] for choice in together["choices"]] == list(range(80))
    assert [choice["text"] for choice in together["choices"]] == [
        c["text"] for one in alone for c in one["choices"]
    ]
    assert together["usage"]["prompt_tokens"] == sum(one["usage"]["prompt_tokens"] for one in alone)


def test_max_tokens_is_clamped_to_the_room_left(cluster, router):
    answer = router.post("/v1/completions", {"prompt": [9] * (CONTEXT_TOKENS - 3), "max_tokens": 32000})
    assert seen_by_worker(cluster, answer)["body"]["max_tokens"] == 3


def test_truncating_to_what_fits_goes_by_the_workers_context(router):
    answer = router.post(CHAT, chat("long " * CONTEXT_TOKENS, truncate_prompt_tokens=-1))
    assert answer.json()["usage"]["prompt_tokens"] == CONTEXT_TOKENS - 1


def test_an_alias_is_answered_in_its_own_name(cluster, router):
    answer = router.post(CHAT, chat(model="claude-next", stream=True))
    assert {event["model"] for event in answer.events()} == {"claude-next"}
    assert seen_by_worker(cluster, answer)["body"]["model"] == "sim"
    assert [entry["id"] for entry in router.get("/v1/models").json()["data"]] == ["sim", "blue"]


def test_detokenize_undoes_tokenize(router):
    tokens = router.post("/tokenize", {"prompt": "naïve 🧪"}).json()["tokens"]
    assert router.post("/detokenize", {"tokens": tokens}).json() == {"prompt": "naïve 🧪"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (CHAT, b"{", {}, 400, "JSON"),
        (CHAT, chat(messages="hi"), {}, 400, "messages"),
        (CHAT, chat(messages=[{"role": "wizard", "content": "hi"}]), {}, 400, "wizard"),
        (CHAT, chat(model="other"), {}, 404, "other"),
        (CHAT, chat(logit_bias={"999999": 1}), {}, 400, "999999"),
        (CHAT, chat("long " * CONTEXT_TOKENS), {}, 400, "maximum context length is 4096"),
        ("/v1/completions", {"prompt": [1, 999999]}, {}, 400, "999999"),
        ("/v1/completions", {"prompt": [9] * CONTEXT_TOKENS}, {}, 400, "no room"),
        ("/detokenize", {"tokens": [999999]}, {}, 400, "999999"),
        (CHAT, chat("x" * (1 << 20)), {}, 413, "1 MiB"),
        (CHAT, gzip.compress(b" " * (64 << 20)), {"content-encoding": "gzip"}, 413, "1 MiB"),
        (CHAT, b"not gzip", {"content-encoding": "gzip"}, 400, "content-encoding"),
        ("/v1/nothing", {}, {}, 404, "/v1/nothing"),
        ("/v1/models", {}, {}, 405, "GET"),
    ],
    ids=range(14),
)
def test_bad_input_is_refused_before_any_worker_is_touched(
    cluster, router, path, body, headers, status, cause
):
    before = [worker.request_count() for worker in cluster.workers]
    answer = router.post(path, body, headers)
    assert (answer.status, cause in answer.json()["error"]["message"]) == (status, True), answer.body
    assert [worker.request_count() for worker in cluster.workers] == before
    assert router.metric("warmroute_open_body_bytes") == 0


def test_a_compressed_body_is_read(router):
    assert (
        router.post(CHAT, gzip.compress(json.dumps(chat()).encode()), {"content-encoding": "gzip"}).status
        == 200
    )


def test_a_sender_that_stalls_is_sent_away(router):
    with socket.create_connection(("127.0.0.1", router.port)) as client:
        client.sendall(
            b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\nexpect: 100-continue\r\n\r\n{"
        )
        reader = client.makefile("rb")
        assert reader.readline() + reader.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert reader.readline().startswith(b"HTTP/1.1 408")


def test_an_http_1_0_client_gets_a_stream_without_chunk_marks(router):
    body = json.dumps(chat(stream=True)).encode()
    with socket.create_connection(("127.0.0.1", router.port)) as client:
        client.sendall(b"POST %b HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body))
        events = client.makefile("rb").read().partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert events[-2:] == [b"data: [DONE]", b""]
    assert all(event.startswith(b"data: {") for event in events[:-2])


def test_a_request_leaves_a_line_and_a_record_without_its_secrets(cluster, router):
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    headers = {"x-request-id": "mine-1", "authorization": "Bearer secret-key", "traceparent": parent}
    answer = router.post(CHAT, chat("secret prompt", cache_salt="secret-salt"), headers)
    sent = seen_by_worker(cluster, answer)["headers"]
    assert (answer.headers["x-request-id"], sent["traceparent"], sent.get("authorization")) == (
        "mine-1",
        parent,
        None,
    )
    line, record = log_line(router, "mine-1"), router.get("/admin/requests/mine-1").json()
    assert (line["status"], line["worker"]) == (200, answer.headers["x-warmroute-worker"])
    assert {cost["worker"] for cost in record["costs"]} == {worker.url for worker in cluster.workers}
    shown = [router.process.output(), json.dumps(record), str(router.get("/metrics").body)]
    assert "secret" not in "".join(shown)


def test_a_miss_is_explained_with_the_message_that_changed(router):
    said = [f"Remark {number} of a long talk. " * 10 for number in range(7)]

    def ask(count, request_id):
        messages = [{"role": ("user", "assistant")[n % 2], "content": said[n]} for n in range(count)]
        router.post(CHAT, chat(messages=messages), {"x-request-id": request_id})
        return router.get(f"/admin/requests/{request_id}").json()

    assert set(ask(5, "first")["missed_tokens"]) == {"new"}
    said[2] = "Edited. " + said[2]
    edited = ask(7, "edited")
    assert (edited["diverged_at_message"], set(edited["missed_tokens"])) == (2, {"changed", "new"})
    assert sum(edited["missed_tokens"].values()) == edited["prompt_tokens"] - edited["cached_tokens"]
    assert (
        router.metric("warmroute_missed_tokens_total", cause="changed") == edited["missed_tokens"]["changed"]
    )


def test_a_request_id_that_is_not_plain_is_replaced(router):
    assert router.post(CHAT, chat(), {"x-request-id": '"><script>'}).headers["x-request-id"].isalnum()


def test_it_starts_with_its_workers_down(cluster):
    with Cluster(cluster.settings.model) as own:
        worker = own.add_worker()
        worker.kill()
        router = own.add_router(wait=False)
        assert [router.get(path).status for path in ("/health", "/v1/models", "/ready")] == [200, 200, 503]
        refusal = router.post(CHAT, chat())
        assert (refusal.status, 1 <= int(refusal.headers["retry-after"]) <= 60) == (503, True)
        worker.restart()
        wait_until(lambda: router.get("/ready").status == 200)
        assert router.post(CHAT, chat()).status == 200
