"""POST /v1/responses, and the records of stored responses."""

from collections.abc import Callable
from typing import Any, Final, Literal

import msgspec
from msgspec import Struct

from warmroute.api.blocks import BlockEncoder
from warmroute.api.dialect import Call, Encoder, ReplyContext
from warmroute.api.openai.responses_items import Item, ItemReader
from warmroute.api.openai.responses_reply import ReasoningStyle, ResponseWriter
from warmroute.api.openai.responses_tools import Choice, ToolTable
from warmroute.api.options import Envelope, forward_sampling
from warmroute.api.sealed import new_id
from warmroute.api.shapes import Positive, check_message_count, field_names, invalid, missing, read
from warmroute.api.transcript import Transcript
from warmroute.errors import Fault, RequestError
from warmroute.request import Conversation, JsonObject, Request, WorkerRoute

_RECORD_FORMAT: Final = 1
_UNSUPPORTED = {
    "background": "Background responses are not supported: stream the response.",
    "conversation": "Conversation objects are not supported: use `previous_response_id`.",
    "prompt": "Stored prompts are not supported: send `instructions`.",
}


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Previous(Struct):
    previous_response_id: str | None = None


class _Body(Envelope, kw_only=True):
    input: str | list[Any] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    tools: list[JsonObject] | None = None
    tool_choice: Literal["auto", "none", "required"] | Choice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] | None = None
    store: bool | None = None
    metadata: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None


_KNOWN = field_names(_Body).union(
    _UNSUPPORTED,
    ("user", "safety_identifier", "service_tier", "stream_options", "truncation"),
    ("prompt_cache_key", "prompt_cache_retention", "client_metadata"),
)


class _Record(Struct):
    format: Literal[1]
    items: list[JsonObject]  # the whole conversation, so that a record outlives those before it
    response: msgspec.Raw


class ResponseCall(Call):
    response_id: str
    store: bool
    record: Callable[[], bytes]  # what to store, once the encoder has finished


def previous_response_id(body: JsonObject) -> str | None:
    return read(body, _Previous).previous_response_id or None


def parse(body: JsonObject, history: list[JsonObject]) -> ResponseCall:
    """`history` is `history_of` the previous response's record, or empty."""
    fields = read(body, _Body)
    for name, cause in _UNSUPPORTED.items():
        if body.get(name):
            raise invalid(name, cause)
    items = (
        [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input or []
    )
    repairs: list[str] = []
    table = ToolTable(repairs)
    request = Request(
        route=WorkerRoute.CHAT,
        model=fields.model,
        input=_conversation(fields, history, items, table, repairs),
        stream=bool(fields.stream),
        max_tokens=fields.max_output_tokens,
        cache_salt=fields.cache_salt,
        priority=fields.priority,
        options=forward_sampling(body, _KNOWN, repairs),
        repairs=repairs,
    )
    if fields.parallel_tool_calls is False:
        request.options["parallel_tool_calls"] = False
    return _call(request, body, fields, table, [*history, *items])


def history_of(record: bytes) -> list[JsonObject]:
    return _decode(record).items


def response_of(record: bytes) -> bytes:
    return bytes(_decode(record).response)


def deleted_reply(response_id: str) -> bytes:
    return msgspec.json.encode({"id": response_id, "object": "response.deleted", "deleted": True})


def _call(
    request: Request, body: JsonObject, fields: _Body, table: ToolTable, items: list[Any]
) -> ResponseCall:
    shell = _shell(body, fields)
    style = ReasoningStyle(
        as_summary=fields.reasoning is not None and fields.reasoning.summary not in (None, "none"),
        is_sealed=fields.store is False or "reasoning.encrypted_content" in (fields.include or ()),
    )
    writers: list[ResponseWriter] = []

    def encoder(context: ReplyContext) -> Encoder:
        writers.append(ResponseWriter(context, shell, table, style))
        return BlockEncoder(request, context, writers[-1])

    def record() -> bytes:
        conversation = [*items, *writers[-1].output]
        return msgspec.json.encode(_Record(_RECORD_FORMAT, conversation, msgspec.Raw(writers[-1].whole())))

    return ResponseCall(request, encoder, shell["id"], shell["store"], record)


def _decode(record: bytes) -> _Record:
    try:
        return msgspec.json.decode(record, type=_Record)
    except msgspec.DecodeError:
        message = "The stored response has a format that this version of the router cannot read."
        raise RequestError(message, Fault.NOT_FOUND) from None


def _conversation(
    fields: _Body, history: list[JsonObject], items: list[Any], table: ToolTable, repairs: list[str]
) -> Conversation:
    check_message_count(len(history) + len(items), "input")
    table.declare(fields.tools or [], "tools")
    transcript = Transcript()
    if fields.instructions:
        transcript.add_message("system", [fields.instructions])
    reader = ItemReader(transcript, table, repairs)
    for some in (history, items):
        reader.add(read(some, list[Item], "input"))
    messages = transcript.messages()
    check_message_count(len(messages), "input")
    tools, choice = table.settle(fields.tool_choice)
    return Conversation(
        messages=messages,
        tools=tools or None,
        deferred_tools=list(table.loaded.values()),
        tool_choice=choice,
        response_format=_response_format(fields.text.format if fields.text else None),
        reasoning_effort=fields.reasoning.effort if fields.reasoning else None,
        template_arguments=fields.chat_template_kwargs or {},
    )


def _response_format(given: _Format | None) -> JsonObject | None:
    if given is None or given.type == "text":
        return None
    if given.type == "json_object":
        return {"type": "json_object"}
    if given.schema is None:
        raise missing("schema", where="text.format")
    fields: dict[str, Any] = msgspec.structs.asdict(given)
    schema = {name: value for name, value in fields.items() if name != "type" and value is not None}
    return {"type": "json_schema", "json_schema": schema}


def _shell(body: JsonObject, fields: _Body) -> JsonObject:
    """The part of the response object that repeats the request."""
    repeated = (
        "instructions",
        "previous_response_id",
        "max_output_tokens",
        "temperature",
        "top_p",
        "reasoning",
    )
    return {
        "id": new_id("resp_"),
        "object": "response",
        **{name: body.get(name) for name in repeated},
        "tools": fields.tools or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": fields.parallel_tool_calls is not False,
        "text": body.get("text") or {"format": {"type": "text"}},
        "metadata": fields.metadata or {},
        "store": fields.store is not False,
        "truncation": "disabled",
    }
