"""Escapes control strings in a chat that the worker will render, or it would make tokens of them.

A zero-width space inside each one keeps it text.
"""

from collections.abc import Callable, Hashable
from functools import partial

from msgspec.structs import replace

from warmroute.errors import RequestError
from warmroute.prompt.control import ControlStrings, map_strings
from warmroute.prompt.incremental.memo import Memo
from warmroute.prompt.messages.calls import parse_arguments
from warmroute.prompt.messages.chat import Chat
from warmroute.prompt.messages.content import Content, text_part
from warmroute.request import JsonObject

_ZERO_WIDTH_SPACE = "\u200b"
# Templates find an assistant's reasoning by these tags, so they are left alone in its messages if possible.
_REASONING_MARKERS = frozenset(
    {"<think>", "</think>", "<mm:think>", "</mm:think>", "<|channel>", "<channel|>"}
)

_Change = Callable[[str], str]


def escape_control_strings(
    chat: Chat,
    controls: ControlStrings,
    memo: Memo,
    leaks_control_string: Callable[[Chat], bool] | None = None,
) -> Chat:
    """Escapes as little as is safe, trying stronger escapes until no control string leaks.

    The result is the last chat that `leaks_control_string` saw. Without it, every control string is escaped.
    """
    whole = partial(controls.break_up, separator=_ZERO_WIDTH_SPACE)
    chat = replace(chat, messages=[_escaped_across_parts(message, controls) for message in chat.messages])
    if leaks_control_string is None:
        return _escaped_chat(chat, whole, whole, memo, controls)
    if not leaks_control_string(chat):
        return chat
    pieces = partial(whole, unfinished=True)
    escapes = (whole, partial(whole, keep=_REASONING_MARKERS)), (pieces, pieces)
    for strength, (change, change_reply) in enumerate(escapes):
        escaped = _escaped_chat(chat, change, change_reply, memo, (controls, strength))
        if not leaks_control_string(escaped):
            return escaped
    raise RequestError(
        "The chat template forms a control token out of this request's text. That can be prevented only "
        "in requests without media or echo.",
        param="messages",
    )


def _escaped_across_parts(message: JsonObject, controls: ControlStrings) -> JsonObject:
    """Escapes a control string that spans two text parts, since the worker may join them directly."""
    content = message["content"]
    if isinstance(content, str) or len(content) < 2:
        return message
    texts = [part["text"].strip() for part in content if part["type"] == "text"]
    within_count = sum(len(controls.literal_offsets(text)) for text in texts)
    if len(controls.literal_offsets("".join(texts))) == within_count:
        return message
    pieces = partial(controls.break_up, separator=_ZERO_WIDTH_SPACE, unfinished=True)
    return message | {"content": _escaped_content(content, pieces)}


def _escaped_chat(chat: Chat, change: _Change, change_reply: _Change, memo: Memo, kind: Hashable) -> Chat:
    """`kind` names the two changes in the memo."""

    def escaped(message: JsonObject) -> JsonObject:
        return _escaped_message(message, change, change_reply if message["role"] == "assistant" else change)

    return replace(
        chat,
        messages=[memo.get(kind, message, escaped) for message in chat.messages],
        tools=memo.get(kind, chat.tools, partial(map_strings, change=change)),
        tool_choice=map_strings(chat.tool_choice, change),
        response_format=map_strings(chat.response_format, change),
        arguments=map_strings(chat.arguments, change),
    )


def _escaped_message(message: JsonObject, change: _Change, change_content: _Change) -> JsonObject:
    changed: JsonObject = map_strings(message | {"content": ""}, change)
    changed["content"] = _escaped_content(message["content"], change_content)
    for call in changed.get("tool_calls", ()):
        # In JSON text, an escape can hide a control string until the worker parses it.
        parsed = parse_arguments(call["function"]["arguments"])
        if (safe := map_strings(parsed, change)) != parsed:
            call["function"]["arguments"] = safe
    return changed


def _escaped_content(content: Content, change: _Change) -> Content:
    if isinstance(content, str):
        return change(content)
    return [text_part(change(part["text"])) if part["type"] == "text" else part for part in content]
