"""Replies that vLLM gives only whole: embeddings, scores, prompt logprobs, beam search and echo."""

from collections.abc import Sequence

import msgspec

from warmroute.api.dialect import ReplyContext
from warmroute.api.wire import add_refusal_logprobs, decode_reply, unreadable_reply, usage_object
from warmroute.reply import Usage
from warmroute.request import JsonObject


def merge(bodies: Sequence[bytes], context: ReplyContext, usage: Usage) -> bytes:
    """The workers' replies, in the order of the prompts, as one reply with our model name and usage."""
    replies = [decode_reply(body) for body in bodies]
    field = next((name for name in ("data", "results") if name in replies[0]), "choices")
    entries = [entry for reply in replies for entry in _entries(reply, field)]
    billed = usage_object(usage)
    if field != "choices":
        del billed["completion_tokens"]
    if field == "results":  # a reranking, whose `index` refers to a document and must stay
        entries = replies[0][field]
    else:
        for index, entry in enumerate(entries):
            entry["index"] = index
            add_refusal_logprobs(entry)
    return msgspec.json.encode({**replies[0], "model": context.model, field: entries, "usage": billed})


def _entries(reply: JsonObject, field: str) -> list[JsonObject]:
    try:
        return sorted(msgspec.convert(reply.get(field), list[JsonObject]), key=lambda entry: entry["index"])
    except (msgspec.ValidationError, KeyError, TypeError):
        raise unreadable_reply() from None
