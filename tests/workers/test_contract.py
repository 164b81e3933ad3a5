"""What the router relies on in a worker. Every test runs on the simulation, on vLLM's CPU build with a real
model, and on the newest vLLM with none."""

import itertools
import uuid
from array import array

import msgspec
import pytest
import zmq

from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.real import BLOCK_TOKENS, CACHE_TOKENS, empty_caches

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
HELLO = [{"role": "user", "content": "Say hello."}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
CPU_BUILD = pytest.param("vllm", marks=pytest.mark.vllm)
NEWEST = pytest.param("newest", marks=[pytest.mark.vllm, pytest.mark.newest_vllm])


@pytest.fixture(scope="module", params=["sim", CPU_BUILD, NEWEST])
def worker(request, tmp_path_factory):
    if request.param == "newest":
        yield request.getfixturevalue("newest_worker")
        return
    if request.param == "vllm":
        yield request.getfixturevalue("real_workers")[0]
        return
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        blocks = CACHE_TOKENS // BLOCK_TOKENS + 1
        yield cluster.add_worker(block_tokens=BLOCK_TOKENS, block_count=blocks, time_scale=0.2)


def ids(count, first=300):
    """Ids that both vocabularies have."""
    return [first + position % 250 for position in range(count)]


def complete(worker, prompt, **fields):
    answer = worker.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 1, "temperature": 0, **fields})
    assert answer.status == 200, answer.body
    return answer.json()


def cached(worker, prompt, salt):
    return complete(worker, prompt, cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"]


def new_salt():
    return uuid.uuid4().hex


def replay(worker, start=0):
    """The replay socket's batches from `start`, as (sequence, events)."""
    source = worker.get("/kv_event_sources").json()["0"]
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(source["replay_endpoint"])
        socket.send_multipart([b"", start.to_bytes(8, "big")])
        batches = []
        while (frames := socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            assert frames[:2] == [b"", source["topic"].encode()]
            batches.append((int.from_bytes(frames[2], "big"), msgspec.msgpack.decode(frames[3])[1]))
        return batches


def events_through(worker, salt, start=0):
    """The events from `start`, once the first block with this salt is among them."""

    def arrived():
        events = [event for _, batch in replay(worker, start) for event in batch]
        return any([salt] in event.get("extra_keys", []) for event in events) and events

    return wait_until(arrived)


def next_sequence(worker):
    salt = new_salt()
    cached(worker, ids(BLOCK_TOKENS + 1), salt)
    events_through(worker, salt)
    return replay(worker)[-1][0] + 1


def test_it_describes_itself(worker):
    [model] = worker.get("/v1/models").json()["data"]
    assert model["max_model_len"] == CACHE_TOKENS
    assert worker.get("/health")[::2] == (200, b"")
    assert worker.metric("vllm:cache_config_info", block_size=BLOCK_TOKENS, num_gpu_blocks=65) == 1
    assert worker.get("/nothing").json() == {"detail": "Not Found"}


def test_the_add_on_reports_its_version_and_refuses_another(worker):
    info = worker.get("/warmroute/info").json()
    assert info["format"] == 1
    assert info["tool_parser"]
    assert info["simulated"] == (info["engine"] == "sim")
    assert worker.get("/warmroute/info").json()["boot_id"] == info["boot_id"]
    body = {"prompt": ids(3), "max_tokens": 1}
    assert (
        worker.post(COMPLETIONS, body, {"x-warmroute-render-version": info["render_version"]}).status == 200
    )
    refusal = worker.post(COMPLETIONS, body, {"X-Warmroute-Render-Version": "0-other"})
    assert refusal.status == 409
    assert refusal.headers["x-warmroute-render-version"] == info["render_version"]
    assert info["render_version"] in refusal.json()["error"]["message"]
    assert "0-other" in refusal.json()["error"]["message"]


def test_chat_runs_the_ids_given_unless_it_must_echo(worker):
    body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
    rendered = worker.post("/tokenize", {"messages": HELLO}).json()["tokens"]
    with_ids = body | {"kv_transfer_params": {"prompt_token_ids": ids(5)}}
    assert worker.post(CHAT, with_ids).json()["prompt_token_ids"] == ids(5)
    assert worker.post(CHAT, with_ids | {"echo": True}).json()["prompt_token_ids"] == rendered
    assert worker.post(CHAT, body | {"prompt_token_ids": ids(5)}).json()["prompt_token_ids"] == rendered
    assert "Say hello." in worker.post("/detokenize", {"tokens": rendered}).json()["prompt"]


def test_a_chat_stream_is_the_whole_reply_in_pieces(worker):
    body = {"messages": HELLO, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    whole, answer = worker.post(CHAT, body).json(), worker.post(CHAT, body | STREAM)
    first, *pieces, last = answer.events()
    assert answer.headers["content-type"].startswith("text/event-stream")
    assert answer.body.endswith(b"\n\ndata: [DONE]\n\n")
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    choices = [piece["choices"][0] for piece in pieces]
    assert "".join(each["delta"]["content"] for each in choices) == whole["choices"][0]["message"]["content"]
    assert [each["finish_reason"] for each in choices] == [None] * (len(choices) - 1) + ["length"]
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"] == 4


def test_output_depends_on_the_context_alone(worker):
    options = {"ignore_eos": True, "return_token_ids": True}
    prompt = worker.post("/tokenize", {"messages": HELLO}).json()["tokens"]
    output = complete(worker, prompt, max_tokens=6, **options)["choices"][0]["token_ids"]
    assert (
        complete(worker, prompt + output[:3], max_tokens=3, **options)["choices"][0]["token_ids"]
        == output[3:]
    )


def test_stop_ids_and_stop_strings(worker):
    prompt = worker.post("/tokenize", {"messages": HELLO}).json()["tokens"]
    free = complete(worker, prompt, max_tokens=4, return_token_ids=True)["choices"][0]
    stop_id = free["token_ids"][2]
    by_id = complete(worker, prompt, max_tokens=4, stop_token_ids=[stop_id], return_token_ids=True)[
        "choices"
    ][0]
    assert (by_id["finish_reason"], by_id["stop_reason"], by_id["token_ids"][-1]) == (
        "stop",
        stop_id,
        stop_id,
    )
    stop = free["text"][3:7]
    by_text = complete(worker, prompt, max_tokens=4, stop=[stop])["choices"][0]
    assert (by_text["finish_reason"], by_text["stop_reason"]) == ("stop", stop)
    assert by_text["text"] == free["text"].partition(stop)[0]


def test_choices_and_prompts_are_numbered_together(worker):
    reply = complete(worker, [ids(3), ids(4)], n=2, temperature=1, max_tokens=2, ignore_eos=True)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (7, 8)


def test_a_completion_has_sixteen_tokens_by_default(worker):
    assert complete(worker, ids(3), max_tokens=None, ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_a_named_tool_is_called_and_finishes_as_stop(worker, request):
    choice = {"type": "function", "function": {"name": "weather"}}
    body = {"messages": HELLO, "tools": [WEATHER], "tool_choice": choice, "temperature": 0, "max_tokens": 100}
    if request.node.callspec.id == "newest":
        # No model runs there, so no grammar can steer it. It is told what to write.
        text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call><|im_end|>'
        body["vllm_xargs"] = {"reply_ids": worker.post("/tokenize", {"prompt": text}).json()["tokens"]}
    choices = [event["choices"][0] for event in worker.post(CHAT, body | {"stream": True}).events()]
    opening, *rest = [call for each in choices for call in each["delta"].get("tool_calls", [])]
    assert (opening["type"], opening["index"], opening["function"]["name"]) == ("function", 0, "weather")
    arguments = "".join(call["function"].get("arguments", "") for call in [opening, *rest])
    assert msgspec.json.decode(arguments) == {"city": "Paris"}
    assert choices[-1]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"max_tokens": 0}, 400),
        ({"max_tokens": CACHE_TOKENS + 1}, 400),
        ({"prompt": ids(CACHE_TOKENS)}, 400),
        ({"prompt": ids(CACHE_TOKENS + 1)}, 400),
        ({"prompt": []}, 400),
        ({"prompt": [5, -1]}, 400),
        ({"cache_salt": "a/b"}, 400),
        ({"temperature": -1}, 400),
        ({"model": "another"}, 404),
    ],
)
def test_faults_found_before_a_stream_starts(worker, fields, status):
    answer = worker.post(COMPLETIONS, {"prompt": ids(3), "max_tokens": 1, **STREAM, **fields})
    assert answer.status == answer.json()["error"]["code"] == status


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"prompt": [5, 999_999]}, {}),
        ({"stop_token_ids": [999_999]}, {}),
        ({"logprobs": 50}, {}),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": {"type": "no"}},
                }
            },
            {},
        ),
        ({}, {"X-data-parallel-rank": "3"}),
    ],
)
def test_faults_that_a_stream_reports_after_status_200(worker, fields, headers):
    body = {"prompt": ids(3), "max_tokens": 1, **fields}
    assert worker.post(COMPLETIONS, body, headers).status == 400
    answer = worker.post(COMPLETIONS, body | STREAM, headers)
    [event] = answer.events()
    assert (answer.status, event["error"]["code"]) == (200, 400)
    assert answer.body.endswith(b"data: [DONE]\n\n")


def test_the_hit_rule(worker):
    salt = new_salt()
    assert cached(worker, ids(100), salt) == 0
    assert cached(worker, ids(100), salt) == 96
    assert cached(worker, ids(96), salt) == 64  # the last token is always computed
    assert cached(worker, [*ids(40), *ids(40, first=301)], salt) == 32
    assert cached(worker, ids(40), new_salt()) == 0


def test_generated_blocks_are_cached(worker):
    salt = new_salt()
    reply = complete(worker, ids(30), max_tokens=4, ignore_eos=True, return_token_ids=True, cache_salt=salt)
    assert cached(worker, ids(30) + reply["choices"][0]["token_ids"], salt) == 32


def test_events_announce_blocks_and_each_copy(worker):
    start, salt, last_salt = next_sequence(worker), new_salt(), new_salt()
    for prompt, its_salt in ((ids(70), salt), (ids(70), salt), (ids(64), salt), (ids(33), last_salt)):
        cached(worker, prompt, its_salt)
    events = events_through(worker, last_salt, start)
    first, copy, _ = [event for event in events if event["type"] == "BlockStored"]
    assert first | {"block_hashes": None} == {
        "type": "BlockStored",
        "block_hashes": None,
        "parent_block_hash": None,
        "token_ids": ids(64),
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [[salt], None],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    assert [copy["parent_block_hash"], *copy["block_hashes"]] == first["block_hashes"]


def test_live_batches_are_numbered_and_equal_their_replay(worker):
    source = worker.get("/kv_event_sources").json()["0"]
    with zmq.Context.instance().socket(zmq.SUB) as socket:
        socket.linger = 0
        socket.subscribe(b"")
        socket.connect(source["endpoint"])
        wait_until(lambda: cached(worker, ids(33), new_salt()) == 0 and socket.poll(500))
        topic, sequence, payload = socket.recv_multipart()
    _, events, rank = msgspec.msgpack.decode(payload)
    assert (topic, rank) == (b"kv", 0)
    batches = replay(worker)
    assert (int.from_bytes(sequence, "big"), events) in batches
    assert all(later[0] == earlier[0] + 1 for earlier, later in itertools.pairwise(batches))
    assert replay(worker, batches[-1][0] + 1000) == []


def test_eviction_takes_the_oldest_prompt_from_its_tail(worker):
    start, old, new = next_sequence(worker), new_salt(), new_salt()
    empty_caches([worker])
    cached(worker, ids(4 * BLOCK_TOKENS + 1), old)
    cached(worker, ids(CACHE_TOKENS - 2 * BLOCK_TOKENS - 1), new)  # two blocks more than are blank
    events = events_through(worker, new, start)
    events = events[events.index({"type": "AllBlocksCleared"}) + 1 :]
    removed = [event["block_hashes"] for event in events if event["type"] == "BlockRemoved"]
    assert removed == [[each] for each in events[0]["block_hashes"][:1:-1]]
    assert cached(worker, ids(2 * BLOCK_TOKENS + 1), old) == 2 * BLOCK_TOKENS


def test_a_hang_up_aborts_the_request(worker):
    generated = worker.metric("vllm:generation_tokens_total")
    body = {"prompt": ids(3), "max_tokens": 2000, "ignore_eos": True, **STREAM}
    with worker.open("POST", COMPLETIONS, body) as response:
        assert response.readline().startswith(b"data: ")
        wait_until(lambda: worker.metric("vllm:num_requests_running") == 1)
        assert worker.metric("vllm:kv_cache_usage_perc") > 0
        assert worker.post("/reset_prefix_cache").json() == {"success": False}
    wait_until(lambda: worker.metric("vllm:num_requests_running") == 0)
    assert worker.metric("vllm:generation_tokens_total") - generated < 2000
    assert worker.metric("vllm:kv_cache_usage_perc") == 0


def test_an_interval_sends_the_first_token_and_the_end_at_once(worker):
    body = {"prompt": ids(3), "max_tokens": 7, "ignore_eos": True, "return_token_ids": True, "priority": -1}
    events = worker.post(COMPLETIONS, body | {"stream": True, "stream_interval": 4}).events()
    assert [len(event["choices"][0]["token_ids"]) for event in events] == [1, 4, 2]
    assert worker.post(COMPLETIONS, body | {"stream_interval": 0}).status == 400


def test_chat_takes_packed_ids_only_with_their_header(worker):
    body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
    text = msgspec.json.encode(body | {"kv_transfer_params": {"prompt_token_ids": "packed"}})
    packed, header = array("I", ids(5)).tobytes() + text, {"x-warmroute-packed-ids": "5"}
    assert worker.get("/warmroute/info").json()["packed_ids"]
    assert worker.post(CHAT, packed, header).json()["prompt_token_ids"] == ids(5)
    assert [worker.post(CHAT, each).status for each in (packed, text)] == [400, 400]
