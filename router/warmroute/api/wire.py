"""Pieces of the chat and completions wire format that streamed and whole replies share."""

import msgspec

from warmroute.api.dialect import ReplyContext
from warmroute.api.errors import openai_error_body
from warmroute.errors import Fault, RequestError
from warmroute.repairs import named
from warmroute.reply import Usage
from warmroute.request import JsonObject, Request

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
_OBJECT = msgspec.json.Decoder(JsonObject)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def wants_usage(asked: StreamOptions | None, repairs: list[str]) -> bool:
    """Whether a stream ends with its usage. No earlier event has one, whatever the client asks."""
    if asked and asked.continuous_usage_stats:
        repairs.append(named("skipped_field", "stream_options.continuous_usage_stats"))
    return bool(asked and asked.include_usage)


def frame(event: JsonObject) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)


def failed_ending(error: RequestError) -> bytes:
    return frame(openai_error_body(error)) + DONE


def decode_reply(payload: bytes) -> JsonObject:
    try:
        return _OBJECT.decode(payload)
    except (ValueError, RecursionError):
        raise unreadable_reply() from None


def unreadable_reply() -> RequestError:
    return RequestError("The worker's reply could not be read.", Fault.WORKER_FAILED)


def closing_fields(usage: Usage) -> JsonObject:
    """The fields that vLLM sends only in the last event of a stream."""
    fingerprint = {"system_fingerprint": usage.system_fingerprint} if usage.system_fingerprint else {}
    return {"usage": usage_object(usage), **fingerprint}


def usage_object(usage: Usage) -> JsonObject:
    written: JsonObject = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    if usage.cached_tokens is not None:
        written["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    if usage.reasoning_tokens is not None:
        written["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return written


def add_refusal_logprobs(choice: JsonObject) -> None:
    """OpenAI's schema requires the field in chat's `logprobs`, and vLLM leaves it out."""
    if isinstance(logprobs := choice.get("logprobs"), dict) and "content" in logprobs:
        logprobs.setdefault("refusal", None)


def reached_cap(request: Request, context: ReplyContext, usage: Usage) -> bool:
    """Whether every choice ran into `max_tokens`. After a tool call, vLLM's finish reason may hide that."""
    cap = context.max_tokens or request.max_tokens
    return cap is not None and usage.completion_tokens == cap * request.choice_count
