"""Workers fail in each way that vLLM is known to, and clients get the unbroken reply or a clear error."""

import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, Reply, ToolCall, wait_until
from tests.support.dialects import DIALECTS, hear, question
from tests.support.models import tiny_model

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
THINKING = {
    "chat": {"reasoning_effort": "high"},
    "messages": {"thinking": {"type": "adaptive"}},
    "responses": {"reasoning": {"effort": "high"}},
}
_numbers = itertools.count()


class Site:
    def __init__(self, cluster):
        self.workers = cluster.add_workers(3)
        self.router = cluster.add_router("--probe-interval-s=0.05", "--stall-timeout-s=1.5")

    def heal(self):
        for worker in self.workers:
            worker.faults()
            worker.script()
        self.router.wait_for(self.workers)

    def warm(self, dialect, **options):
        """A request, its unbroken reply, and the worker whose cache will draw it again."""
        asked = question(dialect, f"{next(_numbers)} " + "tell me more " * 700, **options)
        answer = self.router.post(*asked)
        assert answer.status == 200, answer.body
        [worker] = [worker for worker in self.workers if worker.url == answer.headers["x-warmroute-worker"]]
        return asked, hear(dialect, answer.body), worker

    def failed_on(self, answer):
        path = f"/admin/requests/{answer.headers['x-request-id']}"
        record = wait_until(lambda: self.router.get(path).json().get("id") and self.router.get(path).json())
        return [failure["worker"] for failure in record["failures"]]

    def is_idle(self):
        gauges = ("warmroute_worker_inflight", "warmroute_queue_length", "warmroute_open_body_bytes")
        rows = self.router.workers().values()
        return not any([*map(self.router.metric, gauges), *(row["inflight"] for row in rows)]) and not any(
            worker.open_requests() for worker in self.workers
        )


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield Site(cluster)


@pytest.fixture
def site(running_site):
    running_site.heal()
    yield running_site
    running_site.heal()
    wait_until(running_site.is_idle)
    assert "Traceback" not in running_site.router.process.output()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "faults",
    [{"status": 500}, {"status": 503}, {"status": 404}, {"only_done": True}, {"die_after_tokens": 0},
     {"die_after_tokens": 0, "death": "error"}],
    ids=str,
)  # fmt: skip
def test_a_failure_before_output_is_retried_elsewhere(site, faults, stream):
    asked, unbroken, worker = site.warm("chat", stream=stream)
    worker.faults(**faults)
    answer = site.router.post(*asked)
    assert (hear("chat", answer.body), site.failed_on(answer)) == (unbroken, [worker.url])
    assert answer.headers["x-warmroute-worker"] != worker.url


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("death", ["reset", "error", "eof"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_broken_reply_equals_the_unbroken_one(site, dialect, death, stream):
    asked, unbroken, worker = site.warm(dialect, stream=stream)
    worker.faults(die_after_tokens=9, death=death)
    answer = site.router.post(*asked)
    assert (hear(dialect, answer.body), site.failed_on(answer)) == (unbroken, [worker.url])
    assert unbroken.endings == ["finished"] and unbroken.usage[1] > 60


@pytest.mark.parametrize("tokens", [1, 19])
def test_a_continued_stream_keeps_to_max_tokens(site, tokens):
    asked, unbroken, worker = site.warm("chat", stream=True, max_tokens=20)
    worker.faults(die_after_tokens=tokens)
    answer = site.router.post(*asked)
    assert (hear("chat", answer.body), site.failed_on(answer)) == (unbroken, [worker.url])
    assert unbroken.usage[1] == 20


@pytest.mark.parametrize("tokens", [8, 30], ids=["in the reasoning", "in the answer"])
@pytest.mark.parametrize("dialect", THINKING)
def test_reasoning_is_continued_in_its_own_channel(site, dialect, tokens):
    asked, unbroken, worker = site.warm(dialect, stream=True, **THINKING[dialect])
    worker.faults(die_after_tokens=tokens)
    answer = site.router.post(*asked)
    assert (hear(dialect, answer.body), site.failed_on(answer)) == (unbroken, [worker.url])
    assert unbroken.reasoning and unbroken.text


def test_a_half_written_call_that_the_client_never_saw_is_made_again(site):
    asked, _, worker = site.warm("chat", stream=True, tools=TOOLS)
    for each in site.workers:
        each.script(Reply(text="the answer is", tool_calls=[ToolCall("read", {"file": "a"})]))
    worker.faults(die_after_tokens=6)
    answer = site.router.post(*asked)
    deltas = [choice["delta"] for event in answer.events() for choice in event["choices"]]
    arguments = [
        call["function"].get("arguments") or "" for d in deltas for call in d.get("tool_calls") or []
    ]
    assert (hear("chat", answer.body).text, json.loads("".join(arguments))) == (
        "the answer is",
        {"file": "a"},
    )
    assert site.failed_on(answer) == [worker.url]


@pytest.mark.parametrize(
    ("options", "reply", "cause"),
    [
        ({"n": 2}, Reply(text="word " * 60), "several choices"),
        ({"presence_penalty": 1.5}, Reply(text="word " * 60), "penalties"),
        ({"response_format": {"type": "json_object"}}, Reply(text="word " * 60), "grammar"),
        ({"tools": TOOLS}, Reply(tool_calls=[ToolCall("read", {"file": "word " * 60})]), "tool call"),
    ],
)
def test_an_unsafe_continuation_is_refused(site, options, reply, cause):
    asked, _, worker = site.warm("chat", stream=True, **options)
    worker.script(reply)
    worker.faults(die_after_tokens=30)
    answer = site.router.post(*asked)
    assert hear("chat", answer.body).endings == ["error"]
    assert cause in answer.events()[-1]["error"]["message"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_that_no_worker_can_finish_ends_in_an_error(site, dialect):
    asked, unbroken, _ = site.warm(dialect, stream=True)
    for worker in site.workers:
        worker.faults(die_after_tokens=9, death="eof")
    heard = hear(dialect, site.router.post(*asked).body)
    assert heard.endings == ["error"]
    assert heard.text and unbroken.text.startswith(heard.text)


def test_a_hung_worker_is_ejected_and_its_request_served_elsewhere(site):
    asked, unbroken, worker = site.warm("messages", stream=True)
    worker.faults(hang=True)
    assert hear("messages", site.router.post(*asked).body) == unbroken
    assert site.router.workers()[worker.url]["state"] == "ejected"


def test_a_stream_that_goes_silent_on_a_worker_that_stops_is_continued(site):
    asked, unbroken, worker = site.warm("chat", stream=True)
    worker.faults(die_after_tokens=9, death="silence")
    with site.router.open("POST", *asked) as response:
        start = response.readline()
        worker.faults(die_after_tokens=9, death="silence", unhealthy=True)
        assert hear("chat", start + response.read()) == unbroken


def test_a_worker_that_fails_at_once_soon_gets_nothing(site):
    site.workers[0].faults(status=500)
    answers = [site.router.post(*question("chat", f"{number}", stream=False)) for number in range(40)]
    assert {answer.status for answer in answers} == {200}
    assert 1 <= sum(len(site.failed_on(answer)) for answer in answers) <= 3


def test_a_worker_that_starts_to_ignore_ids_loses_its_traffic(site):
    asked, unbroken, worker = site.warm("messages", stream=False, system="Be brief.")
    worker.faults(ignore_ids=True)
    answer = site.router.post(*asked)
    assert (hear("messages", answer.body), site.failed_on(answer)) == (unbroken, [worker.url])
    assert site.router.workers()[worker.url]["state"] == "mismatch"


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_mistake_is_a_400_and_counts_against_nobody(site, stream):
    before = site.router.metric("warmroute_worker_failures_total")
    asked = question("chat", "hello", stream=stream, logprobs=True, top_logprobs=21)
    assert {site.router.post(*asked).status for _ in range(50)} == {400}
    assert site.router.metric("warmroute_worker_failures_total") == before
    assert {row["state"] for row in site.router.workers().values()} == {"ready"}


def test_a_poisonous_request_meets_two_workers_and_ejects_none(site):
    for worker in site.workers:
        worker.faults(die_after_tokens=9, death="error")  # short requests pass
    met = set()
    for _ in range(8):
        answer = site.router.post(*question("chat", "poison", stream=False))
        met.update(site.failed_on(answer))
        assert answer.status == 502
        assert {row["state"] for row in site.router.workers().values()} == {"ready"}
    assert len(met) == 2
    assert site.router.post(*question("chat", "hello", stream=False, max_tokens=5)).status == 200


def test_full_workers_give_an_error_that_clients_retry(site):
    for worker in site.workers:
        worker.faults(status=503)
    answer = site.router.post(*question("chat", "hello", stream=True))
    assert answer.status in (429, 503)
    assert 1 <= int(answer.headers["retry-after"]) <= 60


def test_a_restarted_worker_is_not_believed_to_hold_its_cache(site):
    asked, unbroken, worker = site.warm("chat", stream=False)
    worker.restart()
    wait_until(lambda: [rank["indexed_blocks"] for rank in site.router.workers()[worker.url]["ranks"]] == [0])
    site.router.wait_for([worker])
    answer = site.router.post(*asked)
    assert (hear("chat", answer.body), answer.headers["x-warmroute-predicted-cached-tokens"]) == (
        unbroken,
        "0",
    )


@pytest.fixture(scope="module")
def paced(tmp_path_factory):
    """A router before one worker that keeps an engine's pace, so a long reply lasts for minutes."""
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        [worker] = cluster.add_workers(1, time_scale=1)
        yield cluster.add_router(), worker


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 9], ids=["before the first token", "in mid-reply"])
def test_hanging_up_aborts_the_workers_request(paced, tokens, stream):
    router, worker = paced
    path, body = question("chat", "Go on.", stream=stream, max_tokens=20_000, ignore_eos=True)
    worker.faults(hang=not tokens)
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
    before = worker.metric("vllm:generation_tokens_total")
    with socket.create_connection(("127.0.0.1", router.port)) as client:
        client.sendall(head.encode() + content)
        wait_until(worker.open_requests)
        wait_until(lambda: worker.metric("vllm:generation_tokens_total") >= before + tokens)
    wait_until(lambda: not worker.open_requests(), 10)
    assert worker.metric("vllm:generation_tokens_total") - before < 20_000
    assert router.get("/admin/status").json()["recent"][0]["outcome"] == "hung_up"
    assert router.workers()[worker.url]["inflight"] == 0


def test_there_is_no_cap_of_a_hundred_connections(site):
    for worker in site.workers:
        worker.faults(die_after_tokens=1, death="silence")
    with ThreadPoolExecutor(8) as threads:
        asked = [question("chat", f"{number}", stream=True) for number in range(330)]
        responses = list(threads.map(lambda each: site.router.open("POST", *each), asked))
    assert sum(row["inflight"] for row in site.router.workers().values()) == 330
    for response in responses:
        response.close()


def test_a_long_line_from_a_worker_is_relayed(site):
    answer = site.router.post(*question("completions", [300] * 100_000, stream=True, return_token_ids=True))
    assert len(answer.events()[0]["choices"][0]["prompt_token_ids"]) == 100_000
