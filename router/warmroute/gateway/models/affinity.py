"""Keeping a conversation on one model or endpoint. It is a hash, so all replicas agree with no table."""

import math
from collections.abc import Mapping

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.request import Conversation, JsonObject, Request

_OPENING_LENGTH = 256  # characters or ids of a prompt that has no messages


def conversation_key(request: Request, tenant_name: str) -> int:
    """Names a conversation by all that precedes its first reply, which each later turn repeats."""
    opening: list[object] = [tenant_name]
    if isinstance(request.input, Conversation):
        has_user = False
        for message in request.input.messages:
            if has_user and message.get("role") == "assistant":
                break
            has_user |= message.get("role") == "user"
            opening.append(_text_of(message))
    else:
        opening.append(request.input.prompts[0][:_OPENING_LENGTH])
    return xxh3_64_intdigest(msgspec.json.encode(opening))


def by_preference(key: int, weights: Mapping[str, float]) -> list[str]:
    """Weighted rendezvous hashing: a change of weights moves only the conversations that it must."""

    def distance(name: str) -> float:
        uniform = ((xxh3_64_intdigest(name.encode(), key) >> 12) + 0.5) / 2**52
        return -math.log(uniform) / weights[name]

    return sorted((name for name in weights if weights[name]), key=distance)


def _text_of(message: JsonObject) -> str:
    """Clients write one text as a string in one turn, and as a part in the next."""
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "".join(str(part.get("text", part) if isinstance(part, dict) else part) for part in content)
