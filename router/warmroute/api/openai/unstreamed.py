"""Replies that vLLM gives only whole: embeddings, prompt logprobs, beam search and echo."""

from collections.abc import Sequence

import msgspec

from warmroute.api.dialect import ReplyContext
from warmroute.api.wire import decode_reply, unreadable_reply, usage_object
from warmroute.reply import Usage
from warmroute.request import JsonObject


def merge(bodies: Sequence[bytes], context: ReplyContext, usage: Usage) -> bytes:
    """The workers' replies, in the order of the prompts, as one reply with our model name and usage."""
    replies = [decode_reply(body) for body in bodies]
    is_embeddings = "data" in replies[0]
    field = "data" if is_embeddings else "choices"
    entries = [entry for reply in replies for entry in _entries(reply, field)]
    for index, entry in enumerate(entries):
        entry["index"] = index
    billed = usage_object(usage)
    if is_embeddings:
        del billed["completion_tokens"]
    return msgspec.json.encode({**replies[0], "model": context.model, field: entries, "usage": billed})


def _entries(reply: JsonObject, field: str) -> list[JsonObject]:
    try:
        return sorted(msgspec.convert(reply.get(field), list[JsonObject]), key=lambda entry: entry["index"])
    except (msgspec.ValidationError, KeyError, TypeError):
        raise unreadable_reply() from None
