"""What the cache must know of each dialect's list of messages, which it calls items.

An item is plain if it becomes the same messages wherever it stands, and does not affect how later items are
parsed. Plain kinds are listed by name, so a kind that a dialect learns later is safe without a change here.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.json import Decoder

from warmroute.request import JsonObject

_RESULT_BLOCKS = ("text", "image")
_PLAIN_BLOCKS = (*_RESULT_BLOCKS, "thinking", "redacted_thinking", "tool_use", "tool_result")
_OUTPUT_ITEMS = ("reasoning", "function_call", "custom_tool_call", "shell_call", "apply_patch_call")
_RESULT_ITEMS = tuple(f"{kind}_output" for kind in _OUTPUT_ITEMS[1:])
_TOOL_ITEMS = ("additional_tools", "tool_search_call", "tool_search_output", "configuration_update")


class Context(NamedTuple):
    """The other fields of a body that affect how its items are parsed, as they were sent."""

    tools: bytes
    tool_choice: bytes
    previous_response_id: bytes


class RawBody(Struct, rename={"items": "messages"}):
    """A body's items and context, not yet decoded."""

    items: list[Raw]
    tools: Raw = Raw()
    tool_choice: Raw = Raw()
    previous_response_id: Raw = Raw()

    @property
    def context(self) -> Context:
        return Context(bytes(self.tools), bytes(self.tool_choice), bytes(self.previous_response_id))


class _RawInputBody(RawBody, rename={"items": "input"}):
    items: list[Raw]


class Dialect(NamedTuple):
    field: str
    opening: re.Pattern[bytes]  # finds the start of the list in a body's bytes
    split: Callable[[bytes], RawBody]  # raises ValueError
    is_plain: Callable[[JsonObject], bool]
    is_output: Callable[[JsonObject], bool]  # part of an assistant's turn
    looks_back: Callable[[JsonObject], bool]  # how it is parsed may depend on a plain item before it


def _opening(field: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%b"[ \t\r\n]*+:[ \t\r\n]*+\[' % field.encode())


def _is_reply(item: JsonObject) -> bool:
    return item.get("role") == "assistant"


def _has_only(content: Any, kinds: tuple[str, ...]) -> bool:
    return not isinstance(content, list) or all(
        isinstance(block, dict)
        and block.get("type") in kinds
        and _has_only(block.get("content"), _RESULT_BLOCKS)
        for block in content
    )


def _is_plain_message(item: JsonObject) -> bool:
    return "output_config" not in item and _has_only(item.get("content"), _PLAIN_BLOCKS)


def _is_plain_item(item: JsonObject) -> bool:
    kind = item.get("type")
    if kind in (None, "message"):
        return bool(item.get("role"))
    return kind in ("agent_message", *_OUTPUT_ITEMS) or (kind in _RESULT_ITEMS and bool(item.get("call_id")))


def _is_output_item(item: JsonObject) -> bool:
    kind = item.get("type")
    return _is_reply(item) if kind in (None, "message") else kind in (*_OUTPUT_ITEMS, "tool_search_call")


CHAT = Dialect(
    "messages",
    _opening("messages"),
    Decoder(RawBody).decode,
    lambda item: "tools" not in item,
    _is_reply,
    lambda _: False,
)
MESSAGES = Dialect(
    "messages", _opening("messages"), Decoder(RawBody).decode, _is_plain_message, _is_reply, lambda _: False
)
RESPONSES = Dialect(
    "input",
    _opening("input"),
    Decoder(_RawInputBody).decode,
    _is_plain_item,
    _is_output_item,
    lambda item: not _is_plain_item(item) and item.get("type") not in _TOOL_ITEMS,
)
