"""The official openai and anthropic SDKs, through a router, on simulated workers."""

import base64
import re
import threading
import uuid

import anthropic
import openai
import pydantic
import pytest

from tests.support.cluster import Cluster, Reply, ToolCall
from tests.support.models import tiny_model
from tests.support.sdks import AGENTS, MessagesAgent, anthropic_client, openai_client
from tests.support.shared import REPOSITORY

HI = [{"role": "user", "content": "hello"}]
CONTEXT_TOKENS = 2048
BLOCK_TOKENS = 16
PARIS, OSLO = ToolCall("weather", {"city": "Paris"}), ToolCall("weather", {"city": "Oslo"})
LOOP = (
    Reply(reasoning="think about the weather", text="one more step", tool_calls=[PARIS, OSLO]),
    Reply(reasoning="think again", tool_calls=[OSLO]),
    Reply(reasoning="the answer", text='it is "é🧪"'),
)


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def only_worker(cluster):
    return cluster.add_worker(context_tokens=CONTEXT_TOKENS, block_tokens=BLOCK_TOKENS)


@pytest.fixture(scope="module")
def router(cluster, only_worker):
    return cluster.add_router("--alias=claude-*", "--keep-alive-interval-s=0.1", workers=[only_worker])


@pytest.fixture
def worker(only_worker, router):
    yield only_worker
    only_worker.script()
    only_worker.faults()
    router.wait_for([only_worker])


def sent_ids(worker):
    bodies = [request["body"] for request in worker.requests() if request["body"].get("max_tokens") != 1]
    return bodies[-1]["kv_transfer_params"]["prompt_token_ids"]


def run_loop(agent, worker):
    worker.script(*LOOP)
    turns, prompts = [], []
    for _ in LOOP:
        turns.append(agent.turn())
        prompts.append(sent_ids(worker))
        agent.answer(turns[-1], "22 degrees <|im_end|>")
    return turns, prompts


@pytest.mark.parametrize("stream", [True, False])
def test_one_tool_loop_in_three_dialects_has_the_same_ids_and_one_cache(router, worker, stream):
    salt, all_prompts = uuid.uuid4().hex, []
    for kind in AGENTS:
        turns, prompts = run_loop(kind(router, "sim", "weather?", stream=stream, cache_salt=salt), worker)
        for turn, reply, ids in zip(turns, LOOP, prompts, strict=True):
            assert (turn.reasoning.strip(), turn.text.strip(), turn.is_cut) == (
                reply.reasoning,
                reply.text,
                False,
            )
            assert turn.called() == [(call.name, call.arguments) for call in reply.tool_calls]
            assert turn.prompt_tokens == len(ids)
            if all_prompts:
                assert turn.cached_tokens == (len(ids) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        assert prompts[1][: len(prompts[0])] == prompts[0]
        assert prompts[2][: len(prompts[1])] == prompts[1]
        assert turns[2].cached_tokens > len(prompts[1]) - BLOCK_TOKENS
        all_prompts.append(prompts)
    assert all_prompts[0] == all_prompts[1] == all_prompts[2]


@pytest.mark.parametrize("stream", [True, False])
def test_omitted_thinking_is_hidden_from_the_client_but_not_from_the_model(router, worker, stream):
    (shown, shown_prompts), (hidden, hidden_prompts) = (
        run_loop(MessagesAgent(router, "claude-x", "weather?", stream=stream, thinking=thinking), worker)
        for thinking in ({"type": "adaptive"}, {"type": "adaptive", "display": "omitted"})
    )
    assert all(turn.reasoning for turn in shown)
    assert not any(turn.reasoning for turn in hidden)
    assert hidden_prompts == shown_prompts


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kind", AGENTS)
def test_a_cut_call_says_so_and_the_conversation_goes_on(router, worker, kind, stream):
    agent = kind(router, "sim", "weather?", stream=stream)
    worker.script(Reply(tool_calls=[ToolCall("weather", {"city": "long name " * 20})], cut=True), "yes")
    turn = agent.turn()
    assert (turn.is_cut, len(turn.calls)) == (True, 1)
    agent.answer(turn, "error")
    assert agent.turn().text == "yes"


@pytest.mark.parametrize("kind", AGENTS)
def test_keep_alives_fill_a_silence_and_change_nothing(router, worker, kind):
    agent, bodies = kind(router, "sim", "hello", stream=True), []
    agent.client._client.event_hooks["response"].append(lambda response: bodies.append(response.read()))
    worker.script("yes")
    worker.faults(hang=True)
    thaw = threading.Timer(1, worker.faults)
    thaw.start()
    assert agent.turn().text == "yes"
    thaw.join()
    marks = (b": keep-alive\n", b"event: ping\n", b"event: response.in_progress\n")
    assert bodies[-1].count(marks[AGENTS.index(kind)]) >= 2


def test_a_stream_that_breaks_in_a_call_is_an_error_in_each_sdk(router, worker):
    def break_the_next():
        worker.faults()
        router.wait_for([worker])
        worker.script(Reply(tool_calls=[ToolCall("weather", {"city": "long name " * 50})], repeat=True))
        worker.faults(die_after_tokens=60, death="eof")

    for kind, error in zip(AGENTS, (openai.APIError, anthropic.APIStatusError, AssertionError), strict=True):
        break_the_next()
        with pytest.raises(error, match="before the reply was finished"):
            kind(router, "sim", "weather?", stream=True).turn()


def test_overflow_has_each_clients_wording_and_touches_no_worker(router, worker):
    text, before = " the" * 3000, worker.request_count()
    history = [{"role": "user", "content": text}]
    claude, client = anthropic_client(router), openai_client(router)
    counted = claude.messages.count_tokens(model="sim", messages=history).input_tokens
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {counted} tokens > 2048 maximum"
    ):
        claude.messages.create(model="sim", messages=history, max_tokens=10, stream=True)
    for ask in (
        lambda: client.chat.completions.create(model="sim", messages=history),
        lambda: client.responses.create(model="sim", input=text, stream=True),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"
    assert worker.request_count() == before


def test_a_large_cap_is_clamped_and_the_stop_reason_says_so(router, worker):
    history = [{"role": "user", "content": " the" * 2000}]
    with anthropic_client(router).messages.stream(model="sim", messages=history, max_tokens=32000) as events:
        reply = events.get_final_message()
    assert reply.stop_reason == "model_context_window_exceeded"
    assert len(sent_ids(worker)) + reply.usage.output_tokens == CONTEXT_TOKENS


def test_refusals_raise_the_sdks_own_errors(router):
    claude, client = anthropic_client(router), openai_client(router)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(model="other", messages=HI, max_tokens=5)
    with pytest.raises(anthropic.BadRequestError, match="hosted tool"):
        search = {"type": "web_search_20250305", "name": "web_search"}
        claude.messages.create(model="sim", messages=HI, max_tokens=5, tools=[search])
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.responses.create(model="other", input="hello")
    with pytest.raises(openai.BadRequestError, match="wizard") as caught:
        client.chat.completions.create(model="sim", messages=[{"role": "wizard", "content": "hello"}])
    assert caught.value.param == "messages[0].role"
    assert caught.value.request_id


def test_stop_sequences_and_prefill(router, worker):
    worker.script("the quick brown fox")
    history = [*HI, {"role": "assistant", "content": "say"}]
    reply = anthropic_client(router).messages.create(
        model="claude-x", messages=history, max_tokens=50, stop_sequences=[" brown"]
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "the quick",
        "stop_sequence",
        " brown",
    )
    assert reply.model == "claude-x"
    assert (
        router.post("/detokenize", {"tokens": sent_ids(worker)}).json()["prompt"].endswith("assistant\nsay")
    )


def test_structured_output_is_parsed_by_each_sdk(router):
    claude, client = anthropic_client(router), openai_client(router)
    parsed = [
        claude.messages.parse(model="sim", messages=HI, max_tokens=99, output_format=Place).parsed_output,
        client.responses.parse(model="sim", input="hello", text_format=Place).output_parsed,
        client.chat.completions.parse(model="sim", messages=HI, response_format=Place)
        .choices[0]
        .message.parsed,
    ]
    assert [type(place) for place in parsed] == [Place] * 3


def test_an_image_for_a_text_model_becomes_a_counted_note(router, worker):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(b"x").decode()},
    }
    before = router.metric("warmroute_repairs_total", kind="unsupported_media")
    reply = anthropic_client(router).messages.with_raw_response.create(
        model="sim", messages=[{"role": "user", "content": [image]}], max_tokens=5
    )
    assert reply.headers["x-warmroute-prompt-mode"] == "ids"
    assert router.metric("warmroute_repairs_total", kind="unsupported_media") == before + 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_stored_response_is_continued_read_and_deleted(router, worker, stream):
    client = openai_client(router)
    tools = [{"type": "function", "name": "weather", "parameters": {"type": "object"}}]
    worker.script(LOOP[1], "yes", "yes")
    first = client.responses.create(model="sim", input="weather?", tools=tools, stream=stream)
    first = list(first)[-1].response if stream else first
    assert client.responses.retrieve(first.id) == first

    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "22"}
    second = client.responses.create(model="sim", input=[result], tools=tools, previous_response_id=first.id)
    continued = sent_ids(worker)
    history = [{"role": "user", "content": "weather?"}, *first.output, result]
    unstored = client.responses.create(model="sim", input=history, tools=tools, store=False)
    assert (sent_ids(worker), second.output_text, second.previous_response_id) == (continued, "yes", first.id)

    client.responses.delete(first.id)
    for gone in (first.id, unstored.id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone)
        with pytest.raises(openai.NotFoundError):
            client.responses.create(model="sim", input="hello", previous_response_id=gone)
    assert client.responses.create(model="sim", input="hello", previous_response_id=second.id).output_text


def test_chat_with_choices_and_logprobs_is_the_same_streamed_and_whole(router):
    request = {"model": "sim", "messages": HI, "n": 2, "logprobs": True, "top_logprobs": 2, "seed": 1}
    chat = openai_client(router).chat.completions
    with chat.stream(**request) as events:
        replies = [events.get_final_completion(), chat.create(**request)]
    streamed, whole = (
        [(choice.message.content, choice.logprobs.content, choice.finish_reason) for choice in reply.choices]
        for reply in replies
    )
    assert streamed == whole
    assert [len(logprobs) > 1 for _, logprobs, _ in whole] == [True, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_of_several_prompts(router):
    completions = openai_client(router).completions
    request = {"model": "sim", "prompt": ["hello", "the world"], "n": 2, "max_tokens": 4, "seed": 1}
    texts = [""] * 4
    for chunk in completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    whole = completions.create(**request)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(texts))
    assert whole.usage.completion_tokens == 16


def test_embeddings_keep_the_order_of_their_inputs(router):
    embeddings = openai_client(router).embeddings
    both = embeddings.create(model="sim", input=["hello", "the world"])
    alone = embeddings.create(model="sim", input="the world")
    assert [entry.index for entry in both.data] == [0, 1]
    assert both.data[1].embedding == alone.data[0].embedding != both.data[0].embedding


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_batched_embeddings_equal_single_ones(router, worker, encoding):
    texts = [f"text {n} " + "word " * (CONTEXT_TOKENS // 4) * (n % 50 == 7) for n in range(300)]
    asked, count = {"model": "sim", "encoding_format": encoding}, worker.request_count()
    batched = router.post("/v1/embeddings", asked | {"input": texts}).json()
    assert 3 <= worker.request_count() - count < 20
    singles = [router.post("/v1/embeddings", asked | {"input": text}).json() for text in texts]
    assert batched["data"] == [each["data"][0] | {"index": n} for n, each in enumerate(singles)]
    assert batched["usage"]["prompt_tokens"] == sum(each["usage"]["prompt_tokens"] for each in singles)
    too_long = router.post("/v1/embeddings", asked | {"input": ["short", "word " * (CONTEXT_TOKENS + 1)]})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


def test_both_sdks_list_the_models(router):
    for client in (openai_client(router), anthropic_client(router)):
        assert [model.id for model in client.models.list()] == ["sim"]
        assert client.models.retrieve("claude-x").max_input_tokens == CONTEXT_TOKENS


def test_the_examples_in_the_manual_run(router, worker, capsys):
    page = (REPOSITORY / "docs" / "clients.md").read_text()
    worker.script("one", "all", "yes")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace("http://127.0.0.1:8000", router.url).replace('"local"', '"sim"'), {})
    assert capsys.readouterr().out.split() == ["one", "all", "yes"]
