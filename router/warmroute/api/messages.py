"""POST /v1/messages and /v1/messages/count_tokens."""

from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.json import encode

from warmroute.api.blocks import BlockEncoder
from warmroute.api.dialect import Call, Encoder, ReplyContext
from warmroute.api.messages_content import ContentReader, Message
from warmroute.api.messages_reply import MessageWriter
from warmroute.api.options import Envelope, forward_sampling
from warmroute.api.shapes import Name, Positive, check_message_count, field_names, invalid, missing, read
from warmroute.api.tools import ToolChoice, function_tool, named_choice, settle_choice, skip_hosted
from warmroute.request import Conversation, JsonObject, Request, WorkerRoute


class _Tool(Struct):
    name: Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    display: str | None = None
    budget_tokens: int | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Body(Envelope, kw_only=True):
    messages: list[Message]
    max_tokens: Positive | None = None
    system: str | list[JsonObject] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the older place of `output_config.format`
    stop_sequences: list[Name] | None = None
    chat_template_kwargs: JsonObject | None = None


_KNOWN = field_names(_Body) | {"metadata", "cache_control", "context_management", "service_tier"}


def parse(body: JsonObject) -> Call:
    fields = read(body, _Body)
    if fields.max_tokens is None:
        raise invalid("max_tokens", "This field is required.")
    request = _request(body, fields)
    hides_thinking = fields.thinking is not None and fields.thinking.display == "omitted"
    return Call(request, partial(_encoder, request, hides_thinking))


def parse_count(body: JsonObject) -> Request:
    return _request(body, read(body, _Body))


def count_reply(input_tokens: int) -> bytes:
    return encode({"input_tokens": input_tokens})


def _encoder(request: Request, hides_thinking: bool, context: ReplyContext) -> Encoder:
    return BlockEncoder(request, context, MessageWriter(context, hides_thinking))


def _request(body: JsonObject, fields: _Body) -> Request:
    repairs: list[str] = []
    options = forward_sampling(body, _KNOWN, repairs)
    if fields.stop_sequences:
        options["stop"] = fields.stop_sequences
    if fields.tool_choice and fields.tool_choice.disable_parallel_tool_use:
        options["parallel_tool_calls"] = False
    return Request(
        route=WorkerRoute.CHAT,
        model=fields.model,
        input=_conversation(fields, repairs),
        stream=bool(fields.stream),
        max_tokens=fields.max_tokens,
        cache_salt=fields.cache_salt,
        priority=fields.priority,
        options=options,
        repairs=repairs,
    )


def _conversation(fields: _Body, repairs: list[str]) -> Conversation:
    check_message_count(len(fields.messages), "messages")
    listed, deferred, choice = _read_tools(fields, repairs)
    reader = ContentReader(deferred, repairs)
    messages = reader.read(fields.system, fields.messages)
    continues = _take_prefill(messages)
    check_message_count(len(messages), "messages")
    output = fields.output_config or _OutputConfig()
    return Conversation(
        messages=messages,
        tools=listed or None,
        deferred_tools=list(reader.loaded_tools.values()),
        tool_choice=choice,
        response_format=_response_format(output.format or fields.output_format),
        thinking=fields.thinking.type != "disabled" if fields.thinking else None,
        reasoning_effort=output.effort,
        template_arguments=fields.chat_template_kwargs or {},
        add_generation_prompt=not continues,
        continue_final_message=continues,
    )


def _take_prefill(messages: list[JsonObject]) -> bool:
    """Whether the last message is the beginning of the reply. An empty beginning is removed."""
    if not messages or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        return False
    if not messages[-1]["content"]:
        messages.pop()
        return False
    return True


def _read_tools(
    fields: _Body, repairs: list[str]
) -> tuple[list[JsonObject], dict[str, JsonObject], ToolChoice]:
    """The tools at the head of the prompt, those that wait to be loaded, and the choice."""
    tools, hosted = [], []
    for index, tool in enumerate(fields.tools or ()):
        if tool.input_schema is None and tool.type not in (None, "custom"):
            hosted.append(tool.name or str(tool.type))
        elif tool.name is None:
            raise missing("name", where=f"tools[{index}]")
        else:
            tools.append((tool, function_tool(tool.name, tool.description, tool.input_schema, tool.strict)))
    skip_hosted(hosted, len(tools), repairs)
    choice = settle_choice(_choice(fields.tool_choice), {str(tool.name) for tool, _ in tools}, hosted)

    # A tool can wait only while the model has a search tool, of the client's own, to find it with.
    can_search = not all(tool.defer_loading for tool, _ in tools) and not any(
        name.startswith("tool_search") for name in hosted
    )
    forced = fields.tool_choice.name if fields.tool_choice else None
    deferred = {
        str(tool.name): function
        for tool, function in tools
        if tool.defer_loading and can_search and tool.name != forced
    }
    return [function for tool, function in tools if tool.name not in deferred], deferred, choice


def _choice(given: _Choice | None) -> ToolChoice:
    if given is None:
        return None
    if given.type != "tool":
        return "required" if given.type == "any" else given.type
    if given.name is None:
        raise missing("name", where="tool_choice")
    return named_choice(given.name)


def _response_format(given: _Format | None) -> JsonObject | None:
    if given is None:
        return None
    return {"type": "json_schema", "json_schema": {"name": "response", "schema": given.schema}}
