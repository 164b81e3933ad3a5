"""The router before real SGLang. docs/contributing.md says how to start one and name it here."""

import os
import secrets

import pytest

from tests.support.cluster import Cluster, Server, wait_until
from tests.support.real import REAL_MODEL

URL = os.environ.get("WARMROUTE_TEST_SGLANG")
CHAT = "/v1/chat/completions"
STORY = "The harbour master counted the boats at dawn, and wrote each name in a green book. " * 4

pytestmark = pytest.mark.skipif(not URL, reason="WARMROUTE_TEST_SGLANG names no running SGLang")


@pytest.fixture(scope="module")
def sglang():
    return Server(URL)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(REAL_MODEL, served_model_name=None) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def router(cluster, sglang):
    return cluster.add_router(workers=[sglang])


def chat(server, *texts, **fields):
    roles = ("user", "assistant") * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    body = {"model": REAL_MODEL, "messages": messages, "max_tokens": 6, "temperature": 0}
    return server.post(CHAT, body | fields)


def said(answer):
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0]["message"]["content"]


def predicted_and_reported(answer):
    reported = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return int(answer.headers["x-warmroute-predicted-cached-tokens"]), reported


def test_it_is_detected_and_verified_without_a_warning(router):
    row = router.workers()[URL]
    assert (row["engine"], row["warnings"], row["block_tokens"]) == ("SGLang", [], 16)
    assert row["ranks"][0]["events"]["connected"] and row["max_sequences"] == 4


def test_it_runs_our_ids_and_answers_as_it_would_itself(router, sglang):
    ours, its_own = chat(router, STORY), chat(sglang, STORY)
    assert ours.headers["x-warmroute-prompt-mode"] == "ids"
    assert (said(ours), ours.json()["usage"]["prompt_tokens"]) == (
        said(its_own),
        its_own.json()["usage"]["prompt_tokens"],
    )


def test_predicted_hits_are_the_reported_ones_within_a_salt(router):
    salt = secrets.token_hex(4)
    first = chat(router, STORY, cache_salt=salt)
    assert predicted_and_reported(first) == (0, 0)
    predicted, reported = predicted_and_reported(chat(router, STORY, said(first), "Go on.", cache_salt=salt))
    assert predicted == reported >= first.json()["usage"]["prompt_tokens"] // 16 * 16
    assert predicted_and_reported(chat(router, STORY, cache_salt=salt + "x")) == (0, 0)


def test_events_tell_of_prompts_that_others_sent_and_of_a_flush(router, sglang):
    def indexed_blocks():
        return router.workers()[URL]["ranks"][0]["indexed_blocks"]

    wait_until(lambda: sglang.post("/flush_cache", {}).status == 200 and not indexed_blocks())
    salt = secrets.token_hex(4)
    prompt_tokens = chat(sglang, STORY, cache_salt=salt).json()["usage"]["prompt_tokens"]
    wait_until(lambda: indexed_blocks() >= prompt_tokens // 16)
    assert (
        predicted_and_reported(chat(router, STORY, cache_salt=salt)) == ((prompt_tokens - 1) // 16 * 16,) * 2
    )


def test_the_other_dialects_and_a_stop_string(router):
    text = said(chat(router, "Count from one to ten."))
    stop = text.split()[2]
    body = {"model": REAL_MODEL, "temperature": 0}
    messages = [{"role": "user", "content": "Count from one to ten."}]
    message = router.post(
        "/v1/messages", body | {"messages": messages, "max_tokens": 6, "stop_sequences": [stop]}
    ).json()
    assert (message["content"][0]["text"], message["stop_sequence"]) == (text[: text.index(stop)], stop)
    response = router.post("/v1/responses", body | {"input": messages, "max_output_tokens": 16}).json()
    assert response["output"][0]["content"][0]["text"].startswith(text)
    completion = router.post(
        "/v1/completions", body | {"prompt": "One, two,", "max_tokens": 2, "n": 2}
    ).json()
    assert [choice["text"] for choice in completion["choices"]] == [" three,"] * 2


def test_a_history_with_tool_calls(router):
    call = {"id": "c", "type": "function", "function": {"name": "count", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "How many boats?"},
        {"role": "assistant", "content": "Counting.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Nine."},
    ]
    tools = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}]
    assert said(chat(router, messages=messages, tools=tools))


def test_no_id_outside_the_vocabulary_reaches_it(router, sglang):
    assert router.post("/v1/completions", {"model": REAL_MODEL, "prompt": [5, 49152]}).status == 400
    assert said(chat(router, "Hello.", input_ids=[10**6])) == said(chat(router, "Hello."))
    assert sglang.get("/ready").status == 200


def test_a_prompt_that_only_it_finds_too_long_is_an_overflow(router):
    answer = router.post("/v1/completions", {"model": REAL_MODEL, "prompt": [5] * 510, "max_tokens": 1})
    assert (answer.status, answer.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_doctor_follows_a_prompt_through_its_events(cluster):
    doctor = cluster.run("doctor", f"--model={REAL_MODEL}", f"--worker={URL}")
    assert doctor.popen.wait(120) == 0, doctor.output()
    assert "SGLang" in doctor.output() and "its KV events flow" in doctor.output()


def test_a_grammar_in_the_routers_dialect_is_followed(router):
    assert said(chat(router, "Name a colour.", structured_outputs={"choice": ["a.b", "c|d"]})) in (
        "a.b",
        "c|d",
    )


def test_a_hang_up_stops_it(router, sglang):
    body = {"model": REAL_MODEL, "prompt": "One,", "max_tokens": 400, "ignore_eos": True, "stream": True}
    before = sglang.metric("sglang:realtime_tokens_total", mode="decode")
    with router.open("POST", "/v1/completions", body) as stream:
        assert stream.readline().startswith(b"data: ")
    wait_until(lambda: sglang.post("/flush_cache", {}).status == 200)  # which it refuses while it has work
    assert sglang.metric("sglang:realtime_tokens_total", mode="decode") < before + 300
