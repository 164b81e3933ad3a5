"""A whole chat or completions reply: the worker's stream, folded into what vLLM would have sent."""

from collections import defaultdict

from msgspec.json import encode

from warmroute.api.arguments import is_unclosed
from warmroute.api.dialect import ReplyContext
from warmroute.api.errors import openai_error_body
from warmroute.api.wire import decode_reply, reached_cap, usage_object
from warmroute.errors import RequestError
from warmroute.reply import Chunk, Usage
from warmroute.request import JsonObject, Request, WorkerRoute


class _Growing:
    """An object that arrives in deltas: its strings and lists are joined, but for the `fixed` ones."""

    def __init__(self, *fixed: str) -> None:
        self._fixed = fixed
        self._values: JsonObject = {}
        self._texts: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, delta: JsonObject) -> None:
        for name, value in delta.items():
            if name in self._fixed:
                self._values[name] = self._values.get(name) or value
            elif isinstance(value, str):
                self._texts[name].append(value)
            else:
                _merge(self._values, name, value)

    def whole(self) -> JsonObject:
        return self._values | {name: "".join(pieces) for name, pieces in self._texts.items()}


class _Choice:
    def __init__(self) -> None:
        self._fields: JsonObject = {"logprobs": None, "finish_reason": None, "stop_reason": None}
        self._text: list[str] = []
        self._message = _Growing("role")
        self._calls: dict[int, tuple[_Growing, _Growing]] = {}

    def add(self, written: JsonObject) -> None:
        self._text.append(written.pop("text", None) or "")
        delta = written.pop("delta", None) or {}
        for call in delta.pop("tool_calls", None) or ():
            index = call.pop("index", 0)
            if index not in self._calls:
                self._calls[index] = _Growing("id", "type"), _Growing("name")
            outer, function = self._calls[index]
            function.add(call.pop("function", None) or {})
            outer.add(call)
        self._message.add(delta)
        for name, value in written.items():
            _merge(self._fields, name, value)

    def as_completion(self, index: int) -> JsonObject:
        return {**self._fields, "index": index, "text": "".join(self._text)}

    def as_chat(self, index: int, at_cap: bool) -> JsonObject:
        message = {
            "content": "",
            "refusal": None,
            "reasoning": None,
            **self._message.whole(),
            "role": "assistant",
        }
        choice = {**self._fields, "index": index, "message": message}
        if not message["content"] and (self._calls or message["reasoning"]):
            message["content"] = None
        if self._calls:
            calls = message["tool_calls"] = [
                {**outer.whole(), "type": "function", "function": function.whole()}
                for outer, function in self._calls.values()
            ]
            for call in calls:
                call["function"]["arguments"] = call["function"].get("arguments") or ""
            if at_cap or any(is_unclosed(call["function"]["arguments"]) for call in calls):
                choice["finish_reason"] = "length"
        return choice


class Fold:
    def __init__(self, request: Request, context: ReplyContext) -> None:
        self._request = request
        self._context = context
        self._fields: JsonObject = {}
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._is_resumed = False

    def start(self) -> bytes:
        return b""

    def feed(self, payload: bytes, chunk: Chunk, first_index: int = 0) -> bytes:
        event = decode_reply(payload)
        for choice, written in zip(chunk.choices, event.pop("choices", ()), strict=True):
            if self._is_resumed:
                written.pop("prompt_token_ids", None)
            self._choices[choice.index + first_index].add(written)
        for name, value in event.items():
            if self._fields.get(name) is None:
                self._fields[name] = value
        return b""

    def resumed(self) -> None:
        self._is_resumed = bool(self._choices)

    def keep_alive(self) -> bytes:
        return b""

    def finish(self, usage: Usage) -> bytes:
        choices = sorted(self._choices.items())
        reply = {**self._fields, "model": self._context.model, "usage": usage_object(usage)}
        if self._request.route is WorkerRoute.CHAT:
            at_cap = reached_cap(self._request, self._context, usage)
            reply["object"] = "chat.completion"
            reply["choices"] = [choice.as_chat(index, at_cap) for index, choice in choices]
        else:
            reply["object"] = "text_completion"
            reply["choices"] = [choice.as_completion(index) for index, choice in choices]
        return encode(reply)

    def fail(self, error: RequestError) -> bytes:
        return encode(openai_error_body(error))


def _merge(into: JsonObject, name: str, value: object) -> None:
    """Lists grow, as token ids and logprobs do; any other value replaces the last, unless it is null."""
    held = into.get(name)
    if isinstance(held, list) and isinstance(value, list):
        held.extend(value)
    elif isinstance(held, dict) and isinstance(value, dict):
        for inner_name, inner_value in value.items():
            _merge(held, inner_name, inner_value)
    elif value is not None or held is None:
        into[name] = value
