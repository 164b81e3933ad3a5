"""Keeping a conversation on one model or endpoint. It is a hash, so all replicas agree with no table."""

import math
from collections.abc import Iterable, Mapping
from itertools import takewhile

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.prompt.messages.content import without_billing_header
from warmroute.request import Conversation, JsonObject, Request

_OPENING_LENGTH = 256  # characters or ids of a prompt that has no messages


def conversation_key(request: Request, tenant_name: str) -> int:
    """Names a conversation by the user's messages before its first reply, which each later turn repeats.

    Instructions count only if there is no such message, since clients change them or leave them out.
    """
    if not isinstance(asked := request.input, Conversation):
        return xxh3_64_intdigest(msgspec.json.encode([tenant_name, asked.prompts[0][:_OPENING_LENGTH]]))
    opening: list[JsonObject] = []
    for message in asked.messages:
        if message["role"] == "user":
            opening.append(message)
        elif opening and message["role"] == "assistant":
            break
    return xxh3_64_intdigest(
        msgspec.json.encode([tenant_name, *map(_text_of, opening or _instructions(asked))])
    )


def by_preference(key: int, weights: Mapping[str, float]) -> list[str]:
    """Weighted rendezvous hashing: a change of weights moves only the conversations that it must."""

    def distance(name: str) -> float:
        uniform = ((xxh3_64_intdigest(name.encode(), key) >> 12) + 0.5) / 2**52
        return -math.log(uniform) / weights[name]

    return sorted((name for name in weights if weights[name]), key=distance)


def _instructions(asked: Conversation) -> Iterable[JsonObject]:
    return takewhile(lambda message: message["role"] != "assistant", asked.messages)


def _text_of(message: JsonObject) -> str:
    """A message's text, which clients may send as a string in one turn and as parts in the next."""
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return "".join(without_billing_header(_text_of_part(part)) for part in parts)


def _text_of_part(part: str | JsonObject) -> str:
    if isinstance(part, str):
        return part
    return str(part.get("text", part.get(part.get("type") or "", part)))
