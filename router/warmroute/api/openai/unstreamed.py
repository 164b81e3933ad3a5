"""Replies that vLLM gives only whole: embeddings, scores, prompt logprobs, beam search and echo."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from warmroute.api.dialect import ReplyContext
from warmroute.api.wire import add_refusal_logprobs, unreadable_reply, usage_object
from warmroute.pacing import pace
from warmroute.reply import Usage
from warmroute.request import JsonObject
from warmroute.vectors import Vectors

_Scalar = str | int | float | bool | None
# The fields of each entry stay as the worker wrote them, since nearly all of their bytes are numbers.
_decode = msgspec.json.Decoder(
    dict[str, list[dict[str, Raw] | list[Any] | _Scalar] | JsonObject | _Scalar]
).decode


def merge(bodies: Sequence[bytes], context: ReplyContext, usage: Usage) -> bytes:
    """The workers' replies, in the order of the prompts, as one reply with our model name and usage."""
    vectors = Vectors()
    try:
        replies = [_decode(vectors.take_from(body)) for body in bodies]
        return vectors.put_into(_merged(replies, context, usage))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise unreadable_reply() from None


def _merged(replies: list[JsonObject], context: ReplyContext, usage: Usage) -> bytes:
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
    pace()
    entries = msgspec.convert(reply.get(field), list[JsonObject])
    for position, entry in enumerate(entries):
        if field == "data":
            entry.setdefault("index", b"%d" % position)  # Gemini omits a 0
        if "logprobs" in entry:
            entry["logprobs"] = msgspec.json.decode(entry["logprobs"])
    return sorted(entries, key=lambda entry: msgspec.json.decode(entry["index"], type=int))
