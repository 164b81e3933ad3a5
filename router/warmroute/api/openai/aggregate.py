"""Builds a whole chat or completions reply from the stream, as vLLM would have sent it."""

from collections import defaultdict
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder, decode, encode

from warmroute.api.dialect import ReplyContext
from warmroute.api.errors import openai_error_body
from warmroute.api.openai.chunks import ChunkRewriter
from warmroute.api.wire import closing_fields, unreadable_reply
from warmroute.errors import RequestError
from warmroute.reply import Chunk, Usage
from warmroute.request import JsonObject, Request, WorkerRoute

_Scalar = str | int | float | bool | None
# The items of the lists in a choice's objects stay as the worker wrote them. Logprobs are most of a reply.
_Object = dict[str, list[Raw] | JsonObject | _Scalar]
_WrittenChoice = dict[str, _Object | list[Any] | _Scalar]
_EVENT = Decoder(dict[str, list[_WrittenChoice | list[Any] | _Scalar] | JsonObject | _Scalar])


class _DeltaObject:
    """An object that arrives in deltas, whose strings are to be joined."""

    def __init__(self) -> None:
        self._values: JsonObject = {}
        self._texts: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, delta: JsonObject) -> None:
        for name, value in delta.items():
            if type(value) is str:
                self._texts[name].append(value)
            else:
                _merge(self._values, name, value)

    def whole(self) -> JsonObject:
        return self._values | {name: "".join(pieces) for name, pieces in self._texts.items()}


class _Choice:
    def __init__(self) -> None:
        self._fields: JsonObject = {"logprobs": None, "finish_reason": None, "stop_reason": None}
        self._text: list[str] = []
        self._message = _DeltaObject()
        self._calls: defaultdict[int, JsonObject] = defaultdict(dict)
        self._functions: defaultdict[int, _DeltaObject] = defaultdict(_DeltaObject)

    def add(self, written: JsonObject) -> None:
        if text := written.pop("text", None):
            self._text.append(text)
        if delta := written.pop("delta", None):
            for call in delta.pop("tool_calls", None) or ():
                index = call.pop("index")
                self._functions[index].add(call.pop("function", None) or {})
                _merge_all(self._calls[index], call)
            self._message.add(delta)
        _merge_all(self._fields, written)

    def as_completion(self) -> JsonObject:
        return {**self._fields, "text": "".join(self._text)}

    def as_chat(self) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": None, "refusal": None, "reasoning": None}
        message.update(self._message.whole())
        if not message["content"]:
            message["content"] = None if self._functions or message["reasoning"] else ""
        if self._functions:
            message["tool_calls"] = [self._call(index) for index in self._functions]
        return {**self._fields, "message": message}

    def _call(self, index: int) -> JsonObject:
        function = self._functions[index].whole()
        function["arguments"] = function.get("arguments") or ""
        return {**self._calls[index], "type": "function", "function": function}


class Aggregator:
    def __init__(self, request: Request, context: ReplyContext) -> None:
        self._is_chat = request.route is WorkerRoute.CHAT
        self._rewriter = ChunkRewriter(request, context)
        self._fields: JsonObject = {}
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    def start(self) -> bytes:
        return b""

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        if event := self._rewriter.rewrite(_decode(payload), chunk, first_index):
            self._add(event)
        return b""

    def resumed(self) -> None:
        self._rewriter.resumed()

    def keep_alive(self) -> bytes:
        return b""

    def finish(self, usage: Usage) -> bytes:
        for event in self._rewriter.held(usage):
            self._add(event)
        choices = [self._choices[index] for index in sorted(self._choices)]
        return encode(
            {
                **self._fields,
                "object": "chat.completion" if self._is_chat else "text_completion",
                "choices": [
                    choice.as_chat() if self._is_chat else choice.as_completion() for choice in choices
                ],
                **closing_fields(usage),
            }
        )

    def fail(self, error: RequestError) -> bytes:
        return encode(openai_error_body(error))

    def _add(self, event: JsonObject) -> None:
        for written in event.pop("choices"):
            self._choices[written["index"]].add(written)
        for name, value in event.items():
            if self._fields.get(name) is None:
                self._fields[name] = value


def _decode(payload: bytes) -> JsonObject:
    try:
        event: JsonObject = _EVENT.decode(payload)
    except (ValueError, RecursionError):
        raise unreadable_reply() from None
    for choice in event.get("choices", ()):
        if (delta := choice.get("delta")) and delta.get("tool_calls"):
            delta["tool_calls"] = list(map(decode, delta["tool_calls"]))
    return event


def _merge_all(into: JsonObject, fields: JsonObject) -> None:
    for name, value in fields.items():
        if value is not None or name not in into:
            _merge(into, name, value)


def _merge(into: JsonObject, name: str, value: object) -> None:
    """Extends a list (token ids, logprobs) or an object. Any other value but null replaces the old one."""
    held = into.get(name)
    if type(held) is list and type(value) is list:
        held.extend(value)
    elif type(held) is dict and type(value) is dict:
        _merge_all(held, value)
    elif value is not None or held is None:
        into[name] = value
