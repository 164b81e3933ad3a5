"""What rendering one turn of a conversation leaves for the next."""

import gc
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from warmroute.prompt.incremental.memo import Results
from warmroute.prompt.incremental.text import KeptText
from warmroute.prompt.messages.chat import Chat, Repairs, TemplateTraits
from warmroute.prompt.messages.content import text_of_part, without_billing_header
from warmroute.prompt.messages.history import History
from warmroute.prompt.messages.normalize import chat_of
from warmroute.prompt.renderers.base import Format
from warmroute.request import Conversation, JsonObject

_MESSAGE_BYTES = 64  # the overhead of a message in our lists and dicts
_TOOL_BYTES_PER_BYTE = 6  # memory per byte of JSON, since schemas are many small objects


class KeptHistory(NamedTuple):
    given: list[JsonObject]
    history: History  # its state after it had taken `given`
    size_bytes: int


class KeptTools(NamedTuple):
    serialized: bytes
    tools: list[JsonObject] | None


class RenderState(NamedTuple):
    """What a turn leaves. It is never changed, so that threads and forks of a conversation can share it."""

    format_: Format
    history: KeptHistory
    tools: KeptTools
    text: KeptText | None
    results: Results
    render_s: float  # the processor time that the turn took; 0 for a first turn, which foretells nothing

    @property
    def size_bytes(self) -> int:
        return (
            self.history.size_bytes * (2 if self.results else 1)  # results are about as big as their messages
            + _TOOL_BYTES_PER_BYTE * len(self.tools.serialized)
            + (self.text.size_bytes if self.text else 0)
        )


class RememberedConversation(Conversation, kw_only=True):
    """A conversation with the state of its previous turn, which the gateway's conversation cache supplies.

    The renderer checks that the state matches, so a copy with other messages still renders correctly.
    """

    memory: RenderState | None
    settled_count: int  # how many leading messages the next turn will bring again, as the same objects
    keep: Callable[[RenderState], None]
    report: Callable[[bool], None] | None = None  # if set, render from scratch too, and report if both agree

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
    """Gives the same chat as `normalize`, but works only on the messages after the `kept` ones."""
    messages, repairs = conversation.messages, Repairs(strict)
    # The last message is never kept, since how it is normalized can depend on its being the last.
    settled_count = max(min(conversation.settled_count, len(messages) - 1), 0)
    if kept is None or len(kept.given) > settled_count or not _begins_with(messages, kept.given):
        kept = KeptHistory([], History(traits, media, Repairs(strict)), 0)
    history, start = kept.history.fork(repairs), len(kept.given)
    history.take(messages, start, settled_count)
    new: list[object] = [*messages[start:settled_count], *history.messages[len(kept.history.messages) :]]
    new += history.call_stubs[len(kept.history.call_stubs) :]
    size_bytes = kept.size_bytes + deep_size_bytes(new) + _MESSAGE_BYTES * len(new)
    kept = KeptHistory(messages[:settled_count], history.fork(Repairs(strict)), size_bytes)
    history.take(messages, settled_count, len(messages))
    history.finish()
    return chat_of(conversation, traits, history, repairs), kept


def same_tools(tools: list[JsonObject] | None, kept: KeptTools | None) -> KeptTools:
    """Returns the previous turn's tool objects if they are equal, since their JSON is cached by identity."""
    serialized = msgspec.json.encode(tools)
    return kept if kept and kept.serialized == serialized else KeptTools(serialized, tools)


def deep_size_bytes(values: list[Any]) -> int:
    """The memory that JSON values take. An object that they share counts once."""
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
    """A plain system message's texts, without Claude Code's billing header, which changes on each turn."""
    body = message.get("content")
    if message.keys() != {"role", "content"} or message["role"] != "system" or not body:
        return []
    texts = [text_of_part(part) for part in ([body] if isinstance(body, str) else body)]
    return [] if None in texts else [kept for text in texts if (kept := without_billing_header(text or ""))]
