"""The keys by which a request finds the trace that it goes on from.

A key stands for a request and its reply. A harness sends both back as history, though it may drop the reply's
thoughts, or write its arguments in another way.
"""

import contextlib
import hashlib
from collections.abc import Iterable

import msgspec

from warmroute.prompt.messages.content import as_parts, text_of_part, without_billing_header
from warmroute.request import Conversation, JsonObject

_encode = msgspec.json.Encoder(order="sorted").encode
# The fields that shape a prompt. Those left out are hashed with the messages, or do not show in a prompt.
_SHAPING_FIELDS = sorted({*Conversation.__struct_fields__} - {"messages", "deferred_tools", "allowed_tools"})


class HistoryHash:
    def __init__(self, model: str, conversation: Conversation) -> None:
        shaping = {name: getattr(conversation, name) for name in _SHAPING_FIELDS}
        shaping["tools"] = [tool["function"] for tool in conversation.tools or ()]
        self._hash = hashlib.sha256(_encode([model, shaping]))

    def add(self, messages: Iterable[JsonObject]) -> None:
        for message in messages:
            calls = [(call.get("id"), *_function(call)) for call in message.get("tool_calls") or ()]
            named = [message.get(name) for name in ("role", "name", "tool_call_id", "tools")]
            self._hash.update(_encode([named, _content(message), calls]))

    def keys_with(self, reply: JsonObject) -> list[bytes]:
        """The keys of the history so far followed by this reply, the most specific first.

        A reply with calls is known by their ids. Its arguments matter only if two replies have the same ids,
        as with Kimi.
        """
        calls = reply.get("tool_calls") or ()
        ids = [call.get("id") for call in calls]
        marks = [[ids, [_function(call) for call in calls]], [ids]] if calls else [_content(reply)]
        return [hashlib.sha256(self._hash.digest() + _encode(mark)).digest() for mark in marks]


def _content(message: JsonObject) -> list[object]:
    shown: list[object] = []
    for part in as_parts(message.get("content") or []):
        if (text := text_of_part(part)) is None:
            shown.append({name: value for name, value in part.items() if name != "cache_control"})
        elif text := text.strip() if message["role"] == "assistant" else without_billing_header(text):
            shown.append(text)
    return shown


def _function(call: JsonObject) -> tuple[str, object]:
    arguments = call["function"].get("arguments")
    with contextlib.suppress(TypeError, ValueError, msgspec.DecodeError, RecursionError):
        arguments = msgspec.json.decode(arguments)
    return call["function"]["name"], arguments
