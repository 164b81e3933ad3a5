"""Any OpenAI-compatible endpoint as an engine. It takes text, and tells nothing of its cache."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from warmroute.errors import ContextOverflowError, Fault, RequestError
from warmroute.fleet.client.failures import CLIENT_STATUSES, FailureKind, WorkerError
from warmroute.reply import Chunk
from warmroute.request import Conversation, JsonObject, PlainPrompts, Request, WorkerRoute

_OVERFLOW = re.compile(r"context[_ ](length|size|window)|prompt is too long", re.IGNORECASE)
_MESSAGE_FIELDS = ("name", "tool_call_id", "refusal")
# Some endpoints refuse these fields. Each word of a refusal stands for a field that we then stop sending.
_NEGOTIABLE = {
    "reasoning_content": "reasoning_content",
    "reasoning_effort": "reasoning_effort",
    "stream_options": "stream_options",
    "max_completion_tokens": "max_tokens",
}
_UNKNOWN_FIELD = re.compile(r"unsupported|not supported|unrecognized|unknown|not permitted|not allowed", re.I)


class Body(msgspec.Struct):
    content: bytes
    negotiable: frozenset[str]  # the fields in it that could be given up
    repairs: list[str]


class OpenAiEngine:
    """One for each upstream model."""

    decode_chunk = staticmethod(msgspec.json.Decoder(Chunk).decode)

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._refused: frozenset[str] = frozenset()

    def write(self, request: Request) -> Body:
        fields = {**request.options, "model": self._model_name}
        if isinstance(request.input, Conversation):
            fields |= _conversation_fields(request.input)
        elif not request.route.scores_pairs:
            prompts = request.input.prompts
            name = "prompt" if request.route.generates else "input"
            fields[name] = prompts[0] if len(prompts) == 1 else prompts
        for name in ("truncate_prompt_tokens", "truncation_side"):
            if (value := getattr(request.input, name)) is not None:
                fields[name] = value
        if request.max_tokens is not None:
            fields["max_tokens"] = request.max_tokens
        if request.choice_count > 1:
            fields["n"] = request.choice_count
        if not request.unstreamable:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        return self._without_refused_fields(fields)

    def classify_error(self, status: int, error: Any) -> RequestError | WorkerError:
        """What an error reply or error event means."""
        error = error if isinstance(error, dict) else {"message": error}
        if status in CLIENT_STATUSES:
            return _client_error(error)
        if status in (429, 503, 529):
            return WorkerError(FailureKind.BUSY, f"is full or limits our rate (status {status})")
        hints = {401: "upstream_api_key", 403: "upstream_api_key", 404: "the URL and upstream_model"}
        reason = f"answered with status {status}" + (f"; check {hints[status]}" if status in hints else "")
        return WorkerError(FailureKind.BROKEN if status >= 500 else FailureKind.UNREACHABLE, reason)

    def gives_up_field(self, body: Body, error: RequestError) -> bool:
        """If the error refuses a field that we can do without, leaves it out from now on and returns True."""
        named = {field for word, field in _NEGOTIABLE.items() if word in error.message} & body.negotiable
        # A refused value, such as an effort that this model lacks, says nothing of other requests.
        if not named or not _UNKNOWN_FIELD.search(error.message) or "value" in error.message.lower():
            return False
        self._refused |= named
        return True

    def _without_refused_fields(self, fields: JsonObject) -> Body:
        refused, repairs = self._refused, []
        thoughts = [message for message in fields.get("messages", ()) if "reasoning_content" in message]
        present = {*fields, *(["reasoning_content"] if thoughts else [])}
        for name in refused & present:
            if name == "max_tokens":
                fields["max_completion_tokens"] = fields.pop(name)
            elif name == "stream_options":
                del fields[name]
            else:
                for holder in thoughts if name == "reasoning_content" else [fields]:
                    del holder[name]
                repairs.append(f"skipped_{name}")
        negotiable = frozenset(_NEGOTIABLE.values()) & present - refused
        return Body(msgspec.json.encode(fields), negotiable, repairs)


def path_of(route: WorkerRoute) -> str:
    return route.removeprefix("/v1")


class StreamNormalizer:
    """Rewrites the lines of an endpoint's stream as those that a worker would have sent."""

    def __init__(self) -> None:
        self._finished: set[int] = set()  # the choices that have ended
        self._call_ids: dict[int, list[str | None]] = {}  # by choice

    def normalize(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            if not line.startswith(b"data:") or not (payload := line[5:].strip()):
                continue
            if payload == b"[DONE]":
                yield line
                continue
            try:
                events = self._events(msgspec.json.decode(payload, type=JsonObject))
                yield from [b"data:" + msgspec.json.encode(event) for event in events]
            except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise WorkerError(FailureKind.BROKEN, "sent an event that is not a chunk") from None

    def _events(self, event: JsonObject) -> Iterator[JsonObject]:
        if error := event.pop("error", None):
            yield {"error": error}
            return
        if usage := event.pop("usage", None):  # some put it beside the last choice, or in every event
            yield {"usage": usage, "system_fingerprint": event.get("system_fingerprint")}
        if choices := [choice for choice in event.get("choices") or () if self._normalize_choice(choice)]:
            yield event | {"choices": choices}

    def _normalize_choice(self, choice: JsonObject) -> bool:
        """Returns False for a choice that should be left out."""
        index, delta = choice.setdefault("index", 0), choice.get("delta") or {}
        if index in self._finished:  # an empty choice may come again with the usage
            if choice.get("text") or delta.get("content") or delta.get("tool_calls"):
                raise WorkerError(FailureKind.BROKEN, "went on after the end of its reply")
            return False
        for call in delta.get("tool_calls") or ():
            self._assign_index(call, self._call_ids.setdefault(index, []))
        choice["finish_reason"] = choice.get("finish_reason") or None
        if choice["finish_reason"]:
            self._finished.add(index)
        return True

    def _assign_index(self, call: JsonObject, call_ids: list[str | None]) -> None:
        """Some endpoints give every call the index 0, or none, and tell calls apart by their ids."""
        call_id, index = call.get("id"), call.get("index")
        if call_id and call_id in call_ids:
            call["index"] = call_ids.index(call_id)
        elif call_id or not call_ids or (index or 0) >= len(call_ids):
            call["index"] = len(call_ids)
            call_ids.append(call_id)
        elif index is None:
            call["index"] = len(call_ids) - 1


def _client_error(error: JsonObject) -> RequestError:
    message, param = str(error.get("message") or "The upstream refused the request."), error.get("param")
    prompt_tokens, context_tokens = error.get("n_prompt_tokens"), error.get("n_ctx")  # llama.cpp's
    if isinstance(prompt_tokens, int) and isinstance(context_tokens, int):
        return ContextOverflowError(prompt_tokens, context_tokens)
    if _OVERFLOW.search(f"{error.get('code')} {message}"):
        return RequestError(
            message, Fault.CONTEXT_OVERFLOW, reason="The prompt is too long for the upstream."
        )
    param = param if isinstance(param, str) else None
    return RequestError(message, param=param, reason="The upstream refused the request as invalid.")


def _conversation_fields(asked: Conversation) -> JsonObject:
    declared = [tool for message in asked.messages for tool in message.get("tools") or ()]
    tools = [*(asked.tools or ()), *declared, *asked.deferred_tools]
    if asked.allowed_tools and asked.tool_choice == "required":  # or it could be forced to a forbidden call
        tools = [tool for tool in tools if tool.get("function", {}).get("name") in asked.allowed_tools]
    fields = {
        "messages": [_message(message) for message in asked.messages],
        "tools": tools or None,
        "tool_choice": asked.tool_choice if tools else None,
        "response_format": asked.response_format,
        "reasoning_effort": "none" if asked.thinking is False else asked.reasoning_effort,
        # The rest is no part of OpenAI's API, and is sent only where the client asked for it.
        "documents": asked.documents,
        "chat_template": asked.chat_template,
        "chat_template_kwargs": asked.template_arguments or None,
        "continue_final_message": asked.continue_final_message or None,
        "add_generation_prompt": None if asked.add_generation_prompt else False,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _message(message: JsonObject) -> JsonObject:
    role, content = message["role"], message.get("content")
    sent = {name: message[name] for name in _MESSAGE_FIELDS if message.get(name) is not None}
    sent["role"] = "system" if role == "developer" else role  # only OpenAI knows the newer word
    sent["content"] = [_part(part) for part in content] if isinstance(content, list) else content
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [_call(call) for call in calls]
    elif content is None:
        sent["content"] = ""
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        sent["reasoning_content"] = reasoning
    return sent


def _part(part: str | JsonObject) -> JsonObject:
    if isinstance(part, str) or part.get("type") in ("text", "input_text", "output_text"):
        return {"type": "text", "text": part if isinstance(part, str) else part["text"]}
    return {
        name: value for name, value in part.items() if name != "uuid"
    }  # it could name another tenant's image


def _call(call: JsonObject) -> JsonObject:
    arguments = call["function"].get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return call | {"type": "function", "function": {"name": call["function"]["name"], "arguments": text}}


def single_prompts(request: Request) -> list[Request]:
    """Not every endpoint streams a list of prompts, so each is asked for on its own."""
    asked = request.input
    if request.unstreamable or not isinstance(asked, PlainPrompts):
        return [request]
    inputs = [msgspec.structs.replace(asked, prompts=[prompt]) for prompt in asked.prompts]
    return [msgspec.structs.replace(request, input=each) for each in inputs]
