"""Falling back after a hang, a slow first token or a long queue, on a stream that is already open."""

import contextlib
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.e2e.test_responses import events_until, open_socket, send
from tests.support.cluster import Cluster, Reply, Server, free_port, wait_until
from tests.support.delay import delaying
from tests.support.dialects import DIALECTS, hear, question
from tests.support.models import tiny_model
from tests.support.sdks import anthropic_client, openai_client
from tests.support.strict import check_message_events, check_response_events
from tests.support.upstream import USAGE, chunk, endpoint, refusal
from tests.support.upstream import stream as stream_of

MODEL = "x-warmroute-model"
CONFIG = """
admin_key = "root"
api_key = ["unused"]
keep_alive_interval_s = 0.1
probe_interval_s = 0.1
database = "{database}"

[[models]]
model = "{model}"
served_model_name = "sim"
worker = ["{worker}"]
fallback = ["spare"]
{limit}

[[models]]
served_model_name = "spare"
upstream = ["{spare}"]
upstream_model = "sim"

[[models]]
served_model_name = "slow"
upstream = ["{slow}"]
first_token_timeout_s = 0.5
fallback = ["spare"]

[[models]]
served_model_name = "slow-endpoints"
upstream = ["{slow}/a", "{slow}/b", "{slow}/c"]
first_token_timeout_s = 0.3
"""
TWO_UPSTREAMS = """
admin_key = "root"
api_key = ["unused"]
database = "{database}"

[[models]]
served_model_name = "rash"
upstream = ["{rash}"]
price = {{ output = 1e6 }}
fallback = ["spare"]

[[models]]
served_model_name = "spare"
upstream = ["{spare}"]
price = {{ output = 1e7 }}
"""
_numbers = itertools.count()


class _Stalling(BaseHTTPRequestHandler):
    """Sends its server's `opening`, then a second of comments and empty events, and then the reply's end."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        with contextlib.suppress(OSError):
            for delta in (self.server.opening, *[{}] * 20):
                self.wfile.write(f": waiting\n\ndata: {json.dumps(chunk(delta))}\n\n".encode())
                time.sleep(0.05)
            self.wfile.write(f"data: {json.dumps(chunk({'content': 'late'}, 'stop'))}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def slow():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Stalling) as server:
        server.url, server.opening = f"http://127.0.0.1:{server.server_port}/v1", {"role": "assistant"}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_worker().script(Reply(text="Hello", repeat=True))
        yield cluster


@pytest.fixture(scope="module")
def start(cluster, slow):
    @contextlib.contextmanager
    def start(worker, limit="", spare=f"{cluster.workers[0].url}/v1", wait=True):
        file = cluster.folder / f"{next(_numbers)}.toml"
        places = {"model": cluster.settings.model, "database": file.with_suffix(".db")}
        file.write_text(CONFIG.format(worker=worker.url, limit=limit, spare=spare, slow=slow.url, **places))
        router = cluster.serve("--config", file, admin_key="root")
        router.headers["Authorization"] = "Bearer unused"
        router.process.wait_until(lambda: router.get("/ready" if wait else "/health").status == 200)
        yield router
        router.kill()

    return start


@pytest.fixture(scope="module")
def router(cluster, start):
    """Its worker stands still, and is left before the router would judge it hung."""
    worker = cluster.add_worker()
    with start(worker, "fallback_after_s = 0.3\nstall_timeout_s = 600") as router:
        wait_until(lambda: ask(router).headers[MODEL] == "sim")  # a first reply may take over 0.3 s
        worker.faults(hang=True)
        yield router


@pytest.fixture(autouse=True)
def forget_time_outs(router):
    assert router.post("/admin/reload", {}, router.admin_headers).status == 200


def ask(router, dialect="chat", text="Hi", **options):
    return router.post(*question(dialect, text, **{"stream": False, **options}))


def record_of(router, answer):
    return router.get(f"/admin/requests/{answer.headers['x-request-id']}", router.admin_headers).json()


@pytest.mark.parametrize("model", ["sim", "slow"])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_fallback_answers_on_the_stream_that_is_open(router, dialect, stream, model):
    answer = ask(router, dialect, stream=stream, model=model)
    heard = hear(dialect, answer.body)
    assert (heard.text, heard.endings) == ("Hello", ["finished"])
    assert answer.headers[MODEL] == (model if stream else "spare")  # so the stream had opened
    record = record_of(router, answer)
    assert (record["model"], [each["model"] for each in record["fallbacks"]]) == ("spare", [model])
    if stream and dialect == "responses":
        assert check_response_events(answer.events())["model"] == "spare"
    elif stream and dialect == "messages":
        check_message_events(answer.events())
    elif stream:
        assert {event["model"] for event in answer.events()} == {"spare"}


def test_the_sdks_read_one_reply_which_is_stored_and_billed_as_the_fallbacks(router):
    with anthropic_client(router).messages.stream(
        model="slow", max_tokens=9, messages=[{"role": "user", "content": "Hi"}]
    ) as messages:
        assert messages.get_final_text() == "Hello"
    client = openai_client(router).responses
    with client.stream(model="slow", input="Hi") as events:
        created = next(iter(events)).response
        final = events.get_final_response()
    assert (final.id, final.model, final.output_text) == (created.id, "spare", "Hello")
    assert client.retrieve(created.id).model == "spare"
    usage = router.get("/admin/usage?group_by=model", router.admin_headers).body
    assert b'"spare"' in usage and b'"slow"' not in usage


@pytest.mark.parametrize("stream", [False, True])
def test_a_forbidden_call_falls_back_and_is_billed(cluster, stream):
    call = {"index": 0, "id": "c1", "function": {"name": "erase", "arguments": "{}"}}
    events = chunk({"role": "assistant"}), chunk({"tool_calls": [call]}), chunk({}, "tool_calls", usage=USAGE)
    with endpoint() as rash, endpoint() as spare:
        rash.reset(stream_of(*events, "[DONE]"))
        file = cluster.folder / f"{next(_numbers)}.toml"
        file.write_text(TWO_UPSTREAMS.format(database=f"{file}.db", rash=rash.url, spare=spare.url))
        router = cluster.serve("--config", file, admin_key="root")
        router.headers["Authorization"] = "Bearer unused"
        router.process.wait_until(lambda: router.get("/ready").status == 200)
        for dialect in ("chat", "messages", "responses"):
            path, body = question(dialect, "Hi", stream=stream)
            answer = router.post(path, body | {"model": "rash"})
            assert (answer.status, answer.headers[MODEL], b"erase" in answer.body) == (200, "spare", False)
            assert hear(dialect, answer.body).text == "Hello"
        spare.reset(refusal(503, "Down."))
        assert router.post(path, body | {"model": "rash"}).status == 502

        def billed():
            rows = router.get("/admin/usage?group_by=model", router.admin_headers).json()
            return {row["model"]: (row["completion_tokens"], row["cost"]) for row in rows}

        wait_until(lambda: billed() == {"rash": (8, 8.0), "spare": (6, 60.0)})
        router.kill()


def test_a_websocket_falls_back_and_remembers_the_id_that_it_gave_first(router):
    with open_socket(router) as socket:
        previous_id = None
        for _ in range(2):
            send(socket, input="Hi", previous_response_id=previous_id)
            events = events_until(socket)
            previous_id = events[0]["response"]["id"]
            assert [events[0]["response"]["model"], check_response_events(events)["model"]] == [
                "sim",
                "spare",
            ]
            assert events[-1]["response"]["id"] == previous_id


def test_a_hung_worker_needs_no_setting(cluster, start):
    worker = cluster.add_worker()
    with start(worker, "stall_timeout_s = 1") as router:
        worker.faults(hang=True)
        answer = ask(router, "messages", stream=True)
        assert (answer.headers[MODEL], hear("messages", answer.body).text) == ("sim", "Hello")


def test_every_slow_endpoint_is_tried_and_then_the_stream_ends_in_one_error(router):
    answer = ask(router, "responses", stream=True, model="slow-endpoints")
    assert check_response_events(answer.events())["error"]["message"].count("sent no token in 0.3 s") == 3


def test_an_upstream_that_hangs_is_asked_last(cluster, start, slow, monkeypatch):
    with endpoint() as spare, start(cluster.workers[0], spare=spare.url) as router:
        records = [record_of(router, ask(router, model="slow")) for _ in range(3)]
        assert [(each["model"], len(each["failures"])) for each in records] == [
            ("spare", 1),
            ("spare", 1),
            ("spare", 0),
        ]
        monkeypatch.setattr(slow, "opening", {"reasoning_content": "Hm."})
        spare.replies.append(refusal(500, "Down."))
        assert [ask(router, model="slow").headers[MODEL] for _ in range(2)] == ["slow", "slow"]


def test_reasoning_is_a_first_token(router, slow, monkeypatch):
    monkeypatch.setattr(slow, "opening", {"reasoning_content": "Hm."})
    assert hear("chat", ask(router, stream=True, model="slow").body).text == "late"


@contextlib.contextmanager
def filling(router, count):
    """Long requests, which cannot fall back since they are token ids."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            asked = question(
                "completions", [300 + next(_numbers)], stream=True, max_tokens=4000, ignore_eos=True
            )
            stack.enter_context(router.open("POST", *asked))
        yield


@pytest.mark.parametrize("queue", ["", "max_queue_wait_s = 0.2"], ids=["the router's", "the worker's"])
def test_a_long_queue_is_left(cluster, start, queue):
    worker = cluster.add_worker(max_running=1, time_scale=1)
    with start(worker, f"fallback_after_s = 1\n{queue}") as router:
        with filling(router, 1):
            answer = ask(router)
            assert (answer.headers[MODEL], hear("chat", answer.body).text) == ("spare", "Hello")
        wait_until(lambda: not worker.open_requests())
        assert ask(router, max_tokens=2).headers[MODEL] == "sim"


def test_a_request_that_is_expected_to_wait_too_long_does_not_wait(cluster, start):
    worker = cluster.add_worker(max_running=1, time_scale=1)
    with start(worker, "fallback_after_s = 10") as router:
        ask(router, max_tokens=300, ignore_eos=True)  # which shows it how long a reply takes
        with filling(router, 16):
            started_s = time.monotonic()
            assert ask(router).headers[MODEL] == "spare" and time.monotonic() - started_s < 8


def test_computing_a_long_prompt_is_not_waiting(cluster, start):
    with start(cluster.add_worker(time_scale=5), "fallback_after_s = 0.3") as router:
        for _ in range(2):  # before the worker's speed is learnt, and after
            answer = ask(router, text=f"{next(_numbers)} " + "tell me more " * 2000, max_tokens=1)
            assert answer.headers[MODEL] == "sim" and record_of(router, answer)["first_token_s"] > 0.3


def test_a_request_waits_after_all_if_no_fallback_answers(cluster, start):
    worker = cluster.add_worker()
    with endpoint() as spare, start(worker, "fallback_after_s = 0.2", spare.url) as router:
        spare.reset(refusal(500, "down"))
        worker.faults(hang=True)
        with router.open("POST", *question("chat", "Hi", stream=True)) as response:
            wait_until(lambda: spare.requests)
            worker.faults()
            assert hear("chat", response.read()).endings == ["finished"]


def test_a_router_that_has_just_started_is_not_ready_and_does_not_overflow(cluster, start):
    with delaying(cluster.add_worker().url, b"/v1/models") as worker:
        worker.passes.clear()
        with start(worker, "fallback_after_s = 0.1", wait=False) as router:
            text = "tell me more " * 500  # its prefill may take seconds, so only the start could overflow it
            with router.open("POST", *question("chat", text, stream=True)) as response:
                assert router.get("/ready").status == 503
                worker.passes.set()
                body = response.read()
            assert b'"spare"' not in body and hear("chat", body).endings == ["finished"]
            assert router.get("/ready").status == 200


def test_a_router_whose_workers_are_down_is_ready_to_overflow(start):
    started_s = time.monotonic()
    with start(Server(f"http://127.0.0.1:{free_port()}")) as router:
        assert ask(router).headers[MODEL] == "spare" and time.monotonic() - started_s < 25
