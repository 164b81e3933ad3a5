import pytest

from tests.api.streams import data_of, event, play
from tests.support.strict import check_response_events
from warmroute.api.openai import responses

THINK, CALL = {"reasoning": "so"}, {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f"}}]}


def step(delta, *tokens, finish=None):
    entries = [{"token": token, "logprob": -1.0, "bytes": list(token.encode())} for token in tokens]
    delta = {"content": delta} if isinstance(delta, str) else delta
    return event(delta, finish, logprobs={"content": entries})


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([step(THINK, "so"), step({}, "</think>"), step("t", "t"), step("", "<end>", finish="stop")], ["t"]),
        ([step(THINK | {"content": "so"}, "so", "</think>", "so", "<end>", finish="stop")], ["so"]),
        (
            [step("", "\ufffd"), step("🧪", "🧪"), step("a", "", "a", finish="length")],
            ["\ufffd", "🧪", "", "a"],
        ),
        ([step("o", "one"), step("ne t", " two"), step("wo", "STOP", finish="stop")], ["one", " two"]),
        ([step(CALL | {"content": "On"}, "On", "<call>", "f", finish="tool_calls")], ["On"]),
        ([step("\n", "\n"), step("a b", "▁a", "▁b", "<end>", finish="stop")], ["\n", "▁a", "▁b"]),
    ],
)
def test_only_the_tokens_of_the_answer_have_entries(steps, expected):
    parsed = responses.parse(
        {
            "input": "Hi",
            "stream": True,
            "include": ["message.output_text.logprobs"],
            "tools": [{"type": "function", "name": "f"}],
        },
        [],
    )
    events = data_of(play(parsed, steps))
    (message,) = [item for item in check_response_events(events)["output"] if item["type"] == "message"]
    deltas = [each for each in events if each["type"] == "response.output_text.delta"]
    assert [entry["token"] for entry in message["content"][0]["logprobs"]] == expected
    assert [entry["token"] for each in deltas for entry in each["logprobs"]] == expected
