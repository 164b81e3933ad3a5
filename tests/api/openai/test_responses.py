import base64
import json

import pytest
from openai.types.responses import Response

from tests.api.streams import (
    HI,
    KEEP_ALIVE,
    arguments,
    call,
    data_of,
    end,
    play,
    refusal,
    role,
    text,
    thought,
)
from tests.support.strict import check_response_events
from warmroute.api.openai import responses
from warmroute.api.openai.responses_history import StoredTurn, decode_record, items_of, new_record
from warmroute.errors import Fault, RequestError

READ = {"type": "function", "name": "read", "parameters": {"type": "object"}, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
}
SEARCH = {"type": "web_search"}


def parsed(history=(), **fields):
    return responses.parse({"input": "Hi", **fields}, list(history))


def namespace(name):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": [READ]}


def without_ids(response):
    return {**response, "id": None, "output": [{**item, "id": None} for item in response["output"]]}


def reply(events, fields=None, **options):
    """The whole reply, after checking the stream, and that it ends with the same."""
    fields = fields or {}
    streamed = check_response_events(data_of(play(parsed(stream=True, **fields), events, **options)))
    body = play(parsed(**fields), events, **options)
    assert without_ids(json.loads(body)) == without_ids(streamed)
    return Response.model_validate_json(body, strict=True)


def replayed(response, **fields):
    return parsed(input=[*HI, *(item.model_dump() for item in response.output)], **fields).request


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": None}, "input:"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role: Invalid enum value 'tool'"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0]:"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "`call_id`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "`previous_response_id`"),
        ({"max_output_tokens": "9"}, "max_output_tokens:"),
        ({"top_p": 2}, "top_p:"),
        ({"background": True}, "background:"),
        ({"conversation": "conv_1"}, "conversation:"),
        ({"text": {"format": {"type": "json_schema"}}}, "`schema`"),
        ({"tools": [{"type": "function"}]}, "tools[0]: Object missing required field `name`"),
        ({"tools": [SEARCH]}, "is a hosted tool"),
        ({"tools": [READ, SEARCH], "tool_choice": SEARCH}, "cannot be forced"),
        ({"tools": [READ], "tool_choice": {"type": "function", "name": "other"}}, "no tool named 'other'"),
    ],
)
def test_a_bad_field_is_named(fields, named):
    assert named in refusal(lambda: parsed(**fields))


def test_loose_items_as_codex_replays_them():
    file_data = "data:text/plain;base64," + base64.b64encode(b"notes").decode()
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
        {"role": "user", "content": [{"type": "input_file", "file_data": file_data}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Plan"}]},
        {"type": "web_search_call", "id": "ws_1"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On "}]},
        {"type": "function_call", "call_id": "c1", "name": "read", "arguments": '{"dir": "sr'},
        {"role": "assistant", "content": "it."},
        {"type": "function_call_output", "call_id": "c1", "output": {"exit": 0}},
        {
            "type": "function_call_output",
            "call_id": "c2",
            "output": [{"type": "input_image", "image_url": "data:,"}],
        },
    ]
    request = parsed(input=items, instructions="Be brief.").request
    made = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"dir": "sr'}}
    assert request.input.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Rules"},
        {"role": "user", "content": "notes"},
        {"role": "assistant", "content": "On it.", "reasoning": "Plan", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c1", "content": '{"exit": 0}'},
        {
            "role": "tool",
            "tool_call_id": "c2",
            "content": [{"type": "image_url", "image_url": {"url": "data:,"}}],
        },
    ]
    assert request.repairs == ["unknown_item:web_search_call"]


def test_a_subagent_gets_its_task():
    task = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": "Go."},
    ]
    request = parsed(input=[{"type": "agent_message", "author": "/root", "content": task}]).request
    (message,) = request.input.messages
    assert (message["role"], [part["text"] for part in message["content"]]) == ("user", ["Payload:", "Go."])


def test_tools_of_the_default_namespace_keep_their_names():
    fields = {"tools": [namespace("functions")]}
    (made,) = reply([call(0, "read", "c1", "{}"), end("tool_calls")], fields).output
    assert parsed(**fields).request.input.tools[0]["function"]["name"] == "read"
    assert (made.namespace, made.name) == ("functions", "read")


def test_tools_may_come_as_an_item_and_be_narrowed():
    items = [{"type": "additional_tools", "role": "developer", "tools": [PATCH]}, *HI]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    conversation = parsed(input=items, tools=[READ], tool_choice=choice).request.input
    assert [tool["function"]["name"] for tool in conversation.tools] == ["read", "patch"]
    assert conversation.allowed_tools == ["patch"]
    assert (conversation.tool_choice, conversation.messages) == ("required", HI)


def test_a_tool_that_the_client_finds_is_defined_where_it_was_found():
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    response = reply([call(0, "tool_search", "c1", '{"query": "read"}'), end("tool_calls")], {"tools": tools})
    (search,) = response.output
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"query": "read"},
    )
    found = {"type": "tool_search_output", "call_id": "c1", "tools": [namespace("files")]}
    fields = {"tools": tools, "input": [*HI, search.model_dump(), found]}
    conversation = parsed(**fields).request.input
    assert conversation.tools == parsed(tools=tools).request.input.tools
    assert conversation.messages[1]["tool_calls"][0]["function"]["name"] == "tool_search"
    assert '"name": "files__read"' in conversation.messages[2]["content"]
    assert [tool["function"]["name"] for tool in conversation.deferred_tools] == ["files__read"]
    (made,) = reply([call(0, "files__read", "c2", "{}"), end("tool_calls")], fields).output
    assert (made.namespace, made.name) == ("files", "read")


def test_a_reply_with_reasoning_text_and_parallel_calls():
    events = [KEEP_ALIVE, role(), thought("Plan"), KEEP_ALIVE, thought(" 100%."), text("On "), text("it.")]
    events += [call(0, "read", "c1"), arguments(0, '{"a": '), arguments(0, "1}"), call(1, "read", "c2")]
    response = reply([*events, end("tool_calls")], {"tools": [READ, SEARCH]})
    reasoning, _, first, second = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == (
        "Plan 100%.",
        "On it.",
        "completed",
    )
    assert [(made.call_id, made.arguments) for made in (first, second)] == [("c1", '{"a": 1}'), ("c2", "{}")]
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.total_tokens) == (
        100,
        64,
        107,
    )


def test_encrypted_content_alone_restores_reasoning():
    fields = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    response = reply([thought("Plan 🧪"), text("Done"), end("stop")], fields)
    assert response.output[0].summary[0].text == "Plan 🧪"
    response.output[0].summary = []
    assert replayed(response).input.messages[1] == {
        "role": "assistant",
        "content": "Done",
        "reasoning": "Plan 🧪",
    }


def test_namespaces_are_restored_from_a_table():
    fields = {"tools": [namespace("a"), namespace("b"), {**READ, "name": "a__read"}]}
    functions = [tool["function"] for tool in parsed(**fields).request.input.tools]
    names = [function["name"] for function in functions]
    assert (names, functions[0]["description"]) == (["a__read_1", "b__read", "a__read"], "About a.")
    events = [call(index, name, f"c{index}", "{}") for index, name in enumerate(names)]
    response = reply([*events, end("tool_calls")], fields)
    assert [(made.namespace, made.name) for made in response.output] == [
        ("a", "read"),
        ("b", "read"),
        (None, "a__read"),
    ]
    assert [
        made["function"]["name"] for made in replayed(response, **fields).input.messages[1]["tool_calls"]
    ] == names


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"input": "*** Begin\\n\\"é\\""}', '*** Begin\n"é"'),
        ('{"patch": "x"}', "x"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_custom_tool_gets_raw_text(written, expected):
    (tool,) = parsed(tools=[PATCH]).request.input.tools
    assert "start: X" in tool["function"]["parameters"]["properties"]["input"]["description"]
    response = reply([call(0, "patch", "c1", written), end("tool_calls")], {"tools": [PATCH]})
    assert (response.output[0].type, response.output[0].input) == ("custom_tool_call", expected)
    (made,) = replayed(response, tools=[PATCH]).input.messages[1]["tool_calls"]
    assert made["function"]["arguments"] == {"input": expected}


@pytest.mark.parametrize("last", [end("length"), end("tool_calls"), arguments(0, '"}', "length")])
@pytest.mark.parametrize(
    ("name", "field", "kept"), [("read", "arguments", '{"input": "rm bui'), ("patch", "input", "")]
)
def test_a_cut_call_is_incomplete(last, name, field, kept):
    response = reply([call(0, name, "c1", '{"input": "rm bui'), last], {"tools": [READ, PATCH]})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, getattr(response.output[0], field)) == ("incomplete", kept)


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        (Fault.WORKER_FAILED, "server_error", "No."),
        (Fault.OVERLOADED, "rate_limit_exceeded", "No. Please try again in 2s."),
    ],
)
def test_a_broken_stream_ends_in_response_failed(fault, code, message):
    stream = play(parsed(stream=True), [call(0, "read", "c1", "{")], error=RequestError("No.", fault))
    response = check_response_events(data_of(stream))
    assert (response["status"], response["output"]) == ("failed", [])
    assert response["error"] == {"code": code, "message": message}


def test_stored_turns_carry_the_whole_conversation_but_not_the_instructions():
    first = parsed(instructions="Old.")
    body = play(first, [thought("Hm."), text("One"), end("stop")])
    assert (first.store, responses.response_of(new_record(first.response()))) == (True, body)
    assert json.loads(body)["id"] == first.response_id
    second = parsed(items_of(first.turns()), input="More")
    second.earlier = first.turns()
    play(second, [text("Two"), end("stop")])
    third = parsed(items_of(second.turns()), input="Again", instructions="New.", store=False)
    conversation = third.request.input
    assert [message["content"] for message in conversation.messages] == [
        "New.",
        "Hi",
        "One",
        "More",
        "Two",
        "Again",
    ]
    assert (conversation.messages[2]["reasoning"], third.store) == ("Hm.", False)


def test_a_record_of_format_1_holds_its_conversation_and_an_unknown_format_is_refused():
    record = b'{"format":1,"items":[{"role":"user","content":"Hi"}],"response":{"id":"resp_1"}}'
    assert items_of([StoredTurn("resp_1", bytes(decode_record(record).items))]) == HI
    assert responses.response_of(record) == b'{"id":"resp_1"}'
    with pytest.raises(RequestError, match="cannot read"):
        decode_record(b'{"format":3,"response":{}}')


def test_a_tools_own_json_is_kept_though_it_has_a_type():
    output = [{"type": "file", "path": "a.py"}]
    item = {"type": "function_call_output", "call_id": "c1", "output": output}
    assert json.loads(parsed(input=[item]).request.input.messages[-1]["content"]) == output


def test_an_update_changes_settings_and_tools_but_not_the_prompts_head():
    def after(*updates):
        items = [*HI, *({"type": "configuration_update", **update} for update in updates)]
        return parsed(
            input=items, tools=[READ, namespace("files")], reasoning={"effort": "low"}
        ).request.input

    files = {"type": "namespace", "name": "files"}
    changed = after(
        {"reasoning": {"effort": "high"}, "tools": {"remove": [files], "add": [{"definition": PATCH}]}}
    )
    assert (changed.tools, changed.reasoning_effort) == (after().tools, "high")
    assert changed.allowed_tools == ["patch", "read"]
    assert all(text in changed.messages[-1]["content"] for text in ("files__read was removed", "start: X"))
    assert after({"tools": {"replace": [{"reference": files}]}}).allowed_tools == ["files__read"]
    assert after({"tools": {"replace": []}}).tool_choice == "none"
    assert (
        after({"tools": {"remove": [files]}}, {"tools": {"add": [{"reference": files}]}}).allowed_tools
        is None
    )


@pytest.mark.parametrize("inner", [{"type": "namespace"}, namespace("inner")])
def test_a_namespace_within_a_namespace_is_refused(inner):
    with pytest.raises(RequestError, match="cannot hold another namespace"):
        parsed(tools=[READ, {"type": "namespace", "name": "outer", "tools": [inner]}])
