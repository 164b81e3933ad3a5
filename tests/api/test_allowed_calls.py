import json

import pytest

from tests.api.streams import HI, arguments, call, end, event, offering, play, text
from warmroute.api.allowed_calls import check_whole
from warmroute.api.anthropic import messages
from warmroute.api.openai import chat, responses
from warmroute.errors import RequestError

TOOLS = offering("read", "erase")
ERASE = [call(0, "erase", "c1", "{}"), end("tool_calls")]


def in_blocks(stream):
    yield messages.parse({"messages": HI, "max_tokens": 50, "stream": stream, **TOOLS["messages"]})
    yield responses.parse({"input": HI, "stream": stream, **TOOLS["responses"]}, [])


def test_a_removed_tool_is_forbidden_until_it_is_added_again():
    def after(*kinds):
        blocks = [{"type": kind, "tool": {"type": "tool_reference", "name": "erase"}} for kind in kinds]
        history = [*HI, {"role": "system", "content": blocks}]
        return play(messages.parse({"messages": history, "max_tokens": 50, **TOOLS["messages"]}), ERASE)

    assert b"erase" in after("tool_removal", "tool_addition")
    with pytest.raises(RequestError, match="not allow"):
        after("tool_removal")


def test_a_tool_that_is_deferred_or_declared_in_a_message_may_be_called():
    tools = [{"name": "read"}, {"name": "erase", "defer_loading": True}]
    assert b"erase" in play(messages.parse({"messages": HI, "max_tokens": 50, "tools": tools}), ERASE)
    declaring = {"role": "system", "content": "", **TOOLS["chat"]}
    assert b"erase" in play(chat.parse({"messages": [declaring, *HI]}), ERASE)


@pytest.mark.parametrize("stream", [False, True])
def test_a_name_that_the_model_made_up_arrives_for_the_agent_to_correct(stream):
    asked = {"messages": HI, "stream": stream}
    deferred = [{"name": "read"}, {"name": "erase", "defer_loading": True}]
    beside_hosted = [*TOOLS["responses"]["tools"], {"type": "web_search"}]
    for parsed in (
        *in_blocks(stream),
        chat.parse(asked | TOOLS["chat"]),
        messages.parse(asked | {"max_tokens": 50, "tools": deferred}),
        responses.parse({"input": HI, "stream": stream, "tools": beside_hosted}, []),
    ):
        assert b"made_up" in play(parsed, [call(0, "made_up", "c1", "{}"), end("tool_calls")])


def test_a_tool_that_only_code_may_call_is_forbidden():
    tools = [{"name": "read"}, {"name": "erase", "allowed_callers": ["code_execution"]}]
    for parsed in (
        messages.parse({"messages": HI, "max_tokens": 50, "tools": tools}),
        responses.parse({"input": HI, "tools": [{"type": "function", **each} for each in tools]}, []),
    ):
        assert b"read" in play(parsed, [call(0, "read", "c1", "{}"), end("tool_calls")])
        with pytest.raises(RequestError, match="not allow"):
            play(parsed, ERASE)


def test_each_choice_may_make_one_call():
    parsed = chat.parse({"messages": HI, "n": 2, "parallel_tool_calls": False, **TOOLS["chat"]})
    made = {"index": 0, "id": "c1", "function": {"name": "read", "arguments": "{}"}}
    events = [event({"tool_calls": [made]}, "tool_calls", index=index) for index in range(2)]
    assert len(json.loads(play(parsed, events))["choices"]) == 2

    def whole(*counts):
        return json.dumps({"choices": [{"message": {"tool_calls": [made] * n}} for n in counts]}).encode()

    check_whole(parsed.request, [whole(1, 1)])
    with pytest.raises(RequestError, match="only one"):
        check_whole(parsed.request, [whole(1, 2)])


@pytest.mark.parametrize("stream", [False, True])
def test_arguments_after_a_closed_object_are_never_dropped(stream):
    opening, late = call(0, "erase", "c1", "{}"), arguments(0, '{"only": "late-part"}')
    for parsed in in_blocks(stream):
        assert b"late-part" in play(parsed, [opening, late, end("tool_calls")])
        assert b"erase" in play(parsed, [opening, text("Done"), arguments(0, "\n"), end("tool_calls")])
        with pytest.raises(RequestError, match="had ended"):
            play(parsed, [opening, text("Done"), late, end("tool_calls")])
