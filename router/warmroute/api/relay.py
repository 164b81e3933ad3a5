"""A chat or completions stream: the worker's own bytes, patched only where they would mislead."""

from collections import defaultdict

from msgspec.json import encode

from warmroute.api.arguments import is_unclosed
from warmroute.api.dialect import ReplyContext
from warmroute.api.errors import openai_error_body
from warmroute.api.wire import decode_reply, reached_cap, usage_object
from warmroute.errors import RequestError
from warmroute.reply import Chunk, ToolCallDelta, Usage
from warmroute.request import JsonObject, Request

_DONE = b"data: [DONE]\n\n"


class _SentCall:
    def __init__(self, index: int) -> None:
        self.index = index  # the SDK's accumulator needs indexes that count up from 0
        self.has_id = False
        self.has_name = False
        self.fragments: list[str] = []


class _SentChoice:
    """What the client has of one choice. The SDK's accumulator would join a repeat to the first."""

    def __init__(self) -> None:
        self.has_role = False
        self.calls: dict[int, _SentCall] = {}

    def note_call(self, call: ToolCallDelta, written: JsonObject) -> None:
        sent = self.calls.get(call.index) or self.calls.setdefault(call.index, _SentCall(len(self.calls)))
        written["index"] = sent.index
        if sent.has_id:
            written.pop("id", None)
        sent.has_id |= bool(call.id)
        if call.function:
            if sent.has_name:
                written["function"].pop("name", None)
            sent.has_name |= bool(call.function.name)
            sent.fragments.append(call.function.arguments or "")

    def has_unclosed_call(self) -> bool:
        return any(is_unclosed("".join(call.fragments)) for call in self.calls.values())


class Relay:
    def __init__(self, request: Request, include_usage: bool, context: ReplyContext) -> None:
        self._request = request
        self._include_usage = include_usage
        self._context = context
        self._head: JsonObject = {}  # id, object, created and model: the same in every event
        self._rename: tuple[bytes, bytes] | None = None
        self._is_verbatim = False  # whether this worker's events have that head, but for the model
        self._is_resumed = False
        self._choices: defaultdict[int, _SentChoice] = defaultdict(_SentChoice)
        self._endings: list[JsonObject] = []  # last events after tool calls; usage decides their reason

    def start(self) -> bytes:
        return b""

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        if not self._is_verbatim:
            return self._patched(payload, chunk, first_index)
        for choice in chunk.choices:
            delta = choice.delta
            if choice.finish_reason or (delta and (delta.role or delta.tool_calls)):
                return self._patched(payload, chunk, first_index)
        if self._rename:
            if self._rename[0] not in payload:
                return self._patched(payload, chunk, first_index)
            payload = payload.replace(*self._rename, 1)
        return b"data: %b\n\n" % payload

    def resumed(self) -> None:
        if self._head:
            self._is_verbatim = False
            self._is_resumed = True

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def finish(self, usage: Usage) -> bytes:
        at_cap = reached_cap(self._request, self._context, usage)
        for event in self._endings:
            for choice in event["choices"]:
                sent = self._choices[choice["index"]]
                if choice.get("finish_reason") and sent.calls and (at_cap or sent.has_unclosed_call()):
                    choice["finish_reason"] = "length"
        events = self._endings
        if self._include_usage:
            events.append({**self._head, "choices": [], "usage": usage_object(usage)})
        return b"".join(map(_frame, events)) + _DONE

    def fail(self, error: RequestError) -> bytes:
        return _frame(openai_error_body(error)) + _DONE

    def _patched(self, payload: bytes, chunk: Chunk, first_index: int) -> bytes:
        event = decode_reply(payload)
        if not self._head:
            self._adopt(event)
        event.update(self._head)
        ends_calls = False
        for choice, written in zip(chunk.choices, event.setdefault("choices", []), strict=True):
            written["index"] = choice.index + first_index
            sent = self._choices[written["index"]]
            if delta := choice.delta:
                if sent.has_role:
                    written["delta"].pop("role", None)
                sent.has_role |= bool(delta.role)
                for position, call in enumerate(delta.tool_calls or ()):
                    sent.note_call(call, written["delta"]["tool_calls"][position])
            if self._is_resumed:
                written.pop("prompt_token_ids", None)
            ends_calls |= bool(choice.finish_reason and sent.calls)
        if self._is_resumed:
            event.pop("prompt_token_ids", None)  # the second worker's prompt is not the client's
        if ends_calls:
            self._endings.append(event)
            return b""
        return _frame(event)

    def _adopt(self, first: JsonObject) -> None:
        model = self._context.model
        self._head = {name: first[name] for name in ("id", "object", "created") if name in first}
        self._head["model"] = model
        self._is_verbatim = self._context.prompt_count == 1
        if first.get("model") != model:
            self._rename = (b'"model":' + encode(first.get("model")), b'"model":' + encode(model))


def _frame(event: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode(event)
