"""The fields of a worker's chat request that depend on rendering.

They are written in the router's own chat dialect, as a client could have sent them. Each engine translates
them into its request, and adds the ids in its own way.
"""

from warmroute.prompt.messages.calls import arguments_text
from warmroute.prompt.messages.chat import EFFORTS, Chat
from warmroute.prompt.messages.content import texts_of
from warmroute.request import Conversation, JsonObject


def fields_with_ids(chat: Chat, defaults: JsonObject, deferred_tools: list[JsonObject]) -> JsonObject:
    """For a worker that gets our ids, and so needs only what its output parsers read.

    That is the tools, the template arguments, the last message, and the past calls, which they count.
    """
    stubs = chat.call_stubs
    last = chat.messages[-1]
    ending = {"role": last["role"], "content": last["content"]}
    if last["role"] == "tool":
        ending["tool_call_id"] = last.get("tool_call_id", "")
    messages = [{"role": "assistant", "content": "", "tool_calls": stubs}, ending] if stubs else [ending]
    # The parsers must also know the tools that only a message declares.
    declared = [tool for message in chat.messages if "tools" in message for tool in message["tools"]]
    return _common_fields(chat, defaults, messages, [*(chat.tools or ()), *declared, *deferred_tools])


def fields_to_render(chat: Chat, defaults: JsonObject, conversation: Conversation) -> JsonObject:
    """For a worker that renders the prompt itself."""
    fields = _common_fields(chat, defaults, [wire_message(message) for message in chat.messages], chat.tools)
    asked = {
        "documents": chat.arguments.get("documents"),
        "chat_template": conversation.chat_template,
        "add_special_tokens": conversation.add_special_tokens or None,
        "truncate_prompt_tokens": conversation.truncate_prompt_tokens,
        "truncation_side": conversation.truncation_side,
    }
    return fields | {name: value for name, value in asked.items() if value is not None}


def with_thinking_ended(fields: JsonObject, continued: JsonObject) -> JsonObject:
    """Turns thinking off when the reply continues an answer's text.

    Some reasoning parsers look only at that switch, and would report the continuation as reasoning.
    """
    text = "".join(texts_of(continued))
    if continued["role"] != "assistant" or not text or text.count("<think>") > text.count("</think>"):
        return fields
    arguments = fields.get("chat_template_kwargs", {})
    switches = dict.fromkeys({"enable_thinking"} | ({"thinking"} & arguments.keys()), False)
    return fields | {"chat_template_kwargs": arguments | switches}


def with_allowed_tools(fields: JsonObject, names: list[str] | None) -> JsonObject:
    """Gives the worker only the allowed tools, from which it builds the grammar of a required call."""
    if names is None or fields.get("tool_choice") != "required":
        return fields
    return fields | {"tools": [tool for tool in fields["tools"] if tool["function"]["name"] in names]}


def without_template_arguments(fields: JsonObject) -> JsonObject:
    """For a model that has no template: Mistral's tokenizer refuses even an empty object."""
    return {name: value for name, value in fields.items() if name != "chat_template_kwargs"}


def _common_fields(
    chat: Chat, defaults: JsonObject, messages: list[JsonObject], tools: list[JsonObject] | None
) -> JsonObject:
    fields: JsonObject = {"messages": messages}
    if tools:
        fields["tools"] = tools
        if chat.tool_choice is not None:
            fields["tool_choice"] = chat.tool_choice
    if chat.response_format is not None:
        fields["response_format"] = chat.response_format
    arguments = defaults | chat.arguments
    arguments.pop("documents", None)
    if arguments:
        fields["chat_template_kwargs"] = arguments
    if chat.arguments.get("reasoning_effort") in EFFORTS:
        fields["reasoning_effort"] = chat.arguments["reasoning_effort"]
    if not chat.add_generation_prompt:
        fields["add_generation_prompt"] = False
    if chat.continue_final_message:
        fields["continue_final_message"] = True
    return fields


def wire_message(message: JsonObject) -> JsonObject:
    """A normalized message in the form that a worker's chat API accepts."""
    wire = {key: value for key, value in message.items() if key not in ("thinking", "reasoning_content")}
    if "tool_calls" in message:
        wire["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
    if message["role"] == "tool":
        wire.setdefault("tool_call_id", "")
    return wire


def _with_text_arguments(call: JsonObject) -> JsonObject:
    function = call["function"]
    return call | {"function": function | {"arguments": arguments_text(function["arguments"] or {})}}
