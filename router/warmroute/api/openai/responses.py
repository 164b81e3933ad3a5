"""POST /v1/responses, and the routes below it that take a body."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from warmroute.api.allowed_calls import guarding_calls
from warmroute.api.blocks import BlockEncoder
from warmroute.api.dialect import Encoder, ParsedRequest, ReplyContext
from warmroute.api.encoded import new_id
from warmroute.api.openai.compaction import TRIGGER, asking_for_summary
from warmroute.api.openai.responses_echo import echo, with_defaults_of
from warmroute.api.openai.responses_history import StoredTurn, decode_record
from warmroute.api.openai.responses_items import Item, ItemReader
from warmroute.api.openai.responses_logprobs import AnswerLogprobs
from warmroute.api.openai.responses_reply import ReasoningStyle, ResponseWriter, SummaryWriter
from warmroute.api.openai.responses_tools import Choice, ToolTable
from warmroute.api.options import Envelope, forward_sampling
from warmroute.api.shapes import (
    FEW_TOOLS,
    Name,
    Natural,
    Positive,
    check_message_count,
    field_names,
    invalid,
    missing,
    read,
    read_each,
)
from warmroute.api.tools import flat_choice
from warmroute.api.transcript import Transcript
from warmroute.api.unread_fields import name_unread
from warmroute.request import Conversation, JsonObject, WorkerRoute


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


class _Input(Struct):
    input: str | list[Any] | None = None


class _Body(Envelope, kw_only=True):
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[JsonObject], FEW_TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | Choice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] | None = None
    store: bool | None = None
    metadata: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None
    truncation: Literal["auto", "disabled"] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    max_tool_calls: Natural | None = None  # limits calls of hosted tools, which we never run
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    @property
    def style(self) -> ReasoningStyle:
        return ReasoningStyle(
            as_summary=self.reasoning is not None and self.reasoning.summary not in (None, "none"),
            encodes_reasoning=self.store is False or "reasoning.encrypted_content" in (self.include or ()),
        )


_KNOWN = field_names(_Body, _Input) | {"user", "stream_options", "client_metadata"}


class _Compact(Struct):
    model: Name


class _PromptHead(Struct):
    """The fields of a response object that shaped the start of its prompt."""

    instructions: Any = None
    tools: Any = None
    reasoning: Any = None


class _Compacted(Struct):
    id: str
    created_at: int
    output: msgspec.Raw
    usage: msgspec.Raw


class ResponseCall(ParsedRequest):
    echoed: JsonObject  # the fields of its response that the request decides
    store: bool
    items: list[Any]  # the request's own input
    writers: list[ResponseWriter]  # one for each attempt at a reply; the last one holds the reply
    outlasting: list[JsonObject] | None  # of a compaction, the items that are kept beside the summary
    earlier: Sequence[StoredTurn] = ()  # the turns that it continues, which its handler sets

    @property
    def response_id(self) -> str:
        return str(self.echoed["id"])

    def keep_id_of(self, first: "ResponseCall") -> None:
        self.echoed["id"] = first.response_id

    def response(self) -> bytes:
        return self.writers[-1].whole()

    def turns(self) -> list[StoredTurn]:
        """The conversation that a later response continues, once the encoder has finished."""
        earlier, items = (self.earlier, self.items) if self.outlasting is None else ((), self.outlasting)
        added = msgspec.json.encode([*items, *self.writers[-1].output])
        return [*earlier, StoredTurn(self.response_id, added)]


def previous_response_id(body: JsonObject) -> str | None:
    return read(body, _Previous).previous_response_id or None


def input_items(body: JsonObject) -> list[Any]:
    given = read(body, _Input).input
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


def parse(body: JsonObject, history: list[JsonObject]) -> ResponseCall:
    """`history` holds the items of the conversation that the request continues, if any."""
    call = parse_warm_up(body, history)
    assert isinstance(call.request.input, Conversation)
    check_message_count(len(call.request.input.messages), "input")
    check_message_count(len(history) + len(call.items), "input")
    return call


def parse_warm_up(body: JsonObject, history: list[JsonObject]) -> ResponseCall:
    """Like `parse`, but allows an empty input, for a request that generates nothing."""
    return _parse(body, history, carries_instructions=False)


def parse_compact(body: JsonObject, history: list[JsonObject]) -> ResponseCall:
    """The client keeps only this route's output, so the summary also carries the input's system messages."""
    read(body, _Compact)
    items = input_items(body)
    check_message_count(len(history) + len(items), "input")
    asked = {**body, "input": [*items, {"type": TRIGGER}], "stream": False, "store": False}
    return _parse(asked, history, carries_instructions=True)


def with_head_of(record: bytes, body: JsonObject) -> JsonObject:
    """Completes a compaction request from the previous response, so that its cached prefix is reused."""
    head = msgspec.json.decode(response_of(record), type=_PromptHead)
    return msgspec.structs.asdict(head) | {name: value for name, value in body.items() if value is not None}


def response_of(record: bytes) -> bytes:
    return bytes(decode_record(record).response)


def deleted_reply(response_id: str) -> bytes:
    return msgspec.json.encode({"id": response_id, "object": "response.deleted", "deleted": True})


def compacted_reply(response: bytes) -> bytes:
    fields = msgspec.structs.asdict(msgspec.json.decode(response, type=_Compacted))
    return msgspec.json.encode({**fields, "object": "response.compaction"})


def count_reply(input_tokens: int) -> bytes:
    return msgspec.json.encode({"object": "response.input_tokens", "input_tokens": input_tokens})


def _parse(body: JsonObject, history: list[JsonObject], carries_instructions: bool) -> ResponseCall:
    fields = read({**body, "tool_choice": flat_choice(body.get("tool_choice"))}, _Body)
    items = input_items(body)
    if body.get("prompt"):
        raise invalid("prompt", "Stored prompts are not supported: send `instructions` and `input`.")
    check_message_count(max(len(history) + len(items), 1), "input")
    repairs: list[str] = []
    for name, shape in (("reasoning", _Reasoning), ("text", _Text)):
        name_unread(body.get(name), shape.__struct_fields__, name, repairs)
    table = ToolTable(repairs)
    conversation, reader = _conversation(fields, history, items, table, repairs)
    if reader.wants_compaction:
        conversation = asking_for_summary(conversation)
    request = fields.request(WorkerRoute.CHAT, conversation, forward_sampling(body, _KNOWN, repairs), repairs)
    request.max_tokens = fields.max_output_tokens
    if fields.parallel_tool_calls is False:
        request.options["parallel_tool_calls"] = False
    if fields.wants_logprobs and not reader.wants_compaction:
        request.options.update(logprobs=True, top_logprobs=fields.top_logprobs or 0)
    echoed = {"id": new_id("resp_"), "object": "response", **echo(body)}
    instructions = list(reader.instructions) if carries_instructions else reader.restored
    style, wants_summary = fields.style, reader.wants_compaction
    writers: list[ResponseWriter] = []

    def new_encoder(context: ReplyContext) -> Encoder:
        writer = ResponseWriter(
            context, with_defaults_of(request, context.sampling_defaults, echoed), table, style
        )
        writers.append(writer)
        if wants_summary:
            return BlockEncoder(request, context, SummaryWriter(writer, instructions))
        if not request.options.get("logprobs"):
            return BlockEncoder(request, context, writer)
        writer.logprobs = []
        return AnswerLogprobs(BlockEncoder(request, context, writer), writer.logprobs)

    outlasting = list(filter(_outlasts_compaction, [*history, *items])) if wants_summary else None
    return ResponseCall(
        request,
        guarding_calls(request, new_encoder),
        echoed,
        echoed["store"],
        items,
        writers,
        outlasting,
    )


def _outlasts_compaction(item: JsonObject) -> bool:
    return item.get("role") in ("system", "developer") or item.get("type") == "configuration_update"


def _conversation(
    fields: _Body, history: list[JsonObject], items: list[Any], table: ToolTable, repairs: list[str]
) -> tuple[Conversation, ItemReader]:
    table.declare(fields.tools or [], "tools")
    transcript = Transcript()
    if fields.instructions:
        transcript.add_message("system", [fields.instructions])
    reader = ItemReader(transcript, table, repairs)
    for some in (history, items):
        reader.add(read_each(some, Item, "input"))
    tools, choice = table.resolve(fields.tool_choice)
    text = read(reader.latest_text, _Text, "input.text") if reader.latest_text else fields.text
    conversation = Conversation(
        messages=transcript.messages(),
        tools=tools or None,
        deferred_tools=list(table.loaded.values()),
        tool_choice=choice,
        response_format=_response_format(text.format if text else None),
        reasoning_effort=reader.latest_effort or (fields.reasoning.effort if fields.reasoning else None),
        template_arguments=fields.chat_template_kwargs or {},
        allowed_tools=table.allowed,
        drops_old_turns=fields.truncation == "auto",
    )
    return conversation, reader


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
