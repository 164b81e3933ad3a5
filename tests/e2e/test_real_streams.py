"""What the router asks of real vLLM beside the prompt: priority, fewer events, whole replies, packed ids."""

import json
import secrets
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_until
from tests.support.real import REAL_MODEL
from warmroute_workers.vllm.addon import PACKED, PACKED_IDS_HEADER

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

CHAT = "/v1/chat/completions"
STORY = {
    "model": REAL_MODEL,
    "messages": [{"role": "user", "content": "Tell me a long story."}],
    "temperature": 0,
}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


@pytest.fixture(scope="module")
def worker(real_workers):
    return real_workers[0]


@pytest.fixture(scope="module")
def router(real_cluster, worker):
    """A CPU is so slow that only a long interval gathers tokens."""
    router = real_cluster.add_router("--stream-interval-ms=1000", workers=[worker])
    assert router.post(CHAT, STORY | {"max_tokens": 40}).status == 200  # shows the worker's pace
    return router


def deltas(answer):
    assert answer.status == 200, answer.body
    return [choice["delta"] for event in answer.events() for choice in event["choices"]]


def text_of(deltas):
    return "".join(delta.get("content") or "" for delta in deltas)


def made_to_write(text):
    return STORY | {
        "tools": TOOLS,
        "structured_outputs": {"choice": [text]},
        "max_tokens": 80,
        "stream": True,
    }


def is_idle(worker):
    return not worker.metric("vllm:num_requests_running") + worker.metric("vllm:num_requests_waiting")


def test_fewer_events_carry_the_same_text(router, worker):
    body = STORY | {"max_tokens": 24, "stream": True}
    ours, theirs = (deltas(server.post(CHAT, body)) for server in (router, worker))
    assert text_of(ours) == text_of(theirs)
    assert len(ours) < len(theirs) * 0.7
    assert ours[1]["content"] == theirs[1]["content"]  # the first token comes alone


def test_fewer_events_carry_the_same_call(router, worker):
    pieces = [
        [
            call["function"]
            for delta in deltas(server.post(CHAT, made_to_write(CALL)))
            for call in delta.get("tool_calls", ())
        ]
        for server in (router, worker)
    ]
    assert len(pieces[0]) < len(pieces[1])
    for each in pieces:
        assert each[0]["name"] == "weather"
        assert json.loads("".join(piece.get("arguments") or "" for piece in each)) == {"city": "Paris"}


def test_a_hang_up_is_charged_for_the_tokens_that_were_sent(router, worker):
    body = STORY | {"max_tokens": 300, "ignore_eos": True, "stream": True, "logprobs": True}
    with router.open("POST", CHAT, body) as response:
        events = [
            json.loads(line[6:])
            for line in (response.readline() for _ in range(12))
            if line.startswith(b"data")
        ]
    counts = [len((event["choices"][0].get("logprobs") or {"content": []})["content"]) for event in events]
    wait_until(lambda: is_idle(worker))
    record = wait_until(
        lambda: (
            router.get(f"/admin/requests/{response.headers['x-request-id']}").json().get("completion_tokens")
        )
    )
    assert max(counts) > 1
    assert sum(counts) <= record <= sum(counts) + 3 * max(counts)  # more may have been on their way


def test_a_reply_that_the_stream_parser_swallows_is_recovered(router, worker):
    text = "<tool_call>is a tag</tool_call>"
    assert not any(
        delta.get("content") or delta.get("tool_calls")
        for delta in deltas(worker.post(CHAT, made_to_write(text)))
    )
    assert text_of(deltas(router.post(CHAT, made_to_write(text)))) == text


@pytest.mark.parametrize("through_the_router", [True, False])
def test_high_priority_waits_for_one_slot_under_a_flood(router, worker, through_the_router):
    server = router if through_the_router else worker
    slots = worker.get("/warmroute/info").json()["max_sequences"]

    def send(priority, max_tokens):
        body = {"model": REAL_MODEL, "prompt": [300], "priority": priority, "max_tokens": max_tokens}
        answer = server.post(
            "/v1/completions", body | {"ignore_eos": True, "cache_salt": secrets.token_hex(4)}
        )
        assert answer.status == 200, answer.body
        return time.monotonic()

    with ThreadPoolExecutor(4 * slots) as threads:
        flood = [threads.submit(send, 1, 12) for _ in range(4 * slots)]
        wait_until(lambda: worker.metric("vllm:num_requests_running") == slots)  # the flood fills the worker
        sent_at, answered_at = time.monotonic(), send(-1, 1)
        ended_at = [each.result() for each in flood]
    assert sum(each > sent_at for each in ended_at) > 2 * slots
    assert sum(sent_at < each < answered_at for each in ended_at) < 2 * slots


def test_packed_ids_run_as_the_same_ids_in_json(worker):
    def send(ids, value, headers):
        body = STORY | {
            "max_tokens": 3,
            "return_token_ids": True,
            "kv_transfer_params": {"prompt_token_ids": value},
        }
        return worker.post(CHAT, array("I", ids).tobytes() + json.dumps(body).encode(), headers)

    ids = list(range(300, 400))
    assert worker.get("/warmroute/info").json()["packed_ids"]
    packed, plain = send(ids, PACKED, {PACKED_IDS_HEADER: "100"}).json(), send([], ids, {}).json()
    assert (packed["prompt_token_ids"], packed["choices"]) == (ids, plain["choices"])
    for wrong_ids, count in (
        ([5, 10**6, 5], "3"),
        (ids, "99"),
        (ids, "101"),
        (ids, "many"),
        ([], "0"),
        (ids, "9" * 30),
    ):
        assert send(wrong_ids, PACKED, {PACKED_IDS_HEADER: count}).status == 400


def test_the_router_packs_a_long_prompt(router, worker):
    body = STORY | {"messages": [{"role": "user", "content": "Say yes." + " yes" * 1980}], "max_tokens": 2}
    ours, theirs = (
        server.post(CHAT, body | {"return_token_ids": True}).json() for server in (router, worker)
    )
    assert len(ours["prompt_token_ids"]) > 2000  # shorter ones go as JSON
    assert ours["prompt_token_ids"] == theirs["prompt_token_ids"]
    assert ours["choices"][0]["token_ids"] == theirs["choices"][0]["token_ids"]
