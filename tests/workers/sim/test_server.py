"""What only the simulated worker does: filler text, scripted replies and faults."""

import base64
import contextlib
import http.client
import json
import math
from array import array

import jsonschema
import msgspec
import pytest
import zmq

from tests.support.cluster import Cluster, Reply, Server, ToolCall, free_port_run, wait_until
from tests.support.models import shared_model, tiny_model
from tests.workers.test_contract import CHAT, COMPLETIONS, HELLO, STREAM, cached, ids, replay
from warmroute.errors import SetupError
from warmroute.prompt.renderer import load_renderer
from warmroute_workers.sim.server.schema import example
from warmroute_workers.sim.server.writer import REPLY_TOKENS

THINK = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model")), fast_engines=False) as cluster:
        yield cluster


@pytest.fixture
def worker(cluster):
    return cluster.add_worker()


def chat(worker, **fields):
    answer = worker.post(CHAT, {"messages": HELLO, "return_token_ids": True, **fields})
    assert answer.status == 200, answer.body
    return answer.json()


def message(worker, **fields):
    return chat(worker, **fields)["choices"][0]["message"]


def streamed(worker, **fields):
    events = worker.post(CHAT, {"messages": HELLO, "stream": True, **fields}).events()
    return [event["choices"][0] for event in events]


@pytest.mark.parametrize("fields", [{}, THINK])
def test_a_reply_goes_on_the_same_from_any_point_on_any_worker(cluster, worker, fields):
    whole, other = chat(worker, **fields), cluster.add_worker()
    prompt, output = whole["prompt_token_ids"], whole["choices"][0]["token_ids"]
    text = load_renderer(cluster.settings).checkpoint.vocabulary.decode
    # A client receives words, so no reply is ever continued from inside the markup around them.
    points = [count for count in range(1, len(output)) if text(output[:count])[-1].isalpha()]
    assert len(points) >= REPLY_TOKENS
    for count in points:
        rest = chat(other, kv_transfer_params={"prompt_token_ids": prompt + output[:count]}, **fields)
        assert rest["choices"][0]["token_ids"] == output[count:]


@pytest.mark.parametrize("vocabulary", ["tiny", "letters", "smollm2", "mistral-7b"])
def test_filler_encodes_back_to_its_own_tokens(cluster, tmp_path, vocabulary):
    if vocabulary == "letters":
        definition = json.loads((tiny_model(tmp_path) / "tokenizer.json").read_text())
        definition["model"]["merges"] = definition["model"]["merges"][:12]
        model = tiny_model(tmp_path, files={"tokenizer.json": definition})
    else:
        model = cluster.settings.model if vocabulary == "tiny" else shared_model(vocabulary, "smollm2")
    settings = msgspec.structs.replace(cluster.settings, model=str(model))
    [choice] = chat(cluster.add_worker(render={"model": str(model)}))["choices"]
    assert len(choice["token_ids"]) == REPLY_TOKENS + 1
    text = choice["message"]["content"]
    assert load_renderer(settings).encoder.encode_continuation(text).tolist() == choice["token_ids"][:-1]


def test_filler_differs_with_the_first_id_of_a_long_prompt_and_with_the_choice(worker):
    prompts = [[first, *ids(500)] for first in (300, 301)]
    choices = worker.post(COMPLETIONS, {"prompt": prompts, "n": 2}).json()["choices"]
    assert len({choice["text"] for choice in choices}) == 4


def test_ignore_eos_and_min_tokens_lengthen_a_reply(worker):
    assert chat(worker, max_tokens=300, ignore_eos=True)["usage"]["completion_tokens"] == 300
    assert chat(worker, min_tokens=100)["usage"]["completion_tokens"] == 101


def test_it_reasons_when_asked_and_leaks_it_without_a_parser(cluster, worker):
    parsed = message(worker, **THINK)
    assert message(worker)["reasoning"] is None
    leaked = message(cluster.add_worker(reasoning_parser=None), **THINK)
    assert leaked["content"] == f"<think>\n{parsed['reasoning']}\n</think>\n\n{parsed['content']}"


def test_a_scripted_reply_whole_and_streamed(worker):
    calls = [ToolCall("read", {"path": "é😀"}), ToolCall("run", "{broken")]
    worker.script(Reply(reasoning="Hmm, 思考.", text="Two calls 👀", tool_calls=calls, repeat=True))
    whole, choices = chat(worker)["choices"][0], streamed(worker)
    deltas = [choice["delta"] for choice in choices]
    assert whole["finish_reason"] == choices[-1]["finish_reason"] == "tool_calls"
    for key, text in (("reasoning", "Hmm, 思考."), ("content", "Two calls 👀")):
        assert whole["message"][key] == "".join(delta.get(key) or "" for delta in deltas) == text
    pieces = [call for delta in deltas for call in delta.get("tool_calls", [])]
    for index, expected in enumerate([("read", '{"path": "é😀"}'), ("run", "{broken")]):
        opening, *rest = [piece["function"] for piece in pieces if piece["index"] == index]
        assert (opening["name"], "".join(piece["arguments"] for piece in rest)) == expected
        assert tuple(whole["message"]["tool_calls"][index]["function"].values()) == expected


def test_a_cut_call_stays_open(worker):
    arguments = '{"path": "a file with a long name"}'
    worker.script(Reply(tool_calls=[ToolCall("read", arguments)], cut=True))
    [choice] = chat(worker)["choices"]
    sent = choice["message"]["tool_calls"][0]["function"]["arguments"]
    assert choice["finish_reason"] == "length"
    assert 0 < len(sent) < len(arguments)
    assert arguments.startswith(sent)


def test_scripted_replies_wait_for_their_request(worker):
    filler = message(worker)["content"]
    worker.script(Reply(text="for Paris", when="Paris"), "first", "second")
    chat(worker, max_tokens=1)  # as a probe
    assert [message(worker)["content"] for _ in range(3)] == ["first", "second", filler]
    assert message(worker, messages=[{"role": "user", "content": "In Paris"}])["content"] == "for Paris"


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": ["string", "null"], "minLength": 12},
        {"type": "array", "minItems": 2, "items": {"type": "integer", "exclusiveMinimum": 7}},
        {"type": "number", "maximum": -2.5},
        {
            "$defs": {"node": {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}},
            "properties": {"a": {"$ref": "#/$defs/node"}, "b": {"const": 3}, "c": {"type": "boolean"}},
            "required": ["a", "b", "c"],
        },
    ],
)
def test_a_grammar_gives_a_value_of_its_schema(worker, schema):
    jsonschema.validate(example(schema), schema)
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert json.loads(message(worker, response_format=shape)["content"]) == example(schema)


def test_tools_need_a_parser(cluster, worker):
    tools = [{"type": "function", "function": {"name": "read"}}]
    assert chat(worker, tools=tools, tool_choice="required")["choices"][0]["finish_reason"] == "tool_calls"
    refusal = cluster.add_worker(tool_parser=None).post(CHAT, {"messages": HELLO, "tools": tools})
    assert refusal.status == 400
    assert "--tool-call-parser" in refusal.json()["error"]["message"]


def test_embeddings_are_unit_vectors_of_the_input(worker):
    first, same, other = worker.post("/v1/embeddings", {"input": ["a", "a", "b"]}).json()["data"]
    assert first["embedding"] == same["embedding"] != other["embedding"]
    assert math.hypot(*first["embedding"]) == pytest.approx(1)
    [packed] = worker.post("/v1/embeddings", {"input": "a", "encoding_format": "base64"}).json()["data"]
    assert array("f", base64.b64decode(packed["embedding"])).tolist() == first["embedding"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"messages": 3}', b'{"messages": [{}]}', b'{"messages": [{"content": [1]}]}', b"\xff"],
)
def test_a_malformed_body_is_a_400(worker, body):
    assert worker.post(CHAT, body).status == 400


@pytest.mark.parametrize("death", ["reset", "error", "silence", "eof"])
def test_dying_after_some_tokens(worker, death):
    worker.faults(die_after_tokens=3, death=death)
    with worker.open("POST", CHAT, {"messages": HELLO, **STREAM}, timeout_s=0.5) as response:
        lines = [response.readline() for _ in range(8)]
        assert [json.loads(line[6:])["choices"][0]["finish_reason"] for line in lines[::2]] == [None] * 4
        if death in ("reset", "silence"):
            with pytest.raises(http.client.IncompleteRead if death == "reset" else TimeoutError):
                response.read()
        else:
            rest = response.read()
            assert (b'"code":500' in rest and rest.endswith(b"[DONE]\n\n")) if death == "error" else not rest
    wait_until(lambda: worker.open_requests() == 0)


def test_a_hang_leaves_health_green_and_can_end(worker):
    worker.faults(hang=True)
    with worker.open("POST", CHAT, {"messages": HELLO, **STREAM}) as response:
        assert worker.get("/health").status == 200
        assert worker.open_requests() == 1
        assert worker.metric("vllm:generation_tokens_total") == 0
        worker.faults()
        assert response.read().endswith(b"[DONE]\n\n")


def test_faults_that_show_at_once(worker):
    worker.faults(status=500, unhealthy=True)
    assert (worker.post(CHAT, {"messages": HELLO}).status, worker.get("/health").status) == (500, 503)
    worker.faults(only_done=True)
    assert worker.post(CHAT, {"messages": HELLO, **STREAM}).body == b"data: [DONE]\n\n"
    worker.faults(ignore_ids=True)
    assert chat(worker, kv_transfer_params={"prompt_token_ids": ids(3)})["prompt_token_ids"] != ids(3)
    assert worker.request_count() == len(worker.requests()) == 3
    assert worker.request("PUT", "/sim/faults", {"hnag": True}).status == 400


def test_flags_give_a_stock_0_36_with_a_hybrid_cache(cluster):
    flags = "--no-enable-prompt-token-ids", "--cache-layout=3xstate,full,block=64", "--prefix-match-unit=16"
    worker = cluster.add_worker_process("--", *flags)
    assert chat(worker, kv_transfer_params={"prompt_token_ids": ids(3)})["prompt_token_ids"] != ids(3)
    prompt = ids(200)
    bodies = [{"prompt": each, "max_tokens": 1} for each in (prompt[:150], prompt, prompt[:100])]
    usages = [worker.post("/v1/completions", body).json()["usage"] for body in bodies]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 144, 0]
    assert worker.process.terminate() == 0


def test_lost_and_garbled_batches_stay_in_a_bounded_replay_buffer(cluster):
    worker = cluster.add_worker(replay_batches=3)
    with zmq.Context.instance().socket(zmq.SUB) as socket:
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.subscribe(b"")
        socket.connect(worker.get("/kv_event_sources").json()["0"]["endpoint"])
        wait_until(lambda: cached(worker, ids(17), str(worker.request_count())) == 0 and socket.poll(200))
        last = replay(worker)[-1][0]
        for number, fault in enumerate([{}, {"drop_events": True}, {"garble_events": True}]):
            worker.faults(**fault)
            cached(worker, ids(17), f"salt {number}")
        frames = wait_until(lambda: (got := socket.recv_multipart())[1] > (last + 1).to_bytes(8) and got)
    assert int.from_bytes(frames[1]) == last + 3
    with pytest.raises(msgspec.DecodeError):
        msgspec.msgpack.decode(frames[2])
    assert [sequence for sequence, _ in replay(worker)] == [last + 1, last + 2, last + 3]


def test_ranks_and_adapters_have_caches_of_their_own(cluster):
    worker = cluster.add_worker(ranks=2, adapters=["tuned"])

    def hit(rank, model):
        body = {"model": model, "prompt": ids(20), "max_tokens": 1}
        reply = worker.post(COMPLETIONS, body, {"X-data-parallel-rank": str(rank)}).json()
        assert reply["model"] == model
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [hit(0, "sim"), hit(1, "sim"), hit(0, "tuned"), hit(0, "tuned"), hit(1, "sim")] == [
        0,
        0,
        0,
        16,
        16,
    ]
    assert list(worker.get("/kv_event_sources").json()) == ["0", "1"]
    assert [each["parent"] for each in worker.get("/v1/models").json()["data"]] == [None, "sim"]
    assert [batch[0]["lora_name"] for _, batch in replay(worker)] == [None, "tuned"]


def test_it_can_stand_for_a_stock_worker(cluster):
    worker = cluster.add_worker(addon=False, events=False, reports_cached_tokens=False)
    reply = worker.post(CHAT, {"messages": HELLO}, {"x-warmroute-render-version": "0-other"}).json()
    assert "prompt_tokens_details" not in reply["usage"]
    assert "simulated" in reply["system_fingerprint"]
    assert worker.get("/warmroute/info").status == 404
    assert worker.get("/kv_event_sources").json() == {}


def test_a_restart_is_a_new_life(worker):
    boot_id = worker.get("/warmroute/info").json()["boot_id"]
    cached(worker, ids(20), "salt")
    worker.restart()
    assert worker.get("/warmroute/info").json()["boot_id"] != boot_id
    assert cached(worker, ids(20), "salt") == 0


def test_a_context_that_the_cache_cannot_hold_is_refused(cluster):
    with pytest.raises(SetupError, match="--max-model-len is 100, but the cache holds 48"):
        cluster.add_worker(block_count=4, context_tokens=100)


def test_the_command_takes_vllms_flags_and_stops_cleanly(cluster):
    port = free_port_run(4)
    flags = [
        "--block_size",
        "8",
        "--max-model-len=1k",
        "-dp",
        "2",
        "--lora-modules",
        "a=x",
        "--enforce-eager",
    ]
    worker = cluster.add_worker_process("--worker-api-key=secret", f"--events-port={port}", "--", *flags)
    assert worker.get("/v1/models").status == 401
    models = Server(worker.url, {"Authorization": "Bearer secret"}).get("/v1/models").json()["data"]
    assert [(each["id"], each["max_model_len"]) for each in models] == [("sim", 1000), ("a", None)]
    assert worker.metric("vllm:cache_config_info", block_size=8) == 2
    source = worker.get("/kv_event_sources").json()["1"]
    assert (source["endpoint"], source["replay_endpoint"]) == (f"tcp://*:{port + 1}", f"tcp://*:{port + 3}")
    assert worker.process.terminate() == 0
    assert "ignores --enforce-eager" in worker.process.output()
    assert not list(cluster.folder.glob("warmroute-*"))


@pytest.mark.parametrize("interval", [2, 5, 1000])
def test_an_interval_changes_the_events_but_not_the_reply(worker, interval):
    calls = [ToolCall("weather", {"city": "Paris"}), ToolCall("time", {"zone": "CET"})]
    worker.script(Reply(reasoning="Let me see.", text="One moment, please.", tool_calls=calls, repeat=True))

    def joined(choices):
        deltas = [choice["delta"] for choice in choices]
        texts = ["".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning", "content")]
        parts = [
            (call["index"], call["function"]) for delta in deltas for call in delta.get("tool_calls", [])
        ]
        return texts, [
            "".join(t for at, part in parts if at == index for t in part.values()) for index in (0, 1)
        ]

    each, fewer = streamed(worker), streamed(worker, stream_interval=interval)
    assert joined(fewer) == joined(each)
    assert len(fewer) < len(each)


@pytest.mark.parametrize(("swallowed", "whole"), [("stream", "Lost words"), ("always", None)])
def test_a_swallowed_reply_counts_tokens_and_carries_nothing(worker, swallowed, whole):
    worker.script(Reply(text="Lost words", swallowed=swallowed, repeat=True))
    *events, last = worker.post(CHAT, {"messages": HELLO, **STREAM}).events()
    assert not any(event["choices"][0]["delta"].get("content") for event in events)
    assert last["usage"]["completion_tokens"] > 1
    assert message(worker)["content"] == whole


def test_a_lower_priority_number_goes_first(cluster):
    worker = cluster.add_worker(max_running=1, time_scale=1)
    body = {"prompt": ids(3), "max_tokens": 5000, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(worker.open("POST", COMPLETIONS, body))
        first.readline()
        stack.enter_context(worker.open("POST", COMPLETIONS, body))
        urgent = stack.enter_context(worker.open("POST", COMPLETIONS, body | {"priority": -1}))
        wait_until(lambda: worker.metric("vllm:num_requests_waiting") == 2)
        first.close()
        urgent.readline()
        assert worker.metric("vllm:num_requests_waiting") == 1


def test_an_adapters_blocks_go_by_its_name_and_path_and_outlive_it(worker):
    def hit_after_loading(path):
        adapter = {"lora_name": "blue", "lora_path": path}
        assert [worker.post("/v1/load_lora_adapter", adapter).status for _ in range(2)] == [200, 400]
        assert worker.get("/v1/models").json()["data"][1]["root"] == path
        usage = worker.post(COMPLETIONS, {"model": "blue", "prompt": ids(20)}).json()["usage"]
        assert [worker.post("/v1/unload_lora_adapter", adapter).status for _ in range(2)] == [200, 404]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [hit_after_loading(path) for path in ("/a", "/a", "/b")] == [0, 16, 0]
    assert worker.post(COMPLETIONS, {"model": "blue", "prompt": ids(20)}).status == 404


def test_rerank_orders_what_score_scores(worker):
    documents = ["a dog", "the quick fox", "a fox"]
    ranked = worker.post("/v1/rerank", {"query": "quick fox", "documents": documents, "top_n": 2}).json()
    scored = worker.post("/score", {"text_1": "quick fox", "text_2": documents}).json()
    assert [(each["document"]["text"], each["relevance_score"]) for each in ranked["results"]] == [
        (documents[at], scored["data"][at]["score"]) for at in (1, 2)
    ]
    assert ranked["usage"]["prompt_tokens"] == scored["usage"]["prompt_tokens"] > 0
    assert worker.post("/score", {"text_1": ["a", "b"], "text_2": documents}).status == 400
