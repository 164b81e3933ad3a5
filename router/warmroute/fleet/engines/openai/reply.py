"""Rewrites an endpoint's reply, streamed or whole, as the one that a worker would have sent."""

import re
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from warmroute.fleet.client.failures import broken
from warmroute.fleet.engines.detect import REPLY_MARKS
from warmroute.fleet.engines.openai.request import BYTES_PER_TOKEN
from warmroute.reply import CompletionDetails, PromptDetails, WorkerUsage
from warmroute.request import JsonObject, PlainPrompts, Request, WorkerRoute
from warmroute.vectors import Vectors

# Any other reason is a failure, such as DeepSeek's `insufficient_system_resource`.
_FINISH_REASONS = {
    word: reason
    for reason, words in {
        "stop": ("stop", "end_turn", "stop_sequence", "eos", "eos_token"),
        "length": ("length", "model_length", "max_tokens", "model_context_window_exceeded", "repetition"),
        "tool_calls": ("tool_calls", "tool_use", "function_call"),
        "content_filter": (
            "content_filter",
            "safety",
            "sensitive",
            "recitation",
            "prohibited_content",
            "refusal",
        ),
    }.items()
    for word in words
}
_WORD = re.compile(r"\w{1,40}", re.ASCII)
# For servers that ignore `prompt_cache_key`: a field that only their replies have, and the request field that
# keeps their caches apart.
_CACHE_FIELD_BY_MARK = {
    **dict.fromkeys(REPLY_MARKS, "cache_salt"),
    "prompt_cache_hit_tokens": "user_id",  # DeepSeek
    "timings": "",  # llama.cpp has no such field
}
_LONGEST_REPLY_TOKENS = 1 << 18
# A reply is ended when its estimate passes this many times its cap, and this many tokens more.
_CAP_FACTOR, _CAP_SLACK_TOKENS = 8, 4096


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None
    cached_tokens: int | None = None  # Kimi
    prompt_cache_hit_tokens: int | None = None  # DeepSeek


class _Results(msgspec.Struct):
    data: list[dict[str, msgspec.Raw]] | None = None  # vectors stay unparsed
    results: list[msgspec.Raw] | None = None
    usage: Any = None


class _Calls:
    """Numbers one choice's calls, and gives each an id of its own.

    Some endpoints give every call the index 0, or none, and tell them apart by their ids. Others give them
    all one id, and tell them apart by their indexes.
    """

    def __init__(self) -> None:
        self.count = 0
        # The latest call under each of the endpoint's ids and indexes. The index None stands for any.
        self._by_id: dict[str, dict[int | None, int]] = {}
        self._by_index: dict[int | None, int] = {}

    def number(self, call: JsonObject) -> None:
        call_id, index, function = call.get("id"), call.get("index"), call.get("function") or {}
        same_id = self._by_id.setdefault(call_id, {}) if call_id else {}
        if call_id:  # under a new index, only a name shows that another call begins
            known = same_id.get(index, None if function.get("name") else same_id.get(None))
        else:  # likewise with neither an id nor an index
            known = None if index is None and function.get("name") else self._by_index.get(index)
        if known is None:
            known, self.count = self.count, self.count + 1
            call["id"] = call_id if call_id and not same_id else f"call_{secrets.token_hex(12)}"
            call["type"] = "function"
            same_id[index] = same_id[None] = known
        call["index"] = self._by_index[index] = self._by_index[None] = known


class Normalizer:
    """For one reply. Its methods raise WorkerError, or whatever Python raises for JSON of another shape."""

    def __init__(self, request: Request, tool_names: Mapping[str, str]) -> None:
        self.usage: WorkerUsage | None = None
        self.cache_field: str | None = None  # set if the reply shows what keeps this server's caches apart
        self._request = request
        self._prompt_count = len(request.input.prompts) if isinstance(request.input, PlainPrompts) else 1
        self._tool_names = tool_names
        self._finished: set[int] = set()  # the choices that have ended
        self._calls: dict[int, _Calls] = {}  # by choice
        self._answer_bytes = self._reasoning_bytes = self._empty_count = 0
        cap = request.max_tokens or _LONGEST_REPLY_TOKENS
        self._most_tokens = (_CAP_FACTOR * cap + _CAP_SLACK_TOKENS) * request.choice_count

    @property
    def estimated_tokens(self) -> int:
        return -(-(self._answer_bytes + self._reasoning_bytes) // BYTES_PER_TOKEN)

    def event(self, event: JsonObject) -> JsonObject | None:
        """Returns None for an event that tells the client nothing."""
        self._take_usage(event)  # some put it beside the last choice, or in every event
        choices = [choice for choice in event.get("choices") or () if self._streamed_choice(choice)]
        self._empty_count += not choices
        # Some providers leave reasoning out of the cap.
        if (
            self._answer_bytes // BYTES_PER_TOKEN + self._empty_count > self._most_tokens
            or self._reasoning_bytes // BYTES_PER_TOKEN > _LONGEST_REPLY_TOKENS + self._most_tokens
        ):
            raise broken("went far past the reply's token cap")
        return event | {"choices": choices} if choices else None

    def whole(self, reply: JsonObject) -> JsonObject:
        self._take_usage(reply)
        choices = reply.get("choices") or ()
        if len(choices) != self._prompt_count * self._request.choice_count:
            raise broken("sent a reply that lacks results, or has too many")
        for position, choice in enumerate(choices):
            choice.setdefault("index", position)
            for call_position, call in enumerate(choice.get("message", {}).get("tool_calls") or ()):
                call["index"] = call_position
            self._choice(choice, choice["message"] if self._request.route is WorkerRoute.CHAT else {})
            if not choice["finish_reason"]:
                raise broken("sent a reply that is not finished")
        return reply

    def check_results(self, body: bytes) -> None:
        """For embeddings, scores or a ranking, which need no rewriting."""
        reply = msgspec.json.decode(Vectors().take_from(body), type=_Results)
        self._take_usage({"usage": reply.usage})
        if reply.data is None and reply.results is None:
            raise broken("sent a reply that holds no result")
        vector_count = sum("embedding" in entry for entry in reply.data or ())
        if self._request.route is WorkerRoute.EMBEDDINGS and vector_count != self._prompt_count:
            raise broken("sent another number of vectors than there are inputs")

    def _streamed_choice(self, choice: JsonObject) -> bool:
        """Returns False for a choice that should be left out."""
        index, delta = choice.setdefault("index", 0), choice.get("delta") or {}
        if index in self._finished:  # an empty choice may come again with the usage
            if choice.get("text") or delta.get("content") or delta.get("tool_calls"):
                raise broken("went on after the end of its reply")
            return False
        is_first = index not in self._calls
        self._choice(choice, delta)
        if self._request.route is WorkerRoute.CHAT:
            choice["delta"] = delta | {"role": "assistant"} if is_first else delta
        if not is_first:
            delta.pop("role", None)
        return (
            is_first
            or any(delta.values())
            or any(choice[name] for name in choice.keys() - {"index", "delta"})
        )

    def _choice(self, choice: JsonObject, message: JsonObject) -> None:
        """`message` is the choice's delta, or its whole message."""
        index = choice["index"]
        calls = self._calls.get(index) or self._calls.setdefault(index, _Calls())
        if isinstance(parts := message.get("content"), list):  # Mistral's reasoning models
            message["content"] = _text_of(parts, "text")
            if reasoning := _text_of(parts, "thinking"):
                message["reasoning"] = reasoning
        self._answer_bytes += _size(message.get("content") or message.get("refusal") or choice.get("text"))
        self._reasoning_bytes += _size(message.get("reasoning") or message.get("reasoning_content"))
        for call in message.get("tool_calls") or ():
            calls.number(call)
            self._function(call.get("function") or {})
        choice["finish_reason"] = _finish_reason(choice.get("finish_reason"), has_calls=calls.count > 0)
        if choice["finish_reason"]:
            self._finished.add(index)
            self._note_server(choice)

    def _function(self, function: JsonObject) -> None:
        if (name := function.get("name", "")) in self._tool_names:
            function["name"] = self._tool_names[name]
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = msgspec.json.encode(function["arguments"]).decode()
        self._answer_bytes += max(_size(name) + _size(function.get("arguments")), 1)

    def _take_usage(self, holder: JsonObject) -> None:
        # Kimi puts a stream's usage in its last choice.
        given = holder.pop("usage", None) or (holder.get("choices") or [{}])[0].pop("usage", None)
        self._note_server(holder)
        if self._request.cache_salt:
            holder.pop("timings", None)  # llama.cpp's, which count the cached tokens too
        if not given:
            return
        try:
            self.usage = _standard_usage(msgspec.convert(given, _Usage))
        except msgspec.ValidationError:  # some rerankers count in other terms
            return
        self.usage.system_fingerprint = holder.get("system_fingerprint")
        self._note_server(given)

    def _note_server(self, fields: JsonObject) -> None:
        for mark in _CACHE_FIELD_BY_MARK.keys() & fields.keys():
            self.cache_field = _CACHE_FIELD_BY_MARK[mark]


def events_of(reply: JsonObject) -> Iterator[JsonObject]:
    """A whole reply as a stream. A call's end comes before the finish reason, which shows it to be whole."""
    head = {name: value for name, value in reply.items() if name != "choices"}
    for choice in reply["choices"]:
        if (message := choice.pop("message", None)) is None:
            yield head | {"choices": [choice]}
            continue
        head["object"] = "chat.completion.chunk"
        first = {"index": choice["index"], "delta": message | {"role": "assistant"}, "finish_reason": None}
        yield head | {"choices": [first | {"logprobs": choice.pop("logprobs", None)}]}
        yield head | {"choices": [choice | {"delta": {}}]}


def cut_reply(choice_count: int) -> bytes:
    """A chat reply that its token cap has ended before its first word."""
    choice = {"message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    head = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
    }
    return msgspec.json.encode(
        head | {"choices": [{"index": index, **choice} for index in range(choice_count)]}
    )


def _finish_reason(given: str | None, *, has_calls: bool) -> str | None:
    if not given:
        return None
    word = found[0].lower() if (found := _WORD.match(given)) else ""  # Gemini adds a colon and its own word
    if (reason := _FINISH_REASONS.get(word)) is None:
        raise broken(f"gave up on the request ({word})")
    return "tool_calls" if reason == "stop" and has_calls else reason


def _standard_usage(usage: _Usage) -> WorkerUsage:
    """Gemini and xAI leave reasoning out of `completion_tokens`, but not out of the total."""
    shown_tokens, details = usage.completion_tokens or 0, usage.completion_tokens_details
    hidden_tokens = max((usage.total_tokens or 0) - usage.prompt_tokens - shown_tokens, 0)
    if hidden_tokens and usage.completion_tokens is not None and not (details and details.reasoning_tokens):
        details = CompletionDetails(hidden_tokens)
    listed = (usage.prompt_tokens_details or PromptDetails()).cached_tokens
    counts = [
        each for each in (listed, usage.cached_tokens, usage.prompt_cache_hit_tokens) if each is not None
    ]
    cached = PromptDetails(max(counts)) if counts else None
    return WorkerUsage(usage.prompt_tokens, shown_tokens + hidden_tokens, cached, details)


def _text_of(parts: list[JsonObject], kind: str) -> str:
    texts = [part[kind] for part in parts if part.get("type") == kind]
    return "".join(text if isinstance(text, str) else _text_of(text, "text") for text in texts)


def _size(text: str | None) -> int:
    return len(text.encode()) if text else 0
