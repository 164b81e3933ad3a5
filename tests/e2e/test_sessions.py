"""Sessions, as a trainer and an unmodified harness on the official SDKs use them."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import openai.lib.streaming.chat
import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.redis import RedisServer
from tests.support.rollouts import open_session, traces_of
from warmroute_workers.sim.server.script import Reply, ToolCall

CHAT = "/v1/chat/completions"
ADMIN_KEY = "the-admin-key-of-this-test"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
ASK = {"role": "user", "content": "read the file"}
# The template writes these arguments with other spaces, and drops the thoughts.
SCRIPT = [
    Reply(reasoning="first look", tool_calls=[ToolCall("read", '{ "path":"a" }'), ToolCall("read", "{}")]),
    Reply(reasoning="then tell", text="it is long\n"),
    Reply(text="bye"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def worker(cluster):
    return cluster.add_worker()


@pytest.fixture(scope="module")
def router(cluster, worker):
    return cluster.add_router(workers=[worker])


def run_chat(url, stream):
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="k"), [ASK]
    asked = {
        "model": "sim",
        "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
    }
    for _ in SCRIPT:
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in client.chat.completions.create(messages=messages, stream=True, **asked):
                state.handle_chunk(chunk)
            message = state.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(messages=messages, **asked).choices[0].message
        calls = [each.model_dump(include={"id", "type", "function"}) for each in message.tool_calls or ()]
        messages.append({"role": "assistant", "content": message.content, "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": each["id"], "content": "text"} for each in calls] or [
            ASK
        ]


def run_messages(url, stream):
    client = anthropic.Anthropic(base_url=url, api_key="k", http_client=httpx2.Client(trust_env=False))
    messages, asked = (
        [ASK],
        {"model": "sim", "max_tokens": 500, "tools": [{"name": "read", "input_schema": SCHEMA}]},
    )
    for _ in SCRIPT:
        if stream:
            with client.messages.stream(messages=messages, **asked) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(messages=messages, **asked)
        calls = [each.id for each in reply.content if each.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each, "content": "text"} for each in calls]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results} if results else ASK)


def run_responses(url, stream):
    client, items, previous = openai.OpenAI(base_url=f"{url}/v1", api_key="k"), [ASK], None
    asked = {"model": "sim", "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}]}
    for _ in SCRIPT:
        fields = asked | {"input": items, "previous_response_id": previous}
        if stream == "socket":
            with client.responses.connect(websocket_connection_options={"proxy": None}) as connection:
                connection.response.create(**fields)
                reply = next(
                    each for each in connection if each.type in ("response.completed", "error")
                ).response
        elif stream:
            reply = list(client.responses.create(stream=True, **fields))[-1].response
        else:
            reply = client.responses.create(**fields)
        calls = [each.call_id for each in reply.output if each.type == "function_call"]
        items = [{"type": "function_call_output", "call_id": each, "output": "text"} for each in calls] or [
            ASK
        ]
        previous = reply.id


HARNESSES = [
    *itertools.product((run_chat, run_messages, run_responses), (False, True)),
    (run_responses, "socket"),
]


def text_of(router, ids):
    return router.post("/detokenize", {"tokens": ids}).json()["prompt"]


@pytest.mark.parametrize(("harness", "stream"), HARNESSES)
def test_each_turn_extends_what_was_sampled(router, worker, harness, stream):
    session = open_session(router)
    worker.script(*SCRIPT)
    harness(router.url + session, stream)
    traces, deltas = traces_of(router, session), traces_of(router, session, "?delta=true")
    ran = [each["body"]["kv_transfer_params"]["prompt_token_ids"] for each in worker.requests()[-3:]]
    assert [trace["prompt_token_ids"] for trace in traces] == ran
    assert [trace["finish_reason"] for trace in traces] == ["tool_calls", "stop", "stop"]
    assert [trace["parent_trace_id"] for trace in traces] == [
        None,
        *(each["trace_id"] for each in traces[:2]),
    ]
    for parent, trace, delta in zip(traces, traces[1:], deltas[1:], strict=False):
        earlier = parent["prompt_token_ids"] + parent["completion_token_ids"]
        assert trace["prompt_token_ids"] == earlier + delta["prompt_token_ids"]
        assert trace["logprobs"] == [-0.25] * len(trace["completion_token_ids"])
        assert trace["weight_versions"][0]["end"] == len(trace["logprobs"])
        assert trace["break_reason"] is None
    last = text_of(router, ran[-1])
    assert '{ "path":"a" }' in last
    assert last.endswith(
        "it is long\n<|im_end|>\n<|im_start|>user\nread the file<|im_end|>\n<|im_start|>assistant\n"
    )
    assert router.request("DELETE", session).json() == {"deleted": 3}
    assert router.get(f"{session}/traces").status == 404


def say(router, session, *messages, **fields):
    answer = router.post(session + CHAT, {"messages": list(messages), "max_tokens": 99, **fields})
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0]["message"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"logprobs": True, "top_logprobs": 2}, {"return_token_ids": True}, {"include_reasoning": False}],
)
def test_a_harness_gets_only_what_it_asked_for(router, worker, fields):
    session = open_session(router)
    worker.script(SCRIPT[1], SCRIPT[1])
    outside, inside = (router.post(base + CHAT, {"messages": [ASK], **fields}) for base in ("", session))
    present = [
        {
            name: value
            for name, value in (each.json() | each.json()["choices"][0]).items()
            if value is not None
        }
        for each in (outside, inside)
    ]
    assert present[0].keys() == present[1].keys()
    assert present[0]["message"] == present[1]["message"]
    [trace] = traces_of(router, session)
    assert "then tell" in text_of(router, trace["completion_token_ids"])
    assert inside.headers["x-warmroute-trace-id"] == trace["trace_id"]
    assert "x-warmroute-trace-id" not in outside.headers


def test_retries_are_siblings_and_edits_start_anew(router, worker):
    session = open_session(router)
    worker.script("one", "two")
    one, two = say(router, session, ASK), say(router, session, ASK)
    say(router, session, ASK, one, ASK)
    say(router, session, ASK, two, ASK)
    say(router, session, ASK, one | {"content": "edited"}, ASK)
    say(router, session, ASK | {"content": "edited"}, one, ASK)
    say(router, session, ASK, one, ASK, chat_template_kwargs={"enable_thinking": False})
    say(router, session, ASK, one, ASK, tools=[{"type": "function", "function": {"name": "read"}}])
    first, second, *later = traces_of(router, session)
    assert [each["parent_trace_id"] for each in later] == [first["trace_id"], second["trace_id"], *[None] * 4]
    assert [each["break_reason"] for each in later] == [None, None, *["no_match"] * 4]


def test_without_keeping_ids_the_prompt_is_the_usual_one(router, worker):
    session = open_session(router, keep_sampled_ids=False)
    worker.script(SCRIPT[1])
    messages = [ASK, say(router, session, ASK), ASK]
    say(router, session, *messages)
    trace = traces_of(router, session)[1]
    assert trace["break_reason"] == "off"
    assert trace["prompt_token_ids"] == router.post("/tokenize", {"messages": messages}).json()["tokens"]


def test_thoughts_that_no_longer_fit_start_anew(cluster):
    worker = cluster.add_worker(context_tokens=256)
    router = cluster.add_router(workers=[worker])
    session = open_session(router)
    worker.script(Reply(reasoning=" the" * 200, text="yes"))
    say(
        router,
        session,
        ASK,
        say(router, session, ASK, max_tokens=230) | {"reasoning": None},
        {"role": "user", "content": " the" * 60},
    )
    assert [each["break_reason"] for each in traces_of(router, session)] == [None, "context"]


def test_the_trainers_sampling_overrules_the_harness(router, worker):
    given = {"temperature": 1.0, "max_tokens": 5, "cache_salt": "v3", "model": "sim"}
    session = open_session(router, sampling_params=given)
    say(router, session, ASK, temperature=0, top_p=0.5, model="gpt-5")
    assert worker.requests()[-1]["body"].items() >= (given | {"top_p": 0.5}).items()


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/sessions", {"session_id": "taken"}, 409),
        ("/sessions", {"session_id": "a/b"}, 400),
        ("/sessions", {"sampling_params": {"n": 2}}, 400),
        ("/sessions", {"sampling_params": {"temperature": "hot"}}, 400),
        ("/sessions/taken" + CHAT, {"messages": [ASK], "n": 2}, 400),
        ("/sessions/taken/v1/completions", {"prompt": "a"}, 400),
        ("/sessions/taken/admin/reload", {}, 405),
        ("/sessions/unopened" + CHAT, {"messages": [ASK]}, 404),
    ],
)
def test_what_cannot_be_recorded_is_refused(router, worker, path, body, status):
    router.post("/sessions", {"session_id": "taken"})
    count = worker.request_count()
    assert router.post(path, body).status == status
    assert worker.request_count() == count


def test_errors_keep_their_dialect_and_pages_are_kept_out(router):
    assert router.post("/sessions/unopened/v1/messages", {}).json()["type"] == "error"
    session, page = open_session(router), {"Origin": "https://example.com"}
    assert router.post("/sessions", {}, page).status == 403
    assert router.get(f"{session}/traces", page).status == 403
    assert router.post(session + CHAT, {"messages": [ASK]}, page).status == 403


def test_a_session_is_its_tenants_own(cluster, worker):
    router = cluster.add_router(
        "--api-key=first-key", "--api-key=second-key", workers=[worker], admin_key=ADMIN_KEY
    )
    assert router.post("/sessions", {}).status == 401
    router.headers = {"Authorization": "Bearer first-key"}
    session = open_session(router, session_id="same")
    say(router, session, ASK)
    router.headers = {}
    assert router.post(session + CHAT, {"messages": [ASK]}).status == 401
    router.headers = {"Authorization": "Bearer second-key"}
    assert router.get(f"{session}/traces").status == 404
    assert router.post(session + CHAT, {"messages": [ASK]}).status == 404
    assert router.request("DELETE", session).status == 404
    assert traces_of(router, open_session(router, session_id="same")) == []


def test_a_full_store_refuses_and_evicts_nothing(cluster):
    router = cluster.add_router("--session-store-mib=1", workers=[cluster.add_worker(context_tokens=100_000)])
    session, long = open_session(router), {"role": "user", "content": "the " * 70_000}
    for _ in range(3):
        say(router, session, long)
    assert router.post("/sessions", {}).status == 503
    say(router, session, long)
    assert router.post(session + CHAT, {"messages": [long]}).status == 503
    assert len(traces_of(router, session)) == 4
    router.request("DELETE", session)
    open_session(router)


def test_an_idle_session_ends(cluster, worker):
    router = cluster.add_router("--session-idle-s=0.3", workers=[worker])
    assert router.post("/sessions", {"session_id": "idle"}).status == 200
    time.sleep(0.6)
    assert router.get("/sessions/idle/traces").status == 404


def test_several_processes_open_no_session(cluster, worker):
    with RedisServer() as redis:
        router = cluster.add_router("--processes=2", f"--redis={redis.url}", workers=[worker])
        answer = router.post("/sessions", {})
    assert (answer.status, b"--processes" in answer.body) == (400, True)


def test_an_abort_is_recorded_and_only_a_delivered_attempt_is(cluster):
    workers = cluster.add_workers(2, time_scale=2)
    router = cluster.add_router("--policy=round_robin", workers=workers)
    session, body = open_session(router), {"messages": [ASK], "max_tokens": 20, "ignore_eos": True}
    workers[0].faults(die_after_tokens=10)
    for _ in workers:
        assert router.post(session + CHAT, body).status == 200
    assert [len(each["completion_token_ids"]) for each in traces_of(router, session)] == [20, 20]
    workers[0].faults()

    def generated_tokens():
        return sum(each.metric("vllm:generation_tokens_total") for each in workers)

    with ThreadPoolExecutor() as threads:
        before = generated_tokens()
        pending = threads.submit(router.post, session + CHAT, body | {"max_tokens": 3000})
        wait_until(lambda: generated_tokens() > before + 3)
        for each in workers:
            each.post("/abort_requests", {})
        assert pending.result().status == 503
    aborted = traces_of(router, session)[-1]
    assert aborted["finish_reason"] == "abort"
    assert 0 < len(aborted["logprobs"]) == len(aborted["completion_token_ids"]) < 3000
