"""Writes a reply as the stream events of the Responses API, or as one whole response."""

import time
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from msgspec.json import encode
from msgspec.structs import replace

from warmroute.api.blocks import Block, Ending, Kind
from warmroute.api.dialect import ReplyContext
from warmroute.api.encoded import encode_reasoning
from warmroute.api.errors import failed_response_error
from warmroute.api.openai.compaction import Instruction, Summary, encode_summary
from warmroute.api.openai.responses_client_tools import CLIENT_TOOLS
from warmroute.api.openai.responses_history import output_item_id
from warmroute.api.openai.responses_logprobs import Logprob
from warmroute.api.openai.responses_tools import SEARCH, Origin, ToolTable, custom_input
from warmroute.api.tool_calls import parse_object
from warmroute.errors import Fault, RequestError
from warmroute.reply import Usage
from warmroute.request import JsonObject


class ReasoningStyle(NamedTuple):
    as_summary: bool  # a client that asks for a summary shows nothing else, so it gets all reasoning as one
    encodes_reasoning: bool


class _TextShape(NamedTuple):
    """Where a kind of text sits in its item, and what its events are called."""

    field: str
    index_field: str
    part_event: str
    text_event: str
    part_fields: JsonObject
    event_fields: JsonObject
    text_field: str = "text"


_ANSWER = _TextShape(
    "content",
    "content_index",
    "response.content_part",
    "response.output_text",
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)
_REFUSAL = _ANSWER._replace(
    text_event="response.refusal", part_fields={"type": "refusal"}, event_fields={}, text_field="refusal"
)
_REASONING = _TextShape(
    "content",
    "content_index",
    "response.content_part",
    "response.reasoning_text",
    {"type": "reasoning_text"},
    {},
)
_SUMMARY = _TextShape(
    "summary",
    "summary_index",
    "response.reasoning_summary_part",
    "response.reasoning_summary_text",
    {"type": "summary_text"},
    {},
)


class ResponseWriter:
    def __init__(
        self, context: ReplyContext, echoed: JsonObject, table: ToolTable, style: ReasoningStyle
    ) -> None:
        self._began_s = time.monotonic()
        self._table = table
        self._style = style
        self._sequence: Iterator[int] = count()
        self._place: JsonObject = {}  # the fields by which events name the open item or its part
        self._delta = b""  # the open item's delta event, with places for the text and the sequence number
        self._item: JsonObject = {}
        self._part_logprobs: list[Logprob] | None = None  # of the open text, if they were asked for
        self.logprobs: list[Logprob] | None = None  # filled by AnswerLogprobs before each `extend`
        self.output: list[JsonObject] = []  # the finished items
        self._response: JsonObject = {
            **echoed,
            "created_at": context.created_s,
            "completed_at": None,
            "model": context.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self.output,
            "usage": None,
        }

    def start(self) -> bytes:
        return self._event("response.created", response=self._response) + self.keep_alive()

    def open(self, block: Block) -> bytes:
        self._delta, self._part_logprobs = b"", None
        if block.kind is Kind.CALL and self._table.origin(block.call.name).type in CLIENT_TOOLS:
            return b""  # its item cannot be written before its arguments are known
        if block.provider_state:
            return self.add_item(
                "rs_", {"type": "reasoning", "summary": [], "encrypted_content": block.provider_state}
            )
        self._item = self._new_item(block)
        self._place = {"item_id": self._item["id"], "output_index": len(self.output)}
        events = self._event("response.output_item.added", output_index=len(self.output), item=self._item)
        if block.kind is not Kind.CALL:
            shape = self._shape(block)
            self._place[shape.index_field] = 0
            self._delta = _delta_template(shape.text_event, self._place | shape.event_fields)
            if shape is _ANSWER and self.logprobs is not None:
                self._part_logprobs = []
            part = {**shape.part_fields, shape.text_field: ""}
            return events + self._event(f"{shape.part_event}.added", **self._place, part=part)
        # A custom tool's text is known only once the JSON around it can be parsed.
        is_function = self._item["type"] == "function_call"
        self._delta = _delta_template("response.function_call_arguments", self._place) if is_function else b""
        return events

    def extend(self, text: str) -> bytes:
        if self._part_logprobs is not None and self.logprobs:
            self._part_logprobs += self.logprobs
            event = self._event(
                "response.output_text.delta", **self._place, delta=text, logprobs=self.logprobs
            )
            self.logprobs.clear()
            return event
        return self._delta % (encode(text), next(self._sequence)) if self._delta else b""

    def close(self, block: Block) -> bytes:
        if block.provider_state:
            return b""
        if (
            block.kind is Kind.CALL
            and (tool_type := self._table.origin(block.call.name).type) in CLIENT_TOOLS
        ):
            return b"" if block.is_cut else self._add_client_call(block, tool_type)
        events = self._close_call(block) if block.kind is Kind.CALL else self._close_text(block)
        self._item["status"] = "incomplete" if block.is_cut else "completed"
        self.output.append(self._item)
        return events + self._event(
            "response.output_item.done", output_index=len(self.output) - 1, item=self._item
        )

    def add_item(self, id_prefix: str, fields: JsonObject) -> bytes:
        """Writes a whole item at once, with no delta events."""
        item, index = {"id": self._item_id(id_prefix), **fields}, len(self.output)
        self.output.append(item)
        begun = item | {"status": "in_progress"} if "status" in item else item
        events = self._event("response.output_item.added", output_index=index, item=begun)
        return events + self._event("response.output_item.done", output_index=index, item=item)

    def keep_alive(self) -> bytes:
        # Codex's idle timer counts events, not comment lines.
        return self._event("response.in_progress", response=self._response)

    def end(self, ending: Ending) -> bytes:
        self._response.update(status="completed", usage=_usage(ending.usage))
        if ending.is_cut or ending.is_filtered:
            reason = "max_output_tokens" if ending.is_cut else "content_filter"
            self._response.update(status="incomplete", incomplete_details={"reason": reason})
        else:
            elapsed_s = int(time.monotonic() - self._began_s)
            self._response["completed_at"] = self._response["created_at"] + elapsed_s
        return self._event(f"response.{self._response['status']}", response=self._response)

    def interrupt(self) -> bytes:
        """The end of a reply that its client has stopped. The unfinished item is left out."""
        self._response.update(status="incomplete", incomplete_details={"reason": "interrupted"})
        return self._event("response.incomplete", response=self._response)

    def fail(self, error: RequestError) -> bytes:
        self._response.update(status="failed", error=failed_response_error(error))
        return self._event("response.failed", response=self._response)

    def whole(self) -> bytes:
        return encode(self._response)

    def _item_id(self, prefix: str) -> str:
        return output_item_id(prefix, self._response["id"], len(self.output))

    def _add_client_call(self, block: Block, tool_type: str) -> bytes:
        tool = CLIENT_TOOLS[tool_type]
        fields: JsonObject = {"type": f"{tool_type}_call", "call_id": block.call.id, "status": "completed"}
        if tool_type == "shell":
            fields["environment"] = {"type": "local"}
        return self.add_item(tool.id_prefix, fields | {tool.payload_field: tool.payload(block.text)})

    def _shape(self, block: Block) -> _TextShape:
        if block.kind is Kind.TEXT:
            return _REFUSAL if block.is_refusal else _ANSWER
        return _SUMMARY if self._style.as_summary else _REASONING

    def _new_item(self, block: Block) -> JsonObject:
        item: JsonObject
        if block.kind is Kind.TEXT:
            prefix, item = "msg_", {"type": "message", "role": "assistant", "content": []}
        elif block.kind is Kind.REASONING:
            prefix, item = "rs_", {"type": "reasoning", "summary": [], self._shape(block).field: []}
        else:
            prefix, item = _new_call(self._table.origin(block.call.name))
            item["call_id"] = block.call.id
        return {"id": self._item_id(prefix), **item, "status": "in_progress"}

    def _close_text(self, block: Block) -> bytes:
        shape, text = self._shape(block), block.text
        logprobs = {"logprobs": self._part_logprobs} if self._part_logprobs else {}
        part = {**shape.part_fields, **logprobs, shape.text_field: text}
        self._item[shape.field] = [part]
        if block.kind is Kind.REASONING and self._style.encodes_reasoning:
            self._item["encrypted_content"] = encode_reasoning(text)
        events = self._event(
            f"{shape.text_event}.done",
            **self._place,
            **shape.event_fields | logprobs | {shape.text_field: text},
        )
        return events + self._event(f"{shape.part_event}.done", **self._place, part=part)

    def _close_call(self, block: Block) -> bytes:
        if self._item["type"] == "tool_search_call":
            self._item["arguments"] = parse_object(block.text) or {}
            return b""
        if self._item["type"] == "function_call":
            self._item["arguments"] = block.text
            if block.is_cut:
                return b""
            done = {"name": self._item["name"], "arguments": block.text}
            return self._event("response.function_call_arguments.done", **self._place, **done)
        if block.is_cut:  # Codex would run cut-off text, whatever the item's status
            return b""
        text = self._item["input"] = custom_input(block.text)
        events = self._event("response.custom_tool_call_input.delta", **self._place, delta=text)
        return events + self._event("response.custom_tool_call_input.done", **self._place, input=text)

    def _event(self, name: str, /, **fields: object) -> bytes:
        data = encode({"type": name, **fields, "sequence_number": next(self._sequence)})
        return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


class SummaryWriter:
    """Writes the model's text as one compaction item, and nothing else of its reply."""

    def __init__(self, writer: ResponseWriter, instructions: list[Instruction]) -> None:
        self._writer = writer
        self._instructions = instructions
        self._texts: list[str] = []
        self.start, self.keep_alive = writer.start, writer.keep_alive
        self.fail, self.whole = writer.fail, writer.whole

    def open(self, block: Block) -> bytes:
        return b""

    def extend(self, text: str) -> bytes:
        return b""

    def close(self, block: Block) -> bytes:
        if block.kind is Kind.TEXT:
            self._texts.append(block.text)
        return b""

    def end(self, ending: Ending) -> bytes:
        if not (text := "".join(self._texts).strip()):
            raise RequestError("The model wrote no summary of the conversation.", Fault.WORKER_FAILED)
        if ending.is_cut or ending.is_filtered:  # an error would leave the client stuck with a full context
            text += "\n[The summary was cut off here.]"
        encoded = encode_summary(Summary(text, self._instructions))
        events = self._writer.add_item("cmp_", {"type": "compaction", "encrypted_content": encoded})
        return events + self._writer.end(replace(ending, is_cut=False, is_filtered=False))


def _new_call(origin: Origin) -> tuple[str, JsonObject]:
    """Returns the prefix of the item's id, and the item's fields."""
    if origin.type == SEARCH:
        return "ts_", {"type": "tool_search_call", "execution": "client", "arguments": {}}
    named = {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
    if origin.type == "custom":
        return "ctc_", {"type": "custom_tool_call", **named, "input": ""}
    return "fc_", {"type": "function_call", **named, "arguments": ""}


def _delta_template(stem: str, fields: JsonObject) -> bytes:
    name = f"{stem}.delta"
    head = encode({"type": name, **fields}).removesuffix(b"}")
    return b'event: %b\ndata: %b,"delta":%%b,"sequence_number":%%d}\n\n' % (name.encode(), head)


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
