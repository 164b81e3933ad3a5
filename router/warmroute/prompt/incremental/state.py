"""What rendering one turn of a conversation leaves for the next."""

import gc
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from warmroute.prompt.incremental.text import KeptText
from warmroute.prompt.messages.chat import Chat, Repairs, TemplateTraits
from warmroute.prompt.messages.content import text_of_part, without_billing_header
from warmroute.prompt.messages.history import History
from warmroute.prompt.messages.normalize import chat_of
from warmroute.prompt.renderers.base import Format
from warmroute.request import Conversation, JsonObject

_MESSAGE_BYTES = 64  # its places in lists and tables
_TOOL_BYTES_PER_BYTE = 6  # schemas are many small objects


class KeptHistory(NamedTuple):
    given: list[JsonObject]
    history: History  # as it was when it had taken them
    size_bytes: int


class KeptTools(NamedTuple):
    serialized: bytes
    tools: list[JsonObject] | None


class RenderState(NamedTuple):
    """Never changed, so that forks of a conversation, and threads, can share it."""

    format_: Format
    history: KeptHistory
    tools: KeptTools
    text: KeptText | None

    @property
    def size_bytes(self) -> int:
        return (
            self.history.size_bytes
            + _TOOL_BYTES_PER_BYTE * len(self.tools.serialized)
            + (self.text.size_bytes if self.text else 0)
        )


class RememberedConversation(Conversation, kw_only=True):
    """The renderer checks what it takes from `memory`, so a copy with other messages renders rightly too."""

    memory: RenderState | None
    settled_count: int  # the leading messages that the next turn will bring again, as the same objects
    keep: Callable[[RenderState], None]
    report: Callable[[bool], None] | None = None  # asks for a spot check, and hears whether it passed

    def plain(self) -> Conversation:
        return Conversation(**{name: getattr(self, name) for name in Conversation.__struct_fields__})


def normalize_new(
    conversation: RememberedConversation,
    kept: KeptHistory | None,
    traits: TemplateTraits,
    media: frozenset[str],
    *,
    strict: bool,
) -> tuple[Chat, KeptHistory]:
    """What `normalize` gives, with the work done only for the messages after those that are kept."""
    messages, repairs = conversation.messages, Repairs(strict)
    # What becomes of a message can depend on whether it is the last.
    settled_count = max(min(conversation.settled_count, len(messages) - 1), 0)
    if kept is None or len(kept.given) > settled_count or not _begins_with(messages, kept.given):
        kept = KeptHistory([], History(traits, media, Repairs(strict)), 0)
    history, start = kept.history.fork(repairs), len(kept.given)
    history.take(messages, start, settled_count)
    new = [*messages[start:settled_count], *history.messages[len(kept.history.messages) :]]
    new += history.call_stubs[len(kept.history.call_stubs) :]
    size_bytes = kept.size_bytes + deep_size_bytes(new) + _MESSAGE_BYTES * len(new)
    kept = KeptHistory(messages[:settled_count], history.fork(Repairs(strict)), size_bytes)
    history.take(messages, settled_count, len(messages))
    history.finish()
    return chat_of(conversation, traits, history, repairs), kept


def same_tools(tools: list[JsonObject] | None, kept: KeptTools | None) -> KeptTools:
    """Last turn's objects if they spell the same, since the template's JSON for those is kept."""
    serialized = msgspec.json.encode(tools)
    return kept if kept and kept.serialized == serialized else KeptTools(serialized, tools)


def deep_size_bytes(values: list[Any]) -> int:
    """Of JSON values, counting once what they share."""
    found: list[Any] = []
    while values:
        found += values
        values = gc.get_referents(*values)  # the items of these lists and dicts, gathered in C
    return sum(map(sys.getsizeof, dict(zip(map(id, found), found, strict=True)).values()))


def _begins_with(messages: list[JsonObject], given: list[JsonObject]) -> bool:
    if not given or not all(map(operator.is_, messages[1:], given[1:])):
        return False
    texts = _system_texts(given[0])
    return messages[0] is given[0] or (bool(texts) and texts == _system_texts(messages[0]))


def _system_texts(message: JsonObject) -> list[str]:
    """Of a system message that is only text. Claude Code's has a billing header that changes each turn."""
    body = message.get("content")
    if message.keys() != {"role", "content"} or message["role"] != "system" or not body:
        return []
    texts = [text_of_part(part) for part in ([body] if isinstance(body, str) else body)]
    return [] if None in texts else [kept for text in texts if (kept := without_billing_header(text or ""))]
