"""In a pause, the router has the worker compute the history as the next user message will rewrite it."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from tests.support.cluster import Cluster, Reply, ToolCall, wait_until
from tests.support.models import THOUGHT_DROPPING_TEMPLATE, tiny_model
from tests.support.rollouts import open_session

AHEAD = "warmroute_prefill_ahead_tokens_total"
SCHEMA = {"type": "object", "properties": {}}
RESULT, ANSWER = "the quick brown fox " * 300, ("say hello again " * 60).strip()
THOUGHT = ("think step one " * 80).strip()
QUESTION_TOKENS = 40  # a short user message, the tokens around it, and the rest of a block
HYBRID = "3xstate,full,block=64,unit=16"
_numbers = itertools.count()


class Chat:
    """A client that keeps its conversation. `say` and `give_result` return the tokens that were computed."""

    def __init__(self, router, *, returns_thoughts=True, **fields):
        self.router, self.fields, self.history = router, fields, []
        self.returns_thoughts = returns_thoughts

    def say(self, text):
        return self.ask({"role": "user", "content": text})

    def give_result(self):
        call_id = self.history[-1]["tool_calls"][0]["id"]
        return self.ask({"role": "tool", "tool_call_id": call_id, "content": RESULT})

    def ask(self, message):
        self.history.append(message)
        tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
        reply = self.post("/v1/chat/completions", messages=self.history, tools=tools)
        kept = ("role", "content", "tool_calls", "reasoning" if self.returns_thoughts else "role")
        self.history.append({name: reply["choices"][0]["message"].get(name) for name in kept})
        return reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def post(self, path, **body):
        answer = self.router.post(path, {"model": "sim", **body, **self.fields})
        assert answer.status == 200, answer.body
        return answer.json()


class Messages(Chat):
    def give_result(self):
        call_id = self.history[-1]["content"][-1]["id"]
        return self.say([{"type": "tool_result", "tool_use_id": call_id, "content": RESULT}])

    def ask(self, message):
        self.history.append(message)
        tools, thinking = [{"name": "read", "input_schema": SCHEMA}], {"type": "adaptive"}
        reply = self.post(
            "/v1/messages", messages=self.history, tools=tools, thinking=thinking, max_tokens=999
        )
        self.history.append({"role": "assistant", "content": reply["content"]})
        return reply["usage"]["input_tokens"] + (reply["usage"].get("cache_creation_input_tokens") or 0)


class Responses(Chat):
    def give_result(self):
        call_id = self.last["output"][-1]["call_id"]
        return self.ask({"type": "function_call_output", "call_id": call_id, "output": RESULT})

    def ask(self, item):
        tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
        self.last = self.create(tools=tools, **self.context(item))
        self.history += [item, *self.last["output"]]
        return (
            self.last["usage"]["input_tokens"] - self.last["usage"]["input_tokens_details"]["cached_tokens"]
        )

    def context(self, item):
        return {"input": [*self.history, item], "store": False}

    def create(self, **body):
        return self.post("/v1/responses", **body)


class StoredResponses(Responses):
    def context(self, item):
        return {"input": [item], "previous_response_id": self.last["id"] if self.history else None}


class Socket(StoredResponses):
    def create(self, **body):
        with connect(f"ws{self.router.url.removeprefix('http')}/v1/responses", proxy=None) as socket:
            socket.send(json.dumps({"type": "response.create", "model": "sim", **body}))
            while (event := json.loads(socket.recv(30)))["type"] != "response.completed":
                assert event["type"] not in ("error", "response.failed"), event
            return event["response"]


@pytest.fixture(scope="module")
def dropping(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"), template=THOUGHT_DROPPING_TEMPLATE)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def keeping(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield cluster.add_worker(), cluster.add_router()


@pytest.fixture(scope="module")
def site(dropping):
    worker = dropping.add_worker(adapters=["poet"])
    return worker, dropping.add_router(workers=[worker])


def run_loop(worker, client, steps=2):
    """A user's question, some calls, and the answer."""
    call = Reply(reasoning=THOUGHT, tool_calls=[ToolCall("read")])
    worker.script(*[call] * steps, Reply(reasoning=THOUGHT, text=ANSWER))
    client.say(f"{next(_numbers)} question " * 20)
    for _ in range(steps):
        client.give_result()


def pieces(worker, since=0):
    requests = (
        worker.requests()[-(worker.request_count() - since) :] if worker.request_count() > since else []
    )
    return [each for each in requests if each["headers"].get("x-request-id", "").endswith("-ahead")]


def pause(worker, router, since):
    """Until the pieces have begun and ended."""
    wait_until(lambda: pieces(worker, since), timeout_s=20)
    count = None
    while count != (count := worker.request_count()) or worker.open_requests():
        time.sleep(0.3)
        router.get("/health")  # a router that has stood still meanwhile first sends its next piece


def wait_for_hybrid_layout(router):
    """The router learns it from the events of a first prompt."""
    wait_until(
        lambda: any(len(row["ranks"][0]["cache_layout"]["groups"]) > 1 for row in router.workers().values())
    )


@pytest.mark.parametrize("kind", [Chat, Messages, Responses, StoredResponses, Socket])
def test_a_user_turn_computes_little_more_than_its_message(site, kind):
    (worker, router), client = site, kind(site[1])
    for _ in range(2):  # the second loop starts with a turn that was foreseen
        since, used = worker.request_count(), router.metric(AHEAD, outcome="used")
        run_loop(worker, client)
        pause(worker, client.router, since)
        worker.script(Reply(reasoning="think", text="yes"))
        assert client.say("thanks") < QUESTION_TOKENS
        assert router.metric(AHEAD, outcome="used") - used > 2400
    assert router.metric(AHEAD, outcome="wasted") == 0


def test_without_it_the_loop_is_computed_again(dropping):
    worker = dropping.add_worker()
    client = Chat(dropping.add_router("--no-prefill-ahead", workers=[worker]))
    run_loop(worker, client)
    time.sleep(0.5)
    assert client.say("thanks") > 2400
    assert not pieces(worker)


def test_a_session_needs_none_since_it_keeps_the_sampled_ids(site):
    worker, router = site
    since, client = worker.request_count(), Chat(router)
    session, post = open_session(router), client.post
    client.post = lambda path, **body: post(session + path, **body)
    run_loop(worker, client)
    time.sleep(0.5)
    assert client.say("thanks") < QUESTION_TOKENS
    assert not pieces(worker, since)


def test_it_keeps_the_salt_and_adapter_and_goes_last(site):
    worker, client = site[0], Chat(site[1], model="poet", cache_salt="pepper")
    since = worker.request_count()
    worker.script(Reply(reasoning=THOUGHT, text=ANSWER))
    client.say("hello")
    pause(worker, client.router, since)
    (piece,) = pieces(worker, since)
    sent = {name: piece["body"][name] for name in ("model", "cache_salt", "max_tokens", "priority")}
    assert sent == {"model": "poet", "cache_salt": "pepper", "max_tokens": 1, "priority": 2}
    assert client.say("thanks") < QUESTION_TOKENS


def test_no_figure_of_the_traffic_counts_it(site):
    (worker, router), client = site, Chat(site[1])
    names = [f"warmroute_{name}_total" for name in ("requests", "prompt_tokens", "cached_tokens")]

    def figures():
        changed = router.metric("warmroute_missed_tokens_total", cause="changed")
        return [*(router.metric(name, model="sim") for name in names), changed]

    since = worker.request_count()
    run_loop(worker, client)
    before = figures()
    pause(worker, client.router, since)
    assert figures() == before
    client.say("thanks")
    requests, prompt_tokens, hit_tokens, changed_tokens = (
        a - b for a, b in zip(figures(), before, strict=True)
    )
    assert requests == 1
    assert prompt_tokens - hit_tokens >= changed_tokens > 2400
    status = router.get("/admin/status").json()
    assert status["prefill_ahead_tokens"] == {"used": router.metric(AHEAD, outcome="used")}
    assert status["recent"][0]["token_sources"]["gpu"] == hit_tokens


def test_pieces_leave_the_last_slot_free_and_fail_without_blame(dropping):
    worker = dropping.add_worker(max_running=2, time_scale=1)
    router = dropping.add_router(workers=[worker])
    endless = {"model": "sim", "prompt": "hi", "max_tokens": 3000, "ignore_eos": True, "stream": True}
    with router.open("POST", "/v1/completions", endless):
        for number in range(5):
            worker.script(Reply(reasoning="think", tool_calls=[ToolCall("read")]), Reply(text="yes"))
            client = Chat(router)
            client.say(f"question {number}")
            client.give_result()
        time.sleep(0.3)
        assert not pieces(worker)
        worker.faults(status=500)
    wait_until(lambda: len(pieces(worker)) == 5, timeout_s=20)
    assert router.metric("warmroute_worker_state", state="ready") == 1
    assert router.metric("warmroute_worker_failures_total") == 0
    worker.faults()
    assert client.say("thanks") > 1200


def test_nothing_is_sent_where_nothing_is_rewritten(keeping):
    worker, router = keeping
    since, client = worker.request_count(), Chat(router)
    run_loop(worker, client)
    time.sleep(0.5)
    assert client.say("thanks") < QUESTION_TOKENS
    assert not pieces(worker, since)


def test_a_reply_is_foreseen_without_the_thoughts_that_its_client_drops(keeping):
    worker, router = keeping
    since, client = worker.request_count(), Chat(router, returns_thoughts=False)
    run_loop(worker, client)
    pause(worker, client.router, since)
    assert client.say("thanks") < QUESTION_TOKENS


def test_a_hybrid_model_gets_a_checkpoint_where_the_next_user_turn_will_part(dropping):
    worker = dropping.add_worker(cache_layout=HYBRID)
    client = Chat(dropping.add_router(workers=[worker]))
    call = Reply(reasoning=THOUGHT, tool_calls=[ToolCall("read")])
    worker.script(call, call)
    question_tokens = client.say("question " * 100)
    wait_for_hybrid_layout(client.router)
    client.give_result()
    pause(worker, client.router, 0)
    (piece,) = pieces(worker)
    assert 0 < len(piece["body"]["kv_transfer_params"]["prompt_token_ids"]) - question_tokens <= 17
    since = worker.request_count()
    worker.script(Reply(reasoning=THOUGHT, text=ANSWER))
    client.give_result()
    pause(worker, client.router, since)
    assert client.say("thanks") < QUESTION_TOKENS


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_hybrid_model_computes_a_prefix_once_for_requests_that_wait_together(dropping, path):
    worker = dropping.add_worker(cache_layout=HYBRID, max_running=1)
    router = dropping.add_router(workers=[worker])

    def ask(text):
        asked = {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
        return router.post(path, {"model": "sim", "max_tokens": 1, **asked}).json()["usage"]["prompt_tokens"]

    ask("hello " * 100)
    wait_for_hybrid_layout(router)
    worker.faults(hang=True)
    with ThreadPoolExecutor(5) as threads:
        threads.submit(ask, "hi")
        wait_until(worker.open_requests)
        burst = threads.map(ask, [RESULT * 5 + f"{number} question " * 100 for number in range(4)])
        wait_until(lambda: router.metric("warmroute_queue_length") == 4)
        hit_tokens = router.metric("warmroute_cached_tokens_total")
        worker.faults()
    assert min(burst) > 6000
    assert router.metric(AHEAD, outcome="used") == pytest.approx(6000, abs=20)
    assert router.metric("warmroute_cached_tokens_total") - hit_tokens == pytest.approx(3 * 6000, abs=60)


def test_it_backs_off_from_clients_that_do_not_come_back(dropping):
    worker = dropping.add_worker()
    router = dropping.add_router(workers=[worker])
    worker.script(Reply(reasoning=THOUGHT, text=ANSWER, repeat=True))
    for number in range(40):
        Chat(router).say(f"question {number}")
        if number < 16:  # forecasts that pile up behind a slow worker are dropped
            wait_until(lambda number=number: len(pieces(worker)) > number, timeout_s=20)
    pause(worker, router, 0)
    assert len(pieces(worker)) == 16
