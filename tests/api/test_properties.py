"""Seeded property tests over all dialects."""

import contextlib
import copy
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api import streams
from tests.api.streams import HI, arguments, call, data_of, end, play, role, text, thought
from tests.support.strict import check_message_events, check_response_events
from warmroute.api.anthropic import messages
from warmroute.api.body import decode_body
from warmroute.api.openai import chat, completions, embeddings, responses, tokenize
from warmroute.errors import RequestError
from warmroute.reply import Chunk

SCHEMA = {"type": "object", "properties": {"zeta": {"type": "string"}, "alpha": {"type": "number"}}}
IMAGE = "data:image/png;base64,AAAA"
ARGUMENTS = {"zeta": 'a<b & "é"', "alpha": [1, 2.5]}

CHAT = {
    "model": "m",
    "messages": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": IMAGE}}],
        },
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Plan.",
            "tool_calls": [
                {
                    "id": call_id,
                    "type": "function",
                    "function": {"name": "read", "arguments": json.dumps(ARGUMENTS, ensure_ascii=False)},
                }
                for call_id in ("c1", "c2")
            ],
        },
        {"role": "tool", "tool_call_id": "c2", "content": "two"},
        {"role": "tool", "tool_call_id": "c1", "content": "one"},
        {"role": "system", "content": "Budget: 9"},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Again"},
    ],
    "tools": [
        {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}
    ],
    "tool_choice": {"type": "function", "function": {"name": "read"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}},
    "reasoning_effort": "high",
    "max_tokens": 9,
    "temperature": 0.5,
}
MESSAGES = {
    "model": "m",
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Look"},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Plan.", "signature": "foreign"},
                {"type": "tool_use", "id": "c1", "name": "read", "input": ARGUMENTS},
                {"type": "tool_use", "id": "c2", "name": "read", "input": ARGUMENTS},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c2", "content": [{"type": "text", "text": "two"}]},
                {"type": "tool_result", "tool_use_id": "c1", "content": "one"},
            ],
        },
        {"role": "system", "content": "Budget: 9"},
        {"role": "assistant", "content": [{"type": "text", "text": "Done."}]},
        {"role": "user", "content": "Again"},
    ],
    "tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "read"},
    "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 9,
    "temperature": 0.5,
}
RESPONSES = {
    "model": "m",
    "instructions": "Be brief.",
    "input": [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": IMAGE}],
        },
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Plan."}]},
        *(
            {"type": "function_call", "call_id": made["id"], **made["function"]}
            for made in CHAT["messages"][2]["tool_calls"]
        ),
        {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "two"}]},
        {"type": "function_call_output", "call_id": "c1", "output": "one"},
        {"role": "system", "content": "Budget: 9"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]},
        {"role": "user", "content": "Again"},
    ],
    "tools": [
        {"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA, "strict": False}
    ],
    "tool_choice": {"type": "function", "name": "read"},
    "text": {"format": {"type": "json_schema", "name": "response", "schema": SCHEMA}},
    "reasoning": {"effort": "high"},
    "max_output_tokens": 9,
    "temperature": 0.5,
}


def parse_responses(body):
    responses.previous_response_id(body)
    return responses.parse(body, [])


def test_one_conversation_in_three_dialects_is_one_request():
    calls = chat.parse(CHAT), messages.parse(MESSAGES), parse_responses(RESPONSES)
    for made in calls[1].request.input.messages[2]["tool_calls"]:  # the renderer takes an object or its text
        made["function"]["arguments"] = json.dumps(made["function"]["arguments"], ensure_ascii=False)
    assert len({msgspec.json.encode(parsed.request) for parsed in calls}) == 1  # key order counts too


def paths(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from paths(child, (*path, key))


def replaced(body, path, value):
    body = holder = copy.deepcopy(body)
    for key in path[:-1]:
        holder = holder[key]
    if value is ...:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return body


TYPES = (
    "text image document search_result tool_reference tool_use tool_result browser_state thinking custom "
    "namespace function allowed_tools reasoning custom_tool_call additional_tools input_file assistant "
    "tool_addition tool_search tool_search_call tool_search_output agent_message"
)
ODD_VALUES = [..., None, True, -1, 2**70, 0.5, "", [], [None], [[]], [{}], {}, {"type": []}, {"type": "x"}]
PARSERS = [
    (chat.parse, CHAT),
    (tokenize.parse_tokenize, CHAT),
    (messages.parse, MESSAGES),
    (parse_responses, RESPONSES),
    (completions.parse, {"prompt": [[1], "a"], "n": 2, "logit_bias": {"1": 1}, "stop": ["a"], "logprobs": 1}),
    (embeddings.parse, {"input": ["a"], "dimensions": 4}),
    (tokenize.parse_detokenize, {"tokens": [1]}),
]


@pytest.mark.parametrize(("parse", "body"), PARSERS)
def test_any_one_odd_value_is_accepted_or_refused_cleanly(parse, body):
    body, outcomes = json.loads(json.dumps(body)), set()
    for path in paths(body):
        for value in ODD_VALUES + (TYPES.split() if path[-1] in ("type", "role") else []):
            try:
                parse(replaced(body, path, value))
                outcomes.add("accepted")
            except RequestError:
                outcomes.add("refused")
    assert outcomes == {"accepted", "refused"}


@pytest.mark.parametrize(("parse", "body"), PARSERS[:4])
@settings(max_examples=150)
@given(data=st.data())
def test_garbled_bytes_raise_only_request_errors(parse, body, data):
    raw = json.dumps(body).encode()
    for _ in range(data.draw(st.integers(1, 3))):
        at, length = data.draw(st.integers(0, len(raw))), data.draw(st.integers(0, 12))
        patch = data.draw(
            st.binary(max_size=3) | st.sampled_from([b"\\ud800", b'"', b"\\", b"},{", b"1e999"])
        )
        raw = raw[:at] + patch + raw[at + length :]
    try:
        msgspec.json.encode(parse(decode_body(raw)[0]), enc_hook=repr)
    except RequestError as error:
        assert error.message.encode()


TOOLS = streams.offering("f")


def encoders():
    for stream in (False, True):
        yield chat.parse({"messages": HI, "stream": stream, **TOOLS["chat"]})
        yield completions.parse({"prompt": "Hi", "stream": stream})
        yield messages.parse({"messages": HI, "max_tokens": 9, "stream": stream, **TOOLS["messages"]})
        yield parse_responses({"input": "Hi", "stream": stream, **TOOLS["responses"]})


def test_any_one_odd_value_from_a_worker_raises_only_request_errors():
    events = [role(), thought("a"), text("b"), call(0, "f", "c1", "{"), arguments(0, "}", "tool_calls")]
    parsed_calls, played = list(encoders()), 0
    for path in paths(events):
        for value in ODD_VALUES:
            odd = replaced(events, path, value)
            try:
                msgspec.convert(odd, list[Chunk])
            except msgspec.ValidationError:
                continue  # the gateway decodes each event first
            for parsed in parsed_calls:
                with contextlib.suppress(RequestError):
                    played += bool(play(parsed, odd))
    assert played > 1000


WORDS = st.text(alphabet='ab %"\\\n\u2028é🧪', max_size=8)
REPLIES = st.tuples(
    WORDS, WORDS, st.lists(st.dictionaries(WORDS, WORDS | st.integers(), max_size=2), max_size=3)
)


def in_pieces(data, whole):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=4)))
    return [whole[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(whole)], strict=True)]


@given(reply=REPLIES, data=st.data())
def test_any_split_gives_the_same_reply_streamed_and_whole(reply, data):
    reasoning, content, inputs = reply
    events = [role(), *map(thought, in_pieces(data, reasoning)), *map(text, in_pieces(data, content))]
    for index, given_input in enumerate(inputs):
        events.append(call(index, "f", f"c{index}"))
        events += [arguments(index, piece) for piece in in_pieces(data, json.dumps(given_input))]
    events[-1]["choices"][0]["finish_reason"] = "tool_calls" if inputs else "stop"
    events.insert(data.draw(st.integers(0, len(events) - 1)), streams.KEEP_ALIVE)
    shown = "" if inputs and content.isspace() else content

    message = json.loads(play(chat.parse({"messages": HI, **TOOLS["chat"]}), events))["choices"][0]["message"]
    assert (message["reasoning"] or "", message["content"] or "") == (reasoning, content)
    assert [json.loads(made["function"]["arguments"]) for made in message.get("tool_calls", ())] == inputs

    body = {"messages": HI, "max_tokens": 50, **TOOLS["messages"]}
    blocks = json.loads(play(messages.parse(body), events))["content"]
    assert [block.get("thinking") or block.get("text", block.get("input")) for block in blocks] == [
        *filter(None, (reasoning, shown)),
        *inputs,
    ]
    stream = play(messages.parse({**body, "stream": True}), events)
    check_message_events(data_of(stream))
    with streams.anthropic_reading(stream).messages.stream(model="m", **body) as reader:
        assert [block.model_dump(exclude_none=True) for block in reader.get_final_message().content] == blocks

    parsed = parse_responses({"input": "Hi", "stream": True, **TOOLS["responses"]})
    output = check_response_events(data_of(play(parsed, events)))["output"]
    assert [
        item["content"][0]["text"] if "content" in item else json.loads(item["arguments"]) for item in output
    ] == [
        *filter(None, (reasoning, shown)),
        *inputs,
    ]


def test_a_call_with_no_name_is_the_workers_fault():
    with pytest.raises(RequestError, match="no name"):
        play(messages.parse({"messages": HI, "max_tokens": 50}), [arguments(0, "{}"), end("tool_calls")])
