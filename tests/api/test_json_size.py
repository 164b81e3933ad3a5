import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.api.streams import HI, refusal
from warmroute.api import body, json_size
from warmroute.api.anthropic import messages
from warmroute.api.body import decode_body
from warmroute.api.openai import chat, responses
from warmroute.errors import Fault, RequestError


def too_large(work, *arguments):
    with pytest.raises(RequestError) as caught:
        work(*arguments)
    assert caught.value.fault is Fault.TOO_LARGE
    return caught.value.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("value", "count", "named"),
    [("{}", 400_000, "objects and arrays"), ('"a"', 2_000_001, "values and keys")],
)
def test_too_many_values_are_refused_before_they_are_built(encoding, value, count, named):
    unparsable = '{"x": [' + f"{value}," * count
    assert named in too_large(decode_body, unparsable.encode(encoding))


def test_marks_inside_text_do_not_count():
    text = '{"a":[],\\"},\\' * 400_000
    assert decode_body(json.dumps({"x": text}).encode())[0] == {"x": text}


def test_the_longest_histories_and_prompts_pass():
    parts = {"role": "user", "content": [{"type": "text", "text": "a"}]}
    for value in ([parts] * 100_000, [1] * 1_000_000):
        json_size.check_values(json.dumps({"x": value}, separators=(",", ":")).encode())


def test_json_inside_the_arguments_of_many_calls_counts_together():
    arguments = json.dumps({"x": [{}] * 1000})
    function = {"name": "f", "arguments": arguments}
    bodies = {
        chat.parse: {"messages": [{"role": "assistant", "tool_calls": [{"function": function}]}] * 200},
        messages.parse_count: {
            "messages": [
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c", "name": "f", "input": arguments}],
                }
            ]
            * 200
        },
        lambda given: responses.parse(given, []): {
            "input": [{"type": "function_call", "call_id": "c", **function}] * 200
        },
    }
    for parse, given_body in bodies.items():
        assert "past tool calls" in too_large(parse, given_body)


_TEXT = st.lists(st.sampled_from(["\\", '"', "{", ",", "u", "\ud83e", "\uddea", "\\ud83e", "é"])).map("".join)


@given(st.lists(_TEXT, min_size=1), st.integers(13, 40))
def test_the_size_of_the_pieces_changes_nothing(texts, piece_bytes):
    raw = json.dumps({"x": texts}).encode()
    mended = [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
    values = json_size._VALUES
    with pytest.MonkeyPatch.context() as patch:
        for module in (body, json_size):
            patch.setattr(module, "PIECE_BYTES", piece_bytes)
        patch.setattr(json_size, "_UNCHECKED_BYTES", 0)
        patch.setattr(json_size, "_VALUES", values._replace(ceiling=len(texts) + 2))
        assert decode_body(raw)[0] == {"x": mended}
        patch.setattr(json_size, "_VALUES", values._replace(ceiling=len(texts) + 1))
        too_large(decode_body, raw)


def test_fields_tools_and_parts_have_limits():
    assert "limit is 1000" in refusal(decode_body, json.dumps(dict.fromkeys(range(1001))).encode())
    tools = [{"type": "function", "name": "f", "function": {"name": "f"}}] * 10_001
    long_turn = [{"role": "user", "content": [{"type": "text", "text": "a"}] * 50_001}]
    for field, parse in (
        ("messages", chat.parse),
        ("messages", messages.parse_count),
        ("input", lambda given: responses.parse(given, [])),
    ):
        assert "10000" in refusal(parse, {field: HI, "tools": tools})
        assert "50000" in refusal(parse, {field: long_turn})
    grouped = [{"type": "namespace", "name": "n", "tools": tools}]
    assert "10000" in refusal(responses.parse, {"input": HI, "tools": grouped}, [])
