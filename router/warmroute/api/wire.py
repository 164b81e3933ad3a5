"""Pieces of the chat and completions wire format that streamed and whole replies share."""

import msgspec

from warmroute.api.dialect import ReplyContext
from warmroute.errors import Fault, RequestError
from warmroute.reply import Usage
from warmroute.request import JsonObject, Request

_OBJECT = msgspec.json.Decoder(JsonObject)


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
