import json
import random

import openai
import pytest
from anthropic.types import ModelInfo
from openai.types import Completion, Model

from tests.api.streams import (
    HI,
    KEEP_ALIVE,
    RESUMED,
    USAGE,
    arguments,
    call,
    context,
    data_of,
    end,
    event,
    feed,
    offering,
    openai_reading,
    play,
    role,
    text,
    thought,
)
from warmroute.api import models
from warmroute.api.openai import chat, completions, unstreamed
from warmroute.api.openai.tokenize import tokenize_reply
from warmroute.errors import Fault, RequestError
from warmroute.reply import Usage

ASKED = {"messages": HI, **offering("f", "sh")["chat"]}


def streamed(events, fields=None, **options):
    return play(chat.parse({**ASKED, "stream": True, **(fields or {})}), events, **options)


def folded(events, fields=None, **options):
    return json.loads(play(chat.parse({**ASKED, **(fields or {})}), events, **options))


def accumulated(stream):
    with openai_reading(stream).chat.completions.stream(model="m", messages=HI) as reader:
        reader.until_done()
        return reader.current_completion_snapshot


def test_text_events_are_the_workers_own_bytes():
    payload = (
        b'{"id": "chatcmpl-1", "model": "m", "choices": [{"delta": {"content": "\\u00e9"}}], "new": 1.50}'
    )
    assert b"data: " + payload + b"\n\n" in streamed([role(), payload, end("stop")])


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_an_alias_is_answered_by_its_own_name(separators):
    events = [role(), text('"model":"m"'), end("stop")]
    stream = streamed([json.dumps(item, separators=separators).encode() for item in events], model="gpt-5")
    assert {item["model"] for item in data_of(stream)} == {"gpt-5"}
    assert accumulated(stream).choices[0].message.content == '"model":"m"'


def test_usage_comes_only_when_asked_for():
    events = [role(), text("a", "stop")]
    assert not any("usage" in item for item in data_of(streamed(events)))
    stream = streamed(events, {"stream_options": {"include_usage": True}})
    assert stream.endswith(b"data: [DONE]\n\n")
    assert data_of(stream)[-1]["choices"] == []
    usage = accumulated(stream).usage
    assert (usage.prompt_tokens, usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (
        100,
        107,
        64,
    )


def test_a_resumed_stream_reads_as_one():
    second = [{**role(id="other"), "prompt_token_ids": [1]}, text("lo", id="other"), end("stop", id="other")]
    events = [role(), text("Hel"), KEEP_ALIVE, RESUMED, *second]
    stream = streamed(events)
    message = accumulated(stream).choices[0].message
    assert (message.role, message.content) == ("assistant", "Hello")
    assert {item["id"] for item in data_of(stream)} == {"chatcmpl-1"}
    assert b"prompt_token_ids" not in stream
    assert folded(events)["choices"][0]["message"]["content"] == "Hello"


def test_a_parser_that_repeats_itself_does_not_confuse_the_sdk():
    events = [role(), role(), call(1, "f", "c1", '{"a"'), call(1, "f", "c1", ": 1}"), end("tool_calls")]
    expected = {"name": "f", "arguments": '{"a": 1}'}
    message = accumulated(streamed(events)).choices[0].message
    (made,) = message.tool_calls
    assert (message.role, made.id, made.function.model_dump(include=set(expected))) == (
        "assistant",
        "c1",
        expected,
    )
    assert folded(events)["choices"][0]["message"]["tool_calls"] == [
        {"id": "c1", "type": "function", "function": expected}
    ]


@pytest.mark.parametrize(
    ("last", "max_tokens", "reason", "sent"),
    [
        (arguments(0, 'ld"}', "tool_calls"), 50, "tool_calls", '{"cmd": "rm build"}'),
        (end("length"), 7, "length", '{"cmd": "rm bui'),
        (end("tool_calls"), 50, "length", '{"cmd": "rm bui'),
        (arguments(0, "l", "length"), 7, "length", '{"cmd": "rm buil'),
        (arguments(0, '"}', "length"), 50, "length", '{"cmd": "rm bui'),
        (arguments(0, '"}', "tool_calls"), 7, "length", '{"cmd": "rm bui'),
    ],
)
def test_a_cut_call_is_never_closed_and_says_so(last, max_tokens, reason, sent):
    events = [role(), call(0, "sh", "c1"), arguments(0, '{"cmd": "rm bui'), last]
    for choice in (
        accumulated(streamed(events, max_tokens=max_tokens)).choices[0].model_dump(),
        folded(events, max_tokens=max_tokens)["choices"][0],
    ):
        assert choice["finish_reason"] == reason
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == sent


def test_a_broken_stream_raises_in_the_sdk():
    stream = streamed([role(), text("a")], error=RequestError("The worker died.", Fault.WORKER_FAILED))
    with pytest.raises(openai.APIError, match="The worker died"):
        accumulated(stream)


def test_folding_keeps_choices_logprobs_ids_and_unknown_fields():
    def token(word, number, **fields):
        entry = {"token": word, "logprob": -0.5, "bytes": list(word.encode()), "top_logprobs": []}
        return text(word, logprobs={"content": [entry]}, token_ids=[number], **fields)

    events = [
        {**role(index=1), "prompt_token_ids": [5, 6]},
        role(),
        thought("Hm"),
        thought("m."),
        token("x", 9, index=1),
        token("a", 1),
        token("b", 2),
        event({"citations": [1]}, new=None),
        event({"citations": [2]}, "stop", stop_reason="END", new="field"),
        {**end("length", index=1), "system_fingerprint": "fp"},
    ]
    body = play(chat.parse({"messages": HI, "n": 2}), events)
    reply = openai_reading(body).chat.completions.create(model="m", messages=HI)
    first, second = reply.choices
    assert (first.message.content, first.message.reasoning, first.message.citations) == ("ab", "Hmm.", [1, 2])
    assert ([entry.token for entry in first.logprobs.content], first.token_ids) == (["a", "b"], [1, 2])
    assert (first.finish_reason, first.stop_reason, first.new) == ("stop", "END", "field")
    assert (second.index, second.message.content, second.finish_reason) == (1, "x", "length")
    assert (reply.prompt_token_ids, reply.system_fingerprint) == ([5, 6], "fp")


def piece(reply_id, content, finish=None, index=0):
    logprobs = {"tokens": [content], "token_logprobs": [-1.0], "text_offset": [0], "top_logprobs": [{}]}
    choice = {"index": index, "text": content, "logprobs": logprobs, "finish_reason": finish}
    return {"id": reply_id, "object": "text_completion", "created": 1, "model": "m", "choices": [choice]}


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_become_one_reply(stream):
    encoder = completions.parse({"prompt": ["a", "b"], "stream": stream}).encoder(context(prompt_count=2))
    interleaved = [(piece("y", "B"), 1), (piece("x", "A", "stop"), 0), (piece("y", "b", "length"), 1)]
    sent = b"".join(feed(encoder, *item) for item in interleaved) + encoder.finish(USAGE)
    if stream:
        seen = [
            (item["id"], item["choices"][0]["index"], item["choices"][0]["text"]) for item in data_of(sent)
        ]
        assert seen == [("y", 1, "B"), ("y", 0, "A"), ("y", 1, "b")]
    else:
        choices = Completion.model_validate_json(sent, strict=True).choices
        seen = [(choice.index, choice.text, choice.logprobs.tokens) for choice in choices]
        assert seen == [(0, "A", ["A"]), (1, "Bb", ["B", "b"])]


def test_whole_replies_are_merged_in_prompt_order():
    def embedding(value):
        data = [{"object": "embedding", "index": 0, "embedding": [value]}]
        return json.dumps(
            {"object": "list", "model": "w", "data": data, "usage": {"prompt_tokens": 2}}
        ).encode()

    body = unstreamed.merge([embedding(0.5), embedding(0.25)], context(), Usage(4, 0))
    reply = openai_reading(body).embeddings.create(model="m", input=["a", "b"], encoding_format="float")
    assert [(entry.index, entry.embedding) for entry in reply.data] == [(0, [0.5]), (1, [0.25])]
    assert (reply.model, reply.usage.total_tokens) == ("m", 4)


@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_vectors_keep_their_inputs_and_their_numbers(style):
    rng = random.Random(0)
    vectors = [[rng.gauss(0, 10**-power) for power in range(9)] for _ in range(4)]
    vectors += [[1], [0], [], [[0.5, 1], [2]], "AAAA"]
    quoted = '"embedding":[1]'
    data = [{"embedding": each, "index": index, "object": quoted} for index, each in enumerate(vectors)]
    body = json.dumps({"data": data[::-1], "other": {"embedding": [2, 3]}}, **style).encode()
    reply = json.loads(unstreamed.merge([body, body], context(), USAGE))
    assert reply["data"] == [entry | {"index": index} for index, entry in enumerate(data * 2)]
    assert reply["other"] == {"embedding": [2, 3]}


@pytest.mark.parametrize(
    "body",
    [
        *(b"<html>", b"[]", b"{}", b'{"choices": [{}]}'),
        *(
            b'{"data": [{"index": 0, "embedding": [%b}]}' % each
            for each in (b"1, NaN]", b"NaN]", b"1, -Infinity]", b"1")
        ),
    ],
)
def test_an_unreadable_whole_reply_is_the_workers_fault(body):
    with pytest.raises(RequestError) as caught:
        unstreamed.merge([body], context(), USAGE)
    assert caught.value.fault is Fault.WORKER_FAILED


def test_a_model_entry_suits_both_sdks():
    entry = json.dumps(models.model_entry("m", 86400, 4096))
    assert Model.model_validate_json(entry, strict=True).created == 86400
    info = ModelInfo.model_validate_json(entry, strict=True)
    assert (info.created_at.isoformat(), info.max_input_tokens) == ("1970-01-02T00:00:00+00:00", 4096)


@pytest.mark.parametrize("count", [0, 1, 50_000, 100_001])
def test_a_long_list_of_tokens_is_written_whole(count):
    ids = range(count)
    for texts in (None, list(map(str, ids))):
        reply = json.loads(tokenize_reply(ids, 9, texts))
        assert reply == {"count": count, "max_model_len": 9, "tokens": list(ids), "token_strs": texts}
