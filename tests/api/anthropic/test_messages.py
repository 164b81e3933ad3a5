import base64
import json

import anthropic
import pytest

from tests.api.streams import (
    HI,
    KEEP_ALIVE,
    anthropic_reading,
    arguments,
    call,
    data_of,
    end,
    offering,
    play,
    refusal,
    role,
    text,
    thought,
)
from warmroute.api.anthropic import messages
from warmroute.errors import Fault, RequestError
from warmroute.repairs import kind_of

READ = {"name": "read", "description": "Reads.", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
HIDDEN = {"thinking": {"type": "adaptive", "display": "omitted"}}


def parsed(**fields):
    return messages.parse({"max_tokens": 50, "messages": HI, **fields})


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "c1", "content": content, **fields}


def with_tools(**fields):
    return parsed(**offering("read", "list", "write", "sh", "a", "b", "f")["messages"], **fields)


def accumulated(stream):
    with anthropic_reading(stream).messages.stream(model="m", max_tokens=50, messages=HI) as reader:
        return reader.get_final_message()


def reply(events, fields=None, **options):
    """The whole reply, after checking that the SDK folds the stream into the same."""
    fields = fields or {}
    body = play(with_tools(**fields), events, **options)
    message = anthropic_reading(body).messages.create(model="m", max_tokens=50, messages=HI)
    from_stream = accumulated(play(with_tools(stream=True, **fields), events, **options))
    assert from_stream.model_dump(exclude={"id"}, exclude_none=True) == message.model_dump(
        exclude={"id"}, exclude_none=True
    )
    return message


def replayed(content, **fields):
    history = [*HI, {"role": "assistant", "content": content}, *HI]
    return parsed(messages=history, **fields).request


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens:"),
        ({"messages": []}, "messages:"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role: Invalid enum value 'tool'"),
        ({"messages": [user({"text": "x"})]}, "messages[0].content[0]: Object missing required field `type`"),
        (
            {"messages": [user(result([{"type": "text", "text": 1}]))]},
            "messages[0].content[0].content[0].text:",
        ),
        ({"messages": [user({"type": "image", "source": {"type": "base64"}})]}, "content[0].source:"),
        ({"messages": [user({"type": "tool_use"})]}, "belongs in an assistant message"),
        ({"system": 3}, "system:"),
        ({"temperature": "1"}, "temperature:"),
        ({"tools": [SEARCH]}, "'web_search', is a hosted tool"),
        (
            {"tools": [SEARCH, READ], "tool_choice": {"type": "tool", "name": "web_search"}},
            "cannot be forced",
        ),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "`name`"),
    ],
)
def test_a_bad_field_is_named(fields, named):
    assert named in refusal(lambda: parsed(**fields))


def test_options_are_translated_and_foreign_ones_stay_behind():
    request = parsed(
        tools=[SEARCH, READ],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        stop_sequences=["END"],
        top_k=4,
        metadata={"user_id": "u"},
        context_management={"edits": []},
        return_token_ids=True,
        kv_transfer_params={"prompt_token_ids": [1]},
        vllm_xargs={"kv_cache_report_mode": "full"},
        output_config={"effort": "max"},
        **HIDDEN,
    ).request
    assert request.options == {"top_k": 4, "vllm_xargs": {}, "stop": ["END"], "parallel_tool_calls": False}
    assert set(map(kind_of, request.repairs)) == {
        "unknown_field",
        "skipped_field",
        "skipped_router_field",
        "skipped_hosted_tool",
    }
    conversation = request.input
    assert (conversation.tool_choice, conversation.thinking, conversation.reasoning_effort) == (
        "required",
        True,
        "max",
    )


def test_counting_reads_the_same_conversation():
    body = {"messages": HI, "system": "S", "tools": [READ], "thinking": {"type": "disabled"}}
    assert messages.parse_count(body).input == parsed(**body).request.input
    assert messages.parse_count(body).input.thinking is False


def test_results_come_first_and_system_messages_stay_in_place():
    failed = result("No such file", is_error=True)
    history = [user({"type": "text", "text": "Note"}, failed), {"role": "system", "content": "Budget"}]
    assert parsed(messages=history).request.input.messages == [
        {"role": "tool", "tool_call_id": "c1", "content": "Error: No such file"},
        {"role": "user", "content": "Note"},
        {"role": "system", "content": "Budget"},
    ]


@pytest.mark.parametrize("note", ["<system-reminder>The date changed.</system-reminder>", "Tool loaded."])
def test_claude_codes_notes_beside_a_result_do_not_start_a_user_turn(note):
    block = {"type": "text", "text": note}
    history = [user(block), user(result("ok"), block)]
    assert parsed(messages=history).request.input.messages == [
        {"role": "user", "content": note},
        {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "ok"}, block]},
    ]


def test_documents_become_text_and_images_become_urls():
    def source(kind, media_type, data):
        return {"source": {"type": kind, "media_type": media_type, "data": data}}

    request = parsed(
        messages=[
            user(
                {"type": "document", "title": "Notes", **source("text", "text/plain", "plain")},
                {"type": "document", **source("base64", "text/csv", base64.b64encode(b"a,b").decode())},
                {"type": "document", **source("base64", "application/pdf", "JVBERg==")},
                {"type": "next_year"},
                {"type": "image", **source("base64", "image/png", "AAAA")},
            )
        ]
    ).request
    *texts, image = request.input.messages[0]["content"]
    note = "[A document was left out: this server cannot read it.]"
    assert [part["text"] for part in texts] == [f"Notes\nplain\na,b\n{note}"]
    assert image == {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert request.repairs == ["unreadable_file", "unknown_block:next_year"]


def test_a_loaded_tool_is_defined_where_it_was_found():
    tools = [READ, {**READ, "name": "deploy", "defer_loading": True}]
    before = parsed(tools=tools).request.input
    found = user(result([{"type": "tool_reference", "tool_name": "deploy"}]))
    after = parsed(tools=tools, messages=[*HI, found]).request.input
    assert [tool["function"]["name"] for tool in before.tools] == ["read"]
    assert after.tools == before.tools
    assert '"name": "deploy", "description": "Reads."' in after.messages[-1]["content"]
    assert [tool["function"]["name"] for tool in after.deferred_tools] == ["deploy"]


def test_a_system_message_may_change_tools_and_effort():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    history = [
        *HI,
        change("tool_addition", type="tool_reference", name="deploy"),
        change("tool_addition", type="tool_definition", definition={**READ, "name": "inline"}),
        change("tool_removal", type="tool_reference", name="read"),
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    tools = [READ, {**READ, "name": "deploy", "defer_loading": True}]
    conversation = parsed(tools=tools, messages=history, output_config={"effort": "max"}).request.input
    _, deploy, inline, removal = (message["content"] for message in conversation.messages)
    assert ('"name": "deploy"' in deploy, '"name": "inline"' in inline) == (True, True)
    assert (removal, conversation.reasoning_effort) == ("The tool read was removed.", "low")
    assert (len(conversation.tools), len(conversation.deferred_tools)) == (1, 2)


def test_no_tool_waits_for_a_hosted_search():
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [search, READ, {**READ, "name": "deploy", "defer_loading": True}]
    assert len(parsed(tools=tools).request.input.tools) == 2


def test_a_last_assistant_message_is_continued():
    conversation = parsed(messages=[*HI, {"role": "assistant", "content": "Once"}]).request.input
    assert (conversation.continue_final_message, conversation.add_generation_prompt) == (True, False)
    assert (
        parsed(messages=[*HI, {"role": "assistant", "content": ""}]).request.input == parsed().request.input
    )


def test_a_reply_with_thinking_text_and_parallel_calls():
    events = [role(), thought("Plan"), KEEP_ALIVE, thought("."), text("\n\n"), text("On it.")]
    events += [call(0, "read", "c1"), KEEP_ALIVE, arguments(0, '{"a": '), arguments(0, "1}"), text("\n")]
    events += [call(1, "list", "c2"), end("tool_calls")]
    message = reply(events)
    thinking, said, first, second = message.content
    assert (thinking.thinking, said.text, message.stop_reason) == ("Plan.", "\n\nOn it.", "tool_use")
    assert [(use.id, use.name, use.input) for use in (first, second)] == [
        ("c1", "read", {"a": 1}),
        ("c2", "list", {}),
    ]
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (
        36,
        64,
        0,
    )


def test_interleaved_calls_come_out_one_after_the_other():
    events = [
        call(0, "a", "c1", '{"x"'),
        call(1, "b", "c2", '{"y"'),
        arguments(0, ":1}"),
        arguments(1, ":2}"),
    ]
    assert [use.input for use in reply([*events, end("tool_calls")]).content] == [{"x": 1}, {"y": 2}]


def test_a_raw_newline_in_arguments_does_not_crash_the_sdk():
    events = [call(0, "write", "c1", '{\n"body": "a\\'), arguments(0, '"\nb"\n}'), end("tool_calls")]
    assert reply(events).content[0].input == {"body": 'a"\nb'}


def test_malformed_arguments_are_shown_not_emptied():
    body = json.loads(play(with_tools(), [call(0, "f", "c1", "{'a': 1}"), end("tool_calls")]))
    assert body["content"][0]["input"] == {"INVALID_JSON": "{'a': 1}"}


@pytest.mark.parametrize("fields", [{}, HIDDEN])
def test_reasoning_survives_the_round_trip(fields):
    events = [thought("Sécret 🧪"), text("Done"), end("stop")]
    message = reply(events, fields)
    assert message.content[0].thinking == ("" if fields else "Sécret 🧪")
    assert (b"cret" in play(with_tools(stream=True, **fields), events)) == (not fields)
    request = replayed([block.model_dump() for block in message.content])
    assert request.input.messages[1] == {"role": "assistant", "content": "Done", "reasoning": "Sécret 🧪"}
    assert request.repairs == []


@pytest.mark.parametrize(
    ("block", "reasoning", "repairs"),
    [
        ({"type": "thinking", "thinking": "Seen", "signature": "EqQBCkYI"}, "Seen", []),
        ({"type": "redacted_thinking", "data": "EmwKAhgB"}, None, ["skipped_foreign_reasoning"]),
        (
            {"type": "thinking", "thinking": "", "signature": "warmroute.2.AAAA"},
            None,
            ["skipped_foreign_reasoning"],
        ),
        (
            {"type": "thinking", "thinking": "Seen", "signature": "warmroute.1.AAAAAEhp"},
            "Seen",
            ["broken_signature"],
        ),
        ({"type": "thinking", "thinking": "", "signature": "warmroute.1.TRcODkhp"}, "Hi", []),
    ],
)
def test_signatures_of_any_origin(block, reasoning, repairs):
    request = replayed([block, {"type": "text", "text": "Done"}])
    assert (request.input.messages[1].get("reasoning"), request.repairs) == (reasoning, repairs)


def test_a_models_own_call_ids_are_unique_outside_and_restored_inside():
    events = [call(0, "read", "functions.read:0", "{}"), end("tool_calls")]
    first, second = (json.loads(play(with_tools(), events))["content"][0] for _ in range(2))
    assert first["id"] != second["id"]
    assert first["id"].replace("_", "").isalnum()
    history = [{"role": "assistant", "content": [first]}, user(result("ok", tool_use_id=first["id"]))]
    made, answered = parsed(messages=history).request.input.messages
    assert made["tool_calls"][0]["id"] == answered["tool_call_id"] == "functions.read:0"


@pytest.mark.parametrize(
    ("last", "options", "reason", "sequence"),
    [
        (end("stop"), {}, "end_turn", None),
        (end("stop", stop_reason=2), {}, "end_turn", None),
        (end("stop", stop_reason="END"), {}, "stop_sequence", "END"),
        (end("length"), {}, "max_tokens", None),
        (end("length"), {"context_limited": True}, "model_context_window_exceeded", None),
        (end("content_filter"), {}, "refusal", None),
    ],
)
def test_stop_reasons(last, options, reason, sequence):
    message = reply([role(), text(" "), last], **options)
    assert (message.stop_reason, message.stop_sequence, message.content[0].text) == (reason, sequence, " ")


def test_a_forced_call_ends_as_tool_use_though_vllm_says_stop():
    assert reply([call(0, "read", "c1", "{}"), end("stop")]).stop_reason == "tool_use"


@pytest.mark.parametrize(
    ("sent", "last", "max_tokens"),
    [
        ('{"cmd": "rm bui', end("length"), 7),
        ('{"cmd": "rm bui', end("tool_calls"), 50),
        ('{"cmd": "rm bui', arguments(0, '"}', "length"), 7),
        ('{"cmd": "rm bui', arguments(0, '"}', "tool_calls"), 7),
        ("", end("tool_calls"), 7),
    ],
)
def test_a_cut_call_is_never_closed(sent, last, max_tokens):
    events = [call(0, "sh", "c1"), arguments(0, sent), last]
    stream = play(with_tools(stream=True), events, max_tokens=max_tokens)
    assert "".join(item.get("delta", {}).get("partial_json", "") for item in data_of(stream)) == sent
    assert accumulated(stream).stop_reason == "max_tokens"
    body = json.loads(play(with_tools(), events, max_tokens=max_tokens))
    assert (body["stop_reason"], body["content"][0]["input"]) == ("max_tokens", {})


def test_keep_alives_are_pings_and_empty_deltas():
    stream = play(with_tools(stream=True, **HIDDEN), [KEEP_ALIVE, thought("a"), KEEP_ALIVE, end("stop")])
    kinds = [item.get("delta", {}).get("type", item["type"]) for item in data_of(stream)]
    assert kinds[:5] == ["message_start", "ping", "content_block_start", "ping", "thinking_delta"]


def test_a_broken_stream_raises_in_the_sdk():
    stream = play(
        parsed(stream=True), [text("a")], error=RequestError("The worker died.", Fault.WORKER_FAILED)
    )
    assert b"message_stop" not in stream
    with pytest.raises(anthropic.APIStatusError, match="The worker died"):
        accumulated(stream)


def test_a_last_turn_of_unknown_blocks_does_not_make_the_reply_before_it_a_prefill():
    history = [*HI, {"role": "assistant", "content": "Done."}, user({"type": "container_upload"})]
    conversation = parsed(messages=history).request.input
    assert (conversation.messages[-1]["role"], conversation.continue_final_message) == ("user", False)
