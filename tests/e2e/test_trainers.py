"""Token ids in and out, aborts and pauses, as RL trainers use them through the router."""

import base64
import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.support import newest_vllm
from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.rollouts import GENERATE, recipe_flags, rollout, running_count

ADMIN_KEY = "the-admin-key-of-this-test"
PAUSED = "Generation is paused. Please retry after it resumes."


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tiny_model(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as threads:
        yield threads


@pytest.fixture(
    scope="module", params=["sim", pytest.param("0.36", marks=[pytest.mark.vllm, pytest.mark.newest_vllm])]
)
def pair(request, tmp_path_factory):
    """A router and its one worker. What holds for the simulated worker here must hold for vLLM's own."""
    folder = tmp_path_factory.mktemp("model")
    if request.param == "sim":
        with Cluster(tiny_model(folder)) as cluster:
            worker = cluster.add_worker(time_scale=2)
            yield cluster.add_router(), worker
        return
    arguments = newest_vllm.model_arguments(folder, newest_vllm.Layout(step_s=0.01), blocks=600)
    flags = ["--enable-scale-out", "--enable-tokenizer-info-endpoint"]
    with (
        newest_vllm.workers([*arguments, *flags]) as [worker],
        Cluster(arguments[0], served_model_name=None) as cluster,
    ):
        yield cluster.add_router(workers=[worker]), worker


@pytest.fixture
def router(pair):
    yield pair[0]
    pair[1].post("/resume")
    pair[0].wait_for([pair[1]])


@pytest.fixture
def worker(pair):
    return pair[1]


def ids_of(answer):
    assert answer.status == 200, answer.body
    is_stream = answer.body.startswith(b"data:")
    choices = [
        choice for event in (answer.events() if is_stream else [answer.json()]) for choice in event["choices"]
    ]
    return [each for choice in choices for each in choice.get("token_ids") or ()], choices[-1][
        "finish_reason"
    ]


def test_the_reply_is_the_workers_own(router, worker):
    body = rollout(range(20, 200), 8, temperature=0) | {"request_id": "mine"}
    direct, routed = (each.post(GENERATE, body).json() for each in (worker, router))
    assert routed["usage"].pop("prompt_tokens_details")["cached_tokens"] >= 128
    for reply in direct, routed:
        reply.pop("created", None)
        reply["usage"].pop("prompt_tokens_details", None)
    assert routed == direct
    assert routed["request_id"] == "generate-tokens-mine"
    streamed = router.post(GENERATE, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert ids_of(streamed) == (direct["choices"][0]["token_ids"], "length")
    assert streamed.events()[-1]["usage"]["completion_tokens"] == 8


LONG = {"max_tokens": 1500, "ignore_eos": True, "return_token_ids": True}
ASKING_FOR_IDS = {
    "generate": (GENERATE, rollout(range(20, 40), 1500)),
    "completions": ("/v1/completions", {"prompt": [20, 21], **LONG}),
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "go"}], **LONG}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ASKING_FOR_IDS)
def test_an_abort_is_an_answer(router, worker, threads, route, stream):
    path, body = ASKING_FOR_IDS[route]
    before = worker.metric("vllm:generation_tokens_total")
    pending = threads.submit(router.post, path, body | {"stream": stream})
    wait_until(lambda: worker.metric("vllm:generation_tokens_total") > before + 3)
    assert worker.post("/pause?mode=abort").json() == {"status": "paused"}
    ids, reason = ids_of(pending.result())
    assert reason == "abort"
    assert 0 < len(ids) < 1500

    refused = router.post(path, body | {"stream": stream})
    assert (refused.status, refused.json()["error"]["message"]) == (503, PAUSED)
    direct = worker.post(path, body)
    assert direct.json()["error"]["type"] == "ServiceUnavailableError"
    assert (direct.status, direct.json()["error"]["message"]) == (503, PAUSED)
    if (
        route == "generate" and not stream
    ):  # otherwise the router asks for a stream, whose error has another type
        assert refused.json() == direct.json()
    assert router.workers()[worker.url]["state"] == "paused"


@pytest.mark.parametrize("route", ASKING_FOR_IDS)
def test_an_abort_before_the_first_token_is_an_answer(router, worker, threads, route):
    worker.post("/pause?mode=keep")
    pending = threads.submit(router.post, *ASKING_FOR_IDS[route])
    wait_until(lambda: worker.post("/abort_requests", {}).json()["aborted"])
    assert ids_of(pending.result()) == ([], "abort")


def test_render_and_tokenizer_info_are_relayed(router, worker):
    chat = {"messages": [{"role": "user", "content": "go"}], "max_tokens": 3}
    rendered = router.post("/v1/chat/completions/render", chat).json()
    assert rendered["token_ids"] == router.post("/tokenize", chat).json()["tokens"]
    assert len(ids_of(router.post(GENERATE, rendered))[0]) == 3
    assert router.get("/tokenizer_info").json() == worker.get("/tokenizer_info").json()
    assert router.get("/tokenizer_info").json()["eos_token"]
    assert router.post("/finish_session?session_id=a").status == 200


def test_render_keeps_nothing_of_its_requests(cluster):
    cluster.add_worker()
    router = cluster.add_router()

    def memory_after(numbers):
        for number in numbers:
            chat = {"messages": [{"role": "user", "content": "go"}], str(number) + "x" * (2 << 20): None}
            assert router.post("/v1/chat/completions/render", chat).status == 200
        return router.metric("warmroute_process_resident_memory_bytes")

    before = memory_after(range(5))
    assert memory_after(range(5, 45)) - before < 40 << 20  # half of what was sent


def test_a_long_pause_is_not_a_hang(cluster, threads):
    workers = cluster.add_workers(2, time_scale=1)
    # With less, a busy machine would get a worker judged down, or hung before a probe has seen its pause.
    router = cluster.add_router("--stall-timeout-s=0.6", "--probe-interval-s=0.1")
    pending = [threads.submit(router.post, GENERATE, rollout([20 + n] * 30, 300)) for n in range(4)]
    wait_until(lambda: running_count(workers) == 4)
    for worker in workers:
        worker.post("/pause?mode=keep")
    router.wait_for(workers, "paused")
    pending.append(threads.submit(router.post, GENERATE, rollout([30] * 30, 300)))
    time.sleep(13)  # a silent reply is lost after 20 times the stall timeout
    assert {row["state"] for row in router.workers().values()} == {"paused"}
    assert router.get("/ready").status == 200
    for worker in workers:
        worker.post("/resume")
    assert [len(ids_of(each.result())[0]) for each in pending] == [300] * 5
    assert "ejected" not in router.process.output()


def test_a_paused_worker_gets_nothing_while_another_is_ready(cluster):
    workers = cluster.add_workers(2)
    router = cluster.add_router("--probe-interval-s=30")  # so that only a refusal tells of the pause
    body = rollout(range(20, 200), 4)
    home = router.post(GENERATE, body).headers["x-warmroute-worker"]
    paused, other = sorted(workers, key=lambda worker: worker.url != home)
    paused.post("/pause?mode=abort")
    count = paused.request_count()
    assert {router.post(GENERATE, body).headers["x-warmroute-worker"] for _ in range(5)} == {other.url}
    assert paused.request_count() == count + 1


def test_nothing_stays_in_the_queue_of_paused_workers(cluster, threads):
    """vime resumes only when every open request has ended."""
    workers = cluster.add_workers(2, time_scale=5, max_running=2)
    router = cluster.add_router("--max-queue-wait-s=3600")
    pending = [threads.submit(router.post, GENERATE, rollout([20 + n] * 30, 3000)) for n in range(24)]
    wait_until(lambda: router.metric("warmroute_queue_length") == 20)
    for worker in workers:
        worker.post("/pause?mode=abort")
    for answer in (each.result(30) for each in pending):
        assert PAUSED.encode() in answer.body if answer.status == 503 else ids_of(answer)[1] == "abort"


def test_an_abort_is_retried_for_a_client_that_wants_no_ids(cluster, threads):
    workers = cluster.add_workers(2, time_scale=1)
    router = cluster.add_router()
    pending = threads.submit(
        router.post, "/v1/completions", {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
    )
    wait_until(lambda: running_count(workers))
    max(workers, key=lambda worker: worker.open_requests()).post("/abort_requests", {})
    assert pending.result().json()["choices"][0]["finish_reason"] == "length"


def test_rollouts_go_by_prefix_with_only_what_the_trainer_sent(cluster):
    workers = cluster.add_workers(3)
    router = cluster.add_router()
    homes = [
        {
            router.post(GENERATE, rollout([20 + group] * 900 + [n], 2)).headers["x-warmroute-worker"]
            for n in range(4)
        }
        for group in range(3)
    ]
    assert [len(each) for each in homes] == [1, 1, 1]
    body = rollout([20, 21], 2, extra_args={"kv_transfer_params": {"remote_host": "h"}}) | {
        "cache_salt": "v7"
    }
    answer = router.post(GENERATE, body, {"X-Session-ID": "s1"})
    [sent] = [each.requests()[-1] for each in workers if each.url == answer.headers["x-warmroute-worker"]]
    assert sent["body"] == rollout([20, 21], 2, extra_args={}) | {"cache_salt": "v7", "model": "sim"}
    assert sent["headers"]["x-session-id"] == "s1"


def test_tenants_share_neither_prefixes_nor_images(cluster):
    worker = cluster.add_worker()
    router = cluster.add_router("--api-key=first-key", "--api-key=second-key", admin_key=ADMIN_KEY)
    body = rollout([20] * 40, 2) | {"features": {"mm_hashes": {"image": ["abc"]}, "mm_placeholders": {}}}
    assert router.post(GENERATE, body).status == 401
    for key in "first-key", "second-key":
        assert router.post(GENERATE, body, {"Authorization": f"Bearer {key}"}).status == 200
    first, second = (each["body"] for each in worker.requests()[-2:])
    assert first["cache_salt"] != second["cache_salt"]
    assert first["features"]["mm_hashes"] != second["features"]["mm_hashes"]
    assert first["token_ids"] == body["token_ids"]


def test_a_worker_never_gets_a_media_url(cluster):
    class Picture(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "image/png")
            self.end_headers()
            self.wfile.write(b"picture")

    worker = cluster.add_worker()
    with http.server.HTTPServer(("127.0.0.1", 0), Picture) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        body = rollout([20], 2) | {"content_parts": [{"type": "image_url", "url": url, "uuid": "theirs"}]}
        chat = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
        strict, lenient = cluster.add_router(), cluster.add_router("--private-media=127.0.0.1")
        assert strict.post(GENERATE, body).status == 400
        assert b"private" in strict.post("/v1/chat/completions/render", chat).body
        assert lenient.post(GENERATE, body).status == 200
        server.shutdown()
    data = f"data:image/png;base64,{base64.b64encode(b'picture').decode()}"
    assert worker.requests()[-1]["body"]["content_parts"] == [{"type": "image_url", "url": data}]


def test_an_adapter_can_be_used_as_soon_as_the_workers_have_it(cluster):
    worker = cluster.add_worker()
    router = cluster.add_router("--probe-interval-s=30")
    body = rollout([20], 2) | {"model": "step-7"}
    assert router.post(GENERATE, body).status == 404
    assert worker.post("/v1/load_lora_adapter", {"lora_name": "step-7", "lora_path": "/a"}).status == 200
    assert router.post(GENERATE, body).json()["model"] == "step-7"
    chat = {"model": "step-7", "messages": [{"role": "user", "content": "go"}]}
    assert router.post("/v1/chat/completions/render", chat).json()["model"] == "step-7"


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [-1]}, "token_ids[0]"),
        ({"sampling_params": None}, "sampling_params"),
        ({"sampling_params": {"n": 0}}, "sampling_params.n"),
        ({"features": {"mm_hashes": {"image": [1]}}}, "features.mm_hashes[...][0]"),
    ],
)
def test_a_bad_body_is_refused_by_its_field(router, change, param):
    answer = router.post(GENERATE, rollout([20], 2) | change)
    assert (answer.status, answer.json()["error"]["param"]) == (400, param)


def test_workers_are_changed_as_on_vllm_router(cluster):
    first, second = cluster.add_workers(2)
    router = cluster.add_router(workers=[first], admin_key=ADMIN_KEY)
    added = {"url": second.url, "worker_type": "regular"}
    assert {router.get("/workers").status, router.post("/workers", added).status} == {401}
    router.headers = router.admin_headers
    assert router.post("/workers", added).status == 200
    assert router.request("DELETE", f"/workers/{quote(first.url, safe='')}").status == 200
    assert [row["url"] for row in router.get("/workers").json()["workers"]] == [second.url]


def test_a_reply_without_usage_is_counted(cluster):
    cluster.add_worker()
    router = cluster.add_router()
    answer = router.post("/skyrl/v1/generate", rollout([20] * 9, 5), {"x-request-id": "counted"})
    assert (list(answer.json()), len(ids_of(answer)[0])) == (["choices"], 5)
    record = router.get("/admin/requests/counted").json()
    assert (record["prompt_tokens"], record["completion_tokens"]) == (9, 5)


def test_the_recipe_runs_as_written(cluster):
    """tests/test_docs.py runs its `curl`, and parses its commands."""
    cluster.add_worker()
    assert len(ids_of(cluster.add_router(*recipe_flags()).post(GENERATE, rollout([20], 5)))[0]) == 5
