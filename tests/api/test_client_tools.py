"""Tools that an API's maker defines and the client runs."""

import json

import jsonschema
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command
from pydantic import TypeAdapter

from tests.api.streams import HI, call, data_of, end, play, refusal
from tests.support.strict import check_response_events
from warmroute.api.anthropic import messages
from warmroute.api.openai import responses
from warmroute.errors import RequestError

PING = {"name": "ping", "input_schema": {"type": "object"}}
WRITTEN = {
    "shell": {"commands": ["ls", "pwd"], "timeout_ms": 5},
    "local_shell": {"command": ["ls", "-l"], "working_directory": "/tmp"},
    "apply_patch": {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b"},
}
RESULTS = {
    "shell": {"output": [{"stdout": "one", "stderr": "two", "outcome": {"type": "exit", "exit_code": 3}}]},
    "local_shell": {"output": "one two 3"},
    "apply_patch": {"status": "failed", "output": "one two 3"},
}


def message_tools(*tools):
    return messages.parse({"messages": HI, "max_tokens": 9, "tools": list(tools)}).request


def response_call(tools, items=HI, **fields):
    return responses.parse({"input": items, "tools": tools, "stream": True, **fields}, [])


def output_of(tools, name, arguments, finish="tool_calls"):
    events = [call(0, name, "c1", arguments), end(finish)]
    return check_response_events(data_of(play(response_call(tools), events)))["output"]


@pytest.mark.parametrize(
    ("kind", "name", "written"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "a", "insert_text": ""},
        ),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_anthropics_tools_get_a_schema(kind, name, written):
    request = message_tools({"type": kind, "name": name}, PING, {"type": "web_search_20250305"})
    function, ping = (tool["function"] for tool in request.input.tools)
    assert (function["name"], ping["name"], request.repairs) == (
        name,
        "ping",
        ["skipped_hosted_tool:web_search_20250305"],
    )
    jsonschema.validate(written, function["parameters"] | {"additionalProperties": False})
    assert message_tools({"type": kind, "name": name}).input.tools[0]["function"] == function


def test_the_memory_tool_has_each_command_and_field_of_the_sdk():
    ours = message_tools({"type": "memory_20250818"}).input.tools[0]["function"]["parameters"]["properties"]
    theirs = [
        each["properties"]
        for each in TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    ]
    assert set(ours) == {name for fields in theirs for name in fields}
    assert set(ours["command"]["enum"]) == {fields["command"]["const"] for fields in theirs}


def test_a_client_tool_without_a_definition_is_refused_by_name():
    assert "computer_20250124" in refusal(
        message_tools, PING, {"type": "computer_20250124", "name": "computer"}
    )
    assert "computer_use_preview" in refusal(
        response_call, [{"type": "computer_use_preview"}, {"type": "shell"}]
    )
    assert "computer_call_output" in refusal(response_call, [], [{"type": "computer_call_output"}])


@pytest.mark.parametrize("kind", WRITTEN)
def test_a_call_comes_back_in_its_own_type_and_returns_as_it_was_written(kind):
    tools = [{"type": kind}]
    (tool,) = response_call(tools).request.input.tools
    jsonschema.validate(WRITTEN[kind], tool["function"]["parameters"] | {"additionalProperties": False})
    (item,) = output_of(tools, kind, json.dumps(WRITTEN[kind]))
    assert (item["type"], item["call_id"], item["status"]) == (f"{kind}_call", "c1", "completed")
    named = {"id": item["id"]} if kind == "local_shell" else {"call_id": "c1"}
    request = response_call(
        tools, [*HI, item, {"type": f"{kind}_call_output", **named, **RESULTS[kind]}]
    ).request
    _, reply, result = request.input.messages
    assert json.dumps(reply["tool_calls"][0]["function"]) == json.dumps(
        {"name": kind, "arguments": WRITTEN[kind]}
    )
    assert (result["tool_call_id"], request.repairs) == ("c1", [])
    assert all(text in result["content"] for text in ("one", "two", "3"))


def test_a_function_may_share_its_name_with_such_a_tool():
    tools = [{"type": "shell"}, {"type": "function", "name": "shell"}]
    conversation = response_call(tools, tool_choice={"type": "shell"}).request.input
    by_type, own = (tool["function"]["name"] for tool in conversation.tools)
    assert (own, conversation.tool_choice["function"]["name"]) == ("shell", by_type)
    assert output_of(tools, by_type, '{"command": "ls"}')[0]["action"]["commands"] == ["ls"]
    assert output_of(tools, own, "{}")[0]["type"] == "function_call"


def test_a_shell_in_a_container_is_hosted():
    assert "hosted" in refusal(response_call, [{"type": "shell", "environment": {"type": "container_auto"}}])


def test_a_cut_or_unfit_call_is_never_handed_to_the_client():
    tools = [{"type": "apply_patch"}]
    assert output_of(tools, "apply_patch", '{"type": "delete_file", "path": "/', "length") == []
    with pytest.raises(RequestError, match="do not fit"):
        output_of(tools, "apply_patch", '{"type": "create_file", "path": "a"}')
