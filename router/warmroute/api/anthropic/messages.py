"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.json import encode

from warmroute.api.allowed_calls import guarding_calls
from warmroute.api.anthropic.content import ContentReader, Message
from warmroute.api.anthropic.reply import MessageWriter
from warmroute.api.anthropic.tools import Choice, Tool, Toolbox
from warmroute.api.blocks import BlockEncoder
from warmroute.api.dialect import Encoder, ParsedRequest, ReplyContext
from warmroute.api.options import Envelope, forward_sampling
from warmroute.api.shapes import (
    FEW_TOOLS,
    Name,
    Natural,
    Positive,
    check_message_count,
    field_names,
    invalid,
    read,
    read_each,
)
from warmroute.api.tools import flat_reference
from warmroute.api.unread_fields import name_unread
from warmroute.request import Conversation, JsonObject, Request, WorkerRoute


class _Thinking(Struct):
    type: str
    display: str | None = None
    budget_tokens: Natural | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Body(Envelope, kw_only=True):
    messages: list[Any]
    max_tokens: Positive | None = None
    system: str | list[Any] | None = None
    tools: Annotated[list[Tool], FEW_TOOLS] | None = None
    tool_choice: Choice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the older place of `output_config.format`
    stop_sequences: list[Name] | None = None
    chat_template_kwargs: JsonObject | None = None


_KNOWN = field_names(_Body) | {"metadata", "cache_control"}  # every prefix is cached, marked or not


def parse(body: JsonObject) -> ParsedRequest:
    fields = _fields(body)
    if fields.max_tokens is None:
        raise invalid("max_tokens", "This field is required.")
    request = _request(body, fields)
    hides_thinking = fields.thinking is not None and fields.thinking.display == "omitted"

    def new_encoder(context: ReplyContext) -> Encoder:
        return BlockEncoder(request, context, MessageWriter(context, hides_thinking))

    return ParsedRequest(request, guarding_calls(request, new_encoder))


def parse_count(body: JsonObject) -> Request:
    return _request(body, _fields(body))


def count_reply(input_tokens: int) -> bytes:
    return encode({"input_tokens": input_tokens})


def _fields(body: JsonObject) -> _Body:
    """Also accepts OpenAI's forms of `tool_choice`, which some gateways pass on unchanged."""
    choice = body.get("tool_choice")
    if isinstance(choice, str):
        body = {**body, "tool_choice": {"type": "any" if choice == "required" else choice}}
    elif isinstance(choice, dict) and choice.get("type") in ("function", "required"):
        meant = "tool" if choice["type"] == "function" else "any"
        body = {**body, "tool_choice": {**flat_reference(choice), "type": meant}}
    return read(body, _Body)


def _request(body: JsonObject, fields: _Body) -> Request:
    repairs: list[str] = []
    options = forward_sampling(body, _KNOWN, repairs)
    if fields.stop_sequences:
        options["stop"] = fields.stop_sequences
    if fields.tool_choice and fields.tool_choice.disable_parallel_tool_use:
        options["parallel_tool_calls"] = False
    request = fields.request(WorkerRoute.CHAT, _conversation(fields, repairs), options, repairs)
    request.max_tokens = fields.max_tokens
    request.thinking_budget_tokens = fields.thinking.budget_tokens if fields.thinking else None
    for name, shape in (("thinking", _Thinking), ("output_config", _OutputConfig)):
        name_unread(body.get(name), shape.__struct_fields__, name, repairs)
    return request


def _conversation(fields: _Body, repairs: list[str]) -> Conversation:
    check_message_count(len(fields.messages), "messages")
    toolbox = Toolbox(fields.tools or [], fields.tool_choice, repairs)
    reader = ContentReader(toolbox, repairs)
    messages = reader.read(fields.system, read_each(fields.messages, Message, "messages"))
    continues = _take_prefill(messages)
    check_message_count(len(messages), "messages")
    output = fields.output_config or _OutputConfig()
    return Conversation(
        messages=messages,
        tools=toolbox.listed or None,
        deferred_tools=list(toolbox.loaded.values()),
        tool_choice=toolbox.choice(),
        allowed_tools=toolbox.allowed(),
        response_format=_response_format(output.format or fields.output_format),
        thinking=fields.thinking.type != "disabled" if fields.thinking else None,
        reasoning_effort=reader.latest_effort or output.effort,
        template_arguments=fields.chat_template_kwargs or {},
        add_generation_prompt=not continues,
        continue_final_message=continues,
    )


def _take_prefill(messages: list[JsonObject]) -> bool:
    """Whether the last message is a prefill, which the reply continues. Removes an empty one."""
    if not messages or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        return False
    if not messages[-1]["content"]:
        messages.pop()
        return False
    return True


def _response_format(given: _Format | None) -> JsonObject | None:
    if given is None:
        return None
    return {"type": "json_schema", "json_schema": {"name": "response", "schema": given.schema}}
