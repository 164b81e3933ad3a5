"""Writes a reply as Anthropic's stream events, or as one whole message."""

from msgspec.json import encode

from warmroute.api.blocks import Block, Ending, Kind
from warmroute.api.dialect import ReplyContext
from warmroute.api.encoded import encode_reasoning, new_id
from warmroute.api.errors import anthropic_error_body
from warmroute.api.tool_calls import parse_object
from warmroute.errors import RequestError
from warmroute.reply import Usage
from warmroute.request import JsonObject

_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{%b:%%b}}\n\n'
_DELTA_FIELDS = {
    Kind.TEXT: b'"type":"text_delta","text"',
    Kind.REASONING: b'"type":"thinking_delta","thinking"',
    Kind.CALL: b'"type":"input_json_delta","partial_json"',
}


class MessageWriter:
    def __init__(self, context: ReplyContext, hides_thinking: bool) -> None:
        self._context = context
        self._hides_thinking = hides_thinking
        self._delta = b""  # the open block's delta event, with a place for the text
        self._is_hidden = False
        self._content: list[JsonObject] = []
        self._message: JsonObject = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": context.model,
            "content": self._content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(context.prompt_tokens, 0)),
        }

    def start(self) -> bytes:
        return _event("message_start", message=self._message)

    def open(self, block: Block) -> bytes:
        index = len(self._content)
        self._delta = _DELTA % (index, _DELTA_FIELDS[block.kind])
        self._is_hidden = self._hides_thinking and block.kind is Kind.REASONING
        if block.kind is Kind.TEXT:
            self._content.append({"type": "text", "text": ""})
        elif block.kind is Kind.REASONING:
            self._content.append({"type": "thinking", "thinking": "", "signature": ""})
        else:
            self._content.append(
                {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": {}}
            )
        return _event("content_block_start", index=index, content_block=self._content[index])

    def extend(self, text: str) -> bytes:
        return b"" if self._is_hidden else self._delta % encode(text)

    def close(self, block: Block) -> bytes:
        index, written, events = len(self._content) - 1, self._content[-1], b""
        self._delta = b""
        if block.kind is Kind.TEXT:
            written["text"] = block.text
        elif block.kind is Kind.CALL:
            written["input"] = _input(block)
        else:
            shown, hidden = ("", block.text) if self._is_hidden else (block.text, "")
            written.update(thinking=shown, signature=block.provider_state or encode_reasoning(hidden))
            delta = {"type": "signature_delta", "signature": written["signature"]}
            events = _event("content_block_delta", index=index, delta=delta)
        return events + _event("content_block_stop", index=index)

    def keep_alive(self) -> bytes:
        # Some versions of Claude Code do not reset their idle timer on a ping, but all do on an empty delta.
        return _event("ping") + (self._delta % b'""' if self._delta else b"")

    def end(self, ending: Ending) -> bytes:
        reason = self._stop_reason(ending)
        stop = {
            "stop_reason": reason,
            "stop_sequence": ending.stop_string if reason == "stop_sequence" else None,
        }
        self._message.update(stop, usage=_usage(ending.usage))
        return _event("message_delta", delta=stop, usage=self._message["usage"]) + _event("message_stop")

    def fail(self, error: RequestError) -> bytes:
        return b"event: error\ndata: %b\n\n" % encode(anthropic_error_body(error, self._context.request_id))

    def whole(self) -> bytes:
        return encode(self._message)

    def _stop_reason(self, ending: Ending) -> str:
        if ending.is_cut:
            return "model_context_window_exceeded" if self._context.context_limited else "max_tokens"
        if ending.is_filtered or ending.is_refusal:
            return "refusal"
        if ending.has_calls:
            return "tool_use"
        return "end_turn" if ending.stop_string is None else "stop_sequence"


def _input(call: Block) -> JsonObject:
    parsed = parse_object(call.text)
    if parsed is not None:
        return parsed
    # `input` must be an object. For broken JSON, an empty one would be run as a call with no arguments.
    return {} if call.is_cut else {"INVALID_JSON": call.text}


def _usage(usage: Usage) -> JsonObject:
    """Clients add up the three input counts, so `input_tokens` leaves out the cached tokens."""
    cached = usage.cached_tokens or 0
    written: JsonObject = {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens,
    }
    if usage.reasoning_tokens is not None:
        written["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return written


def _event(name: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))
