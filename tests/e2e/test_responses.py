"""Responses beyond one turn over HTTP, and rerank, through a router on a simulated worker."""

import contextlib
import json
import struct

import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.cluster import Cluster, Reply, ToolCall, wait_until
from tests.support.models import tiny_model
from tests.support.sdks import openai_client
from tests.support.strict import check_response_events

CONTEXT_TOKENS = 2048
READ, ERASE = ({"type": "function", "name": name} for name in ("read", "erase"))
THOUGHT = Reply(reasoning="think about the weather", text="one more step")
ENDS = ("response.completed", "response.incomplete", "response.failed", "error")
TENANTS = """
[[tenants]]
name = "red"
keys = ["unused"]

[[tenants]]
name = "blue"
keys = ["blue"]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        cluster.add_worker(context_tokens=CONTEXT_TOKENS)
        yield cluster


@pytest.fixture(scope="module")
def router(cluster):
    (cluster.folder / "tenants.toml").write_text(TENANTS)
    flags = (
        f"--config={cluster.folder / 'tenants.toml'}",
        "--keep-alive-interval-s=0.2",
        "--max-pending-mib=16",
    )
    router = cluster.add_router(*flags, admin_key="admin")
    router.headers["Authorization"] = "Bearer unused"
    return router


@pytest.fixture
def worker(cluster, router):
    yield cluster.workers[0]
    cluster.workers[0].script()
    cluster.workers[0].faults()


@pytest.fixture
def client(router):
    return openai_client(router).responses


def user(text):
    return {"role": "user", "content": text}


def prompt_of(router, worker):
    """The text of the last prompt that the worker ran."""
    bodies = [request["body"] for request in worker.requests() if request["body"].get("max_tokens") != 1]
    ids = bodies[-1]["kv_transfer_params"]["prompt_token_ids"]
    return router.post("/detokenize", {"tokens": ids}).json()["prompt"]


def open_socket(router, key="unused"):
    url = router.url.replace("http", "ws") + "/v1/responses"
    return connect(
        url, additional_headers={"Authorization": f"Bearer {key}"}, proxy=None, max_size=None, max_queue=None
    )


def send(socket, **fields):
    socket.send(json.dumps({"type": "response.create", "model": "sim", "store": False, **fields}))


def events_until(socket, types=ENDS):
    events = [json.loads(socket.recv(60))]
    while events[-1]["type"] not in types:
        events.append(json.loads(socket.recv(60)))
    return events


def turn(socket, **fields):
    """The response, or the error event."""
    send(socket, **fields)
    events = events_until(socket)
    return events[0] if events[0]["type"] == "error" else check_response_events(events)


def test_an_item_named_by_its_id_gives_the_prompt_of_the_item_itself(router, worker, client):
    worker.script(Reply(reasoning="think about the weather", tool_calls=[ToolCall("read")]))
    first = client.create(model="sim", input="weather?", tools=[READ])
    reasoning, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "22"}
    asked = client.input_items.list(first.id).data[0]
    prompts = []
    for items in (
        [user("weather?"), reasoning, call],
        [{"id": asked.id}, *({"type": "item_reference", "id": item.id} for item in first.output)],
        [user("weather?"), {"type": "reasoning", "id": reasoning.id, "summary": [], "content": []}, call],
    ):
        client.create(model="sim", input=[*items, result], tools=[READ], max_output_tokens=2)
        prompts.append(prompt_of(router, worker))
    assert prompts == prompts[:1] * 3
    assert "think about the weather" in prompts[0]


def test_an_item_lives_as_long_as_its_response_and_for_its_tenant(router, worker, client):
    worker.script(THOUGHT)
    first = client.create(model="sim", input="hello")
    reasoning, message = first.output
    body = {"input": [user("hello"), {"type": "item_reference", "id": message.id}, user("more")]}
    other = router.post("/v1/responses", body, {"Authorization": "Bearer blue"})
    client.delete(first.id)
    for answer in (other, router.post("/v1/responses", body)):
        assert (answer.status, message.id in answer.json()["error"]["message"]) == (404, True)
    empty = {"type": "reasoning", "id": reasoning.id, "summary": []}
    answer = router.post("/v1/responses", {"input": [empty, user("more")]})
    assert (answer.status, reasoning.id in answer.json()["error"]["message"]) == (404, True)


@pytest.mark.parametrize("stream", [True, False])
def test_logprobs_are_those_of_the_answer_alone(worker, client, stream):
    worker.script(THOUGHT)
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 3}
    reply = client.create(model="sim", input="hello", stream=stream, **asked)
    events = list(reply) if stream else []
    (part,) = (events[-1].response if stream else reply).output[-1].content
    assert "".join(entry.token for entry in part.logprobs) == part.text
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {3}
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert [entry.token for event in deltas for entry in event.logprobs] == (
        [entry.token for entry in part.logprobs] if stream else []
    )


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/chat/completions"])
def test_a_forbidden_call_never_reaches_the_client(router, worker, path, stream):
    tools = [READ, ERASE]
    body = {"input": "hello", "tools": tools}
    if "chat" in path:
        body = {
            "messages": [user("hello")],
            "tools": [{"function": {"name": each["name"]}} for each in tools],
        }
    worker.script(
        "yes", Reply(tool_calls=[ToolCall("erase", {"path": "secret"})]), Reply(tool_calls=[ToolCall("read")])
    )
    router.post(path, body)
    unrestricted = prompt_of(router, worker)
    body |= {"stream": stream, "tool_choice": {"type": "allowed_tools", "tools": [READ]}}
    refused, served = router.post(path, body), router.post(path, body)
    assert prompt_of(router, worker) == unrestricted
    assert (b"not allow" in refused.body, b"secret" in refused.body) == (True, False)
    assert (served.status, b"not allow" in served.body) == (200, False)
    assert router.workers()[worker.url]["state"] == "ready"


def test_a_reply_that_cannot_stream_is_checked_for_forbidden_calls(router, worker):
    worker.script(Reply(tool_calls=[ToolCall("erase")]), Reply(tool_calls=[ToolCall("read")]))
    body = {
        "messages": [user("hello")],
        "echo": True,
        "tools": [{"function": {"name": name}} for name in ("read", "erase")],
        "tool_choice": {"type": "allowed_tools", "tools": [READ]},
    }
    assert [router.post("/v1/chat/completions", body).status for _ in range(2)] == [502, 200]


def test_truncation_drops_whole_turns_in_few_steps(router, worker, client):
    history, starts = [{"role": "developer", "content": "the rules"}, user("the task")], []
    for number in range(40):
        history += [
            {"type": "function_call", "call_id": f"c{number}", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{number}", "output": f"<{number}>" + " the" * 60},
        ]
        reply = client.create(model="sim", input=history, truncation="auto", max_output_tokens=2)
        prompt = prompt_of(router, worker)
        kept = [each for each in range(40) if f"<{each}>" in prompt]
        assert kept == list(range(kept[0], number + 1))
        assert ("the rules" in prompt, "the task" in prompt, reply.truncation) == (True, True, "auto")
        assert prompt.count("<tool_call>") == prompt.count("<tool_response>")
        starts.append(kept[0])
    assert starts == sorted(starts)
    assert 1 < len(set(starts)) <= 10
    with pytest.raises(openai.BadRequestError, match="context"):
        client.create(model="sim", input=history)


def test_compaction_asks_last_and_its_item_stands_for_the_history(router, worker, client):
    worker.script("yes", Reply(reasoning="think again", text="launch on Tuesday"))
    rules = {"role": "developer", "content": "the rules"}
    first = client.create(
        model="sim", input=[rules, user("weather?")], tools=[READ], instructions="Be brief."
    )
    before = prompt_of(router, worker)
    compacted = client.compact(model="sim", previous_response_id=first.id)
    assert prompt_of(router, worker).startswith(before)
    for head in ([], [rules]):
        client.create(model="sim", input=[*head, *compacted.output, user("more")], max_output_tokens=2)
        prompt = prompt_of(router, worker)
        assert [prompt.count(text) for text in ("the rules", "launch on Tuesday", "weather?")] == [1, 1, 0]
    assert router.post("/v1/responses/compact", {"input": "hello"}).status == 400
    with pytest.raises(openai.BadRequestError, match="another provider"):
        client.create(model="sim", input=[{"type": "compaction", "encrypted_content": "gAAAA"}])


def test_a_trigger_keeps_the_instructions_that_an_earlier_compaction_holds(router, worker, client):
    worker.script("first summary", "second summary")
    first = client.compact(model="sim", input=[{"role": "developer", "content": "the rules"}, user("hello")])
    second = client.create(model="sim", input=[*first.output, user("more"), {"type": "compaction_trigger"}])
    client.create(model="sim", previous_response_id=second.id, input="again", max_output_tokens=2)
    prompt = prompt_of(router, worker)
    assert [prompt.count(text) for text in ("the rules", "first summary", "second summary")] == [1, 0, 1]


def test_a_trigger_gets_one_compaction_which_replaces_the_chain(router, worker):
    worker.script("yes", Reply(reasoning="think again", text="launch on Tuesday"))
    with open_socket(router) as socket:
        first = turn(socket, input=[{"role": "developer", "content": "the rules"}, user("weather?")])
        second = turn(socket, previous_response_id=first["id"], input=[{"type": "compaction_trigger"}])
        assert ([item["type"] for item in second["output"]], second["status"]) == (
            ["compaction"],
            "completed",
        )
        turn(socket, previous_response_id=second["id"], input="more")
    prompt = prompt_of(router, worker)
    assert [prompt.count(text) for text in ("the rules", "launch on Tuesday", "weather?")] == [1, 1, 0]


def test_the_sdks_other_methods(router, worker, client):
    worker.script("yes", "all")
    first = client.create(model="sim", input="one")
    body = {"model": "sim", "input": [user("two"), user("three")], "previous_response_id": first.id}
    second = client.create(**body)
    assert client.input_tokens.count(**body).input_tokens == second.usage.input_tokens
    listed = [item.content[0].text for item in client.input_items.list(second.id, limit=3)]
    assert listed == ["three", "two", "yes", "one"]
    assert [item.role for item in client.input_items.list(first.id, order="asc")] == ["user"]
    with pytest.raises(openai.BadRequestError, match="`cancel`"):
        client.cancel(first.id)
    assert router.get(f"/v1/responses/{first.id}/input_items?limit=0").status == 400
    assert router.get(f"/v1/responses/{first.id}/other").status == 404


def test_a_socket_continues_as_http_does_and_stores_nothing(router, worker, client):
    loop = [Reply(reasoning="think", tool_calls=[ToolCall("read")]), "yes", "yes"]
    worker.script(*loop)
    rules = {"role": "developer", "content": "the rules"}
    count = worker.request_count()
    with open_socket(router) as socket:
        warm = turn(socket, generate=False, input=[rules], tools=[READ], stream=True, stream_options={})
        assert (warm["output"], worker.request_count()) == ([], count)
        first = turn(socket, previous_response_id=warm["id"], input="weather?", tools=[READ])
        result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "22"}
        second = turn(socket, previous_response_id=first["id"], input=[result], tools=[READ])
        assert router.metric("warmroute_open_body_bytes") > 0
        assert turn(socket, generate=False, input=[])["status"] == "completed"
    continued = prompt_of(router, worker)
    client.create(model="sim", input=[rules, user("weather?"), *first["output"], result], tools=[READ])
    assert prompt_of(router, worker) == continued
    assert router.get(f"/v1/responses/{second['id']}").status == 404
    wait_until(lambda: router.metric("warmroute_open_body_bytes") == 0)


@pytest.mark.parametrize("way", ["socket", "chain", "references"])
def test_a_turn_without_its_history_takes_it_from_the_conversation_cache(router, worker, client, way):
    worker.script(Reply(reasoning="think", tool_calls=[ToolCall("read")], repeat=True))
    new = [{"type": "message", "role": "user", "content": way, "ignored": " " * 9000}]  # worth keeping
    history, named, previous_id = [], [], None
    before = router.metric("warmroute_conversation_cache_hits_total")
    with open_socket(router) as socket:
        for number in range(5):
            body = {"input": new, "previous_response_id": previous_id, "tools": [READ]}
            if way == "references":
                body = {"input": named + new, "tools": [READ]}
            reply = turn(socket, **body) if way == "socket" else router.post("/v1/responses", body).json()
            assert reply["previous_response_id"] == body.get("previous_response_id")
            history += new
            counted = router.post("/v1/responses/input_tokens", {"input": history, "tools": [READ]}).json()
            assert counted["input_tokens"] == reply["usage"]["input_tokens"]
            history += reply["output"]
            named += new + [{"type": "item_reference", "id": item["id"]} for item in reply["output"]]
            result = {"call_id": reply["output"][-1]["call_id"], "output": f"<{number}>"}
            new, previous_id = [{"type": "function_call_output", **result}], reply["id"]
    assert router.metric("warmroute_conversation_cache_hits_total") >= before + 3
    if way == "chain":
        assert len(list(client.input_items.list(previous_id))) == len(history) - 2
        bad = router.post("/v1/responses", {"input": [{"role": "user"}], "previous_response_id": previous_id})
        assert bad.json()["error"]["param"] == "input[0]"
    assert "changed a request" not in router.process.output()


def test_the_sdk_speaks_to_the_socket_and_continues_a_stored_response(router, worker, client):
    worker.script("yes", "all")
    stored = client.create(model="sim", input="weather?")
    with client.connect(websocket_connection_options={"proxy": None}) as connection:
        connection.response.create(model="sim", input="more", previous_response_id=stored.id)
        last = next(event for event in connection if event.type in ENDS)
    assert client.retrieve(last.response.id).output_text == "all"
    assert "weather?" in prompt_of(router, worker)


def test_a_socket_outlives_its_errors_and_forgets_what_failed(router, worker):
    with open_socket(router) as socket:
        for frame in ("{", "[]", '{"type": "response.steer"}', b"\xff"):
            socket.send(frame)
            (event,) = events_until(socket)
            assert (event["status"], event["error"]["code"]) == (400, "invalid_request")
        assert turn(socket, input="hello", model="other")["status"] == 404
        assert turn(socket, input=" the" * 3000)["error"]["code"] == "context_length_exceeded"
        first = turn(socket, input="hello", user="x" * (5 << 20))
        orphan = {"type": "function_call_output", "call_id": "nowhere", "output": "22"}
        assert "nowhere" in turn(socket, previous_response_id=first["id"], input=[orphan])["error"]["message"]
        forgotten = turn(socket, previous_response_id=first["id"], input="more")
        assert (forgotten["status"], forgotten["error"]["code"]) == (400, "previous_response_not_found")
    with pytest.raises(InvalidStatus, match="401"):
        open_socket(router, "wrong")


def test_a_frame_counts_against_the_routers_memory_while_it_arrives(router):
    with open_socket(router) as socket:
        with contextlib.suppress(OSError):
            for fragment in range(20):
                with socket.protocol_mutex:  # or the answer to a ping could land inside the frame
                    socket.socket.sendall(
                        struct.pack("!BBQI", fragment == 0, 0xFF, 1 << 20, 0) + b" " * (1 << 20)
                    )
        assert events_until(socket)[0]["error"]["code"] == "overloaded"
    wait_until(lambda: router.metric("warmroute_open_body_bytes") == 0)


def test_requests_on_a_socket_wait_their_turn(router, worker):
    texts = [f"the {number}" for number in range(20)]
    worker.script(*texts)
    with open_socket(router) as socket:
        for text in texts:
            send(socket, input=text, stream_id="lane")
        replies = [events_until(socket) for _ in texts]
    assert [check_response_events(events)["output"][0]["content"][0]["text"] for events in replies] == texts
    assert {event["stream_id"] for events in replies for event in events} == {"lane"}


def test_an_interrupt_or_a_close_aborts_the_workers_request(router, worker):
    worker.script(Reply(text=" the" * 200, repeat=True))
    worker.faults(die_after_tokens=20, death="silence")
    with open_socket(router) as socket:
        send(socket, input="weather?")
        response_id = events_until(socket, ["response.output_text.delta"])[0]["response"]["id"]
        events_until(socket, ["response.in_progress"])  # a keep-alive
        socket.send(json.dumps({"type": "response.interrupt", "response_id": response_id}))
        assert events_until(socket)[-1]["response"]["incomplete_details"] == {"reason": "interrupted"}
        send(socket, input="more", previous_response_id=response_id)
        events_until(socket, ["response.output_text.delta"])
        assert router.workers()[worker.url]["inflight"] == 1
    wait_until(lambda: router.workers()[worker.url]["inflight"] == 0)


@pytest.mark.parametrize("has_reached_worker", [False, True])
def test_an_interrupt_before_the_first_token_ends_the_turn(router, worker, has_reached_worker):
    worker.faults(hang=True)
    with open_socket(router) as socket:
        send(socket, input="weather?")
        if has_reached_worker:
            wait_until(worker.open_requests)
        socket.send(json.dumps({"type": "response.interrupt"}))
        events = events_until(socket)
        assert [event["type"] for event in events].count("response.created") == 1
        response = events[-1]["response"]
        assert (response["incomplete_details"], response["output"]) == ({"reason": "interrupted"}, [])
        worker.faults()
        assert turn(socket, input="more", previous_response_id=response["id"])["status"] == "completed"


def test_rerank_and_score_are_routed_and_counted(router, worker):
    documents = ["the world", "the weather in Oslo", {"text": "hello"}]
    before = router.metric("warmroute_requests_total", status="200")
    for path in ("/v1/rerank", "/rerank"):
        answer = router.post(
            path, {"model": "sim", "query": "weather in Oslo", "documents": documents, "top_n": 2}
        )
        results = answer.json()["results"]
        assert (len(results), results[0]["index"], results[0]["document"]["text"]) == (2, 1, documents[1])
        assert (answer.headers["x-warmroute-worker"], answer.json()["model"]) == (worker.url, "sim")
        record = router.get(f"/admin/requests/{answer.headers['x-request-id']}", router.admin_headers).json()
        assert record["prompt_tokens"] == answer.json()["usage"]["prompt_tokens"] > 0
    for path, first, second in (("/score", "text_1", "text_2"), ("/v1/score", "queries", "items")):
        scores = router.post(path, {first: "weather in Oslo", second: documents[:2]}).json()["data"]
        assert [entry["index"] for entry in scores] == [0, 1]
        assert scores[0]["score"] < scores[1]["score"]
    assert router.metric("warmroute_requests_total", status="200") == before + 4
    many = {"query": "hello", "documents": [" the" * 500] * 10}  # more than one context, all together
    assert router.post("/rerank", many).status == 200
    for body in ({"query": "a"}, {"query": "a", "documents": []}, {"query": ["a"], "documents": [1]}):
        assert router.post("/rerank", body).status == 400
    assert router.post("/score", {"text_1": ["a", "b"], "text_2": ["c"]}).status == 400


def test_a_drain_finishes_the_turn_and_then_sends_the_client_elsewhere(router, worker):
    """The last test: it stops the router."""
    worker.faults(hang=True)
    with open_socket(router) as socket:
        send(socket, input="hello")
        events_until(socket, ["response.in_progress"])
        router.process.popen.terminate()
        wait_until(lambda: "draining" in router.process.output())
        send(socket, input="more")
        worker.faults()
        assert events_until(socket)[-1]["type"] == "response.completed"
        assert events_until(socket)[0]["error"]["code"] == "websocket_connection_limit_reached"
        with pytest.raises(ConnectionClosed):
            socket.recv(60)
    assert router.process.popen.wait(60) == 0
    assert "Traceback" not in router.process.output()


def test_a_response_repeats_the_sampling_that_its_model_defaults_to(tmp_path):
    model = tiny_model(tmp_path)
    file = tmp_path / "generation_config.json"
    given = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(given | {"temperature": 0.6, "top_p": 0.95}))
    with Cluster(model) as cluster:
        cluster.add_worker()
        router = cluster.add_router()
        for asked, echoed in (({}, (0.6, 0.95)), ({"temperature": 1, "top_p": 0.5}, (1, 0.5))):
            reply = router.post("/v1/responses", {"model": "sim", "input": "Hi", **asked}).json()
            assert (reply["temperature"], reply["top_p"]) == echoed
