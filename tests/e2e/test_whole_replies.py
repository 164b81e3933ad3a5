"""Every token reaches the client: past a parser that swallows it, and when events gather several."""

import contextlib
import json
from http.client import HTTPConnection

import pytest

from tests.support.cluster import Reply, ToolCall, wait_until
from tests.support.dialects import DIALECTS, hear, question

PARSED = ("chat", "messages", "responses")
JSON = '{"city": "Oslo", "rain": true}'


@pytest.fixture(scope="module")
def router(cluster):
    return cluster.add_router()


@pytest.fixture
def worker(cluster):
    yield cluster.workers[0]
    cluster.workers[0].script()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", PARSED)
def test_a_swallowed_reply_is_recovered(router, worker, dialect, stream):
    worker.script(Reply(text=JSON, swallowed="stream", repeat=True))
    answer = router.post(*question(dialect, "Weather?", stream=stream))
    heard = hear(dialect, answer.body)
    assert (heard.text, heard.endings) == (JSON, ["finished"])
    record = router.get(f"/admin/requests/{answer.headers['x-request-id']}").json()
    assert record["repairs"] == {"swallowed_reply": 1} and record["completion_tokens"] == heard.usage[1]


def test_a_swallowed_call_is_recovered(router, worker):
    worker.script(
        Reply(tool_calls=[ToolCall("read", {"n": n}) for n in (1, 2)], swallowed="stream", repeat=True)
    )
    answer = router.post(
        *question(
            "messages", "Read.", stream=False, tools=[{"name": "read", "input_schema": {"type": "object"}}]
        )
    )
    assert [block["input"] for block in answer.json()["content"]] == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", PARSED)
def test_a_reply_that_stays_swallowed_is_an_error(router, worker, dialect, stream):
    worker.script(Reply(text=JSON, swallowed="always", repeat=True))
    answer = router.post(*question(dialect, "Weather?", stream=stream))
    assert answer.status == 502 and b"--tool-call-parser" in answer.body


@pytest.mark.parametrize(("text", "options"), [("", {}), ("STOP here", {"stop": ["STOP here"]})])
def test_a_reply_that_is_truly_empty_is_asked_for_once(router, worker, text, options):
    worker.script(Reply(text=text, repeat=True))
    count = worker.request_count()
    answer = router.post(*question("chat", "Weather?", stream=False, **options))
    assert answer.json()["choices"][0]["message"]["content"] == "" and worker.request_count() == count + 1


def interval_sent(router, worker, **options):
    assert router.post(*question("chat", "Go.", stream=True, ignore_eos=True, **options)).status == 200
    return worker.requests()[-1]["body"].get("stream_interval", 1)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_gathered_tokens_give_the_same_reply_in_fewer_events(cluster, worker, dialect):
    router, asked = (
        cluster.add_router("--stream-interval-ms=1000"),
        question(dialect, "Go.", stream=True, ignore_eos=True),
    )
    untimed, timed = router.post(*asked), router.post(*asked)
    assert hear(dialect, timed.body) == hear(dialect, untimed.body)
    assert len(timed.events()) < len(untimed.events()) / 3


def test_a_client_chooses_its_own_interval_and_an_operator_can_have_none(cluster, worker):
    gathering, off = (cluster.add_router(f"--stream-interval-ms={each}") for each in (1000, 0))
    assert [interval_sent(gathering, worker) for _ in range(2)] == [1, 8]
    assert [interval_sent(gathering, worker, stream_interval=own) for own in (1, 3)] == [1, 3]
    assert [interval_sent(off, worker) for _ in range(2)] == [1, 1]


def test_a_hang_up_is_charged_for_tokens_and_not_for_events(cluster):
    worker = cluster.add_worker(time_scale=1)
    router = cluster.add_router(workers=[worker])
    asked = question("chat", "Go.", stream=True, max_tokens=50_000, ignore_eos=True, stream_interval=8)
    with router.open("POST", *asked, {"x-request-id": "gone"}) as response:
        for _ in range(2 * 12):  # the role, one token, and ten events of eight
            response.readline()
    record = wait_until(lambda: (got := router.get("/admin/requests/gone")).status == 200 and got.json())
    assert 81 <= record["completion_tokens"] <= worker.metric("vllm:generation_tokens_total") + 1
    assert record["charged_prompt_tokens"] == record["prompt_tokens"] > 0


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_reply_that_nobody_streams_is_the_same_in_long_events(cluster, worker, dialect):
    router, intervals, heard = cluster.add_router(workers=[worker]), [], []
    for _ in range(2):
        answer = router.post(*question(dialect, "Go.", stream=False, max_tokens=300, ignore_eos=True))
        heard.append(hear(dialect, answer.body))
        intervals.append(worker.requests()[-1]["body"].get("stream_interval", 1))
    assert heard[0] == heard[1] and intervals == [1, 128]


def test_long_events_neither_look_like_a_stall_nor_falsify_a_hang_ups_charge(cluster):
    worker = cluster.add_worker(time_scale=3)
    router = cluster.add_router("--stall-timeout-s=6", workers=[worker])

    def asked(max_tokens):
        return question("chat", "Go.", stream=False, max_tokens=max_tokens, ignore_eos=True, n=8)

    assert [router.post(*asked(count)).status for count in (20, 100)] == [200, 200]
    interval = worker.requests()[-1]["body"]["stream_interval"]
    assert 1 < interval <= 30 and router.metric("warmroute_worker_failures_total") == 0
    before = worker.metric("vllm:generation_tokens_total")
    path, body = asked(50_000)
    with contextlib.closing(HTTPConnection("127.0.0.1", router.port)) as connection:
        connection.request("POST", path, json.dumps(body), {"x-request-id": "left"})
        wait_until(lambda: worker.metric("vllm:generation_tokens_total") - before > 8 * 2.5 * interval)
    record = wait_until(lambda: (got := router.get("/admin/requests/left")).status == 200 and got.json())
    wait_until(lambda: not worker.open_requests())
    made = worker.metric("vllm:generation_tokens_total") - before
    assert abs(record["completion_tokens"] - made) <= 8 * interval
