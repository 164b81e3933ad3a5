"""One request's way through the conversation cache.

The part of the body that is kept is cut out before the JSON is decoded. The dialect's own parser then reads
the new items between dividers, which are user messages with a secret text:

    divider, kept items that are not plain, divider, new items up to the cut, divider, the last items

The dividers show which of the parser's messages came from which items, so that the kept messages can be put
in their place. Whatever goes wrong on this way, the whole body is read instead, and gives the error.
"""

import gc
import re
import secrets
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from warmroute.api.body import decode_counting
from warmroute.api.dialect import ParsedRequest
from warmroute.api.openai.responses import ResponseCall
from warmroute.errors import RequestError
from warmroute.gateway.conversation_cache.dialects import Dialect, Sent
from warmroute.gateway.conversation_cache.table import Entry
from warmroute.prompt.incremental.state import RememberedConversation, RenderState, deep_size_bytes
from warmroute.request import Conversation, JsonObject, Request

_Parsed = TypeVar("_Parsed", bound=ParsedRequest)

_DIVIDER = {"role": "user", "content": secrets.token_hex(16)}
_DIVIDER_BYTES = msgspec.json.encode(_DIVIDER) + b","
_NO_SEPARATOR = re.compile(rb"[^ \t\r\n,]")
_MOST_VALUES = 150_000  # so that no limit on a body's values or messages can be passed a turn at a time
_MARKED_ITEMS = 6  # how far from the end a client may put a cache marker that it will move
# New bytes are weighed as a cold body's quarter, and kept ones by the template's run over them.
_NEW_BYTES_PER_WORK_BYTE, _KEPT_BYTES_PER_WORK_BYTE = 4, 256


class CacheLookup:
    """Call `decode`, and then `parse` with its body. Both can be interrupted and called again."""

    def __init__(
        self,
        dialect: Dialect,
        raw: bytes,
        start: int,
        entry: Entry | None,
        put: Callable[[Entry, Entry | None], None],
        report: Callable[[bool], None] | None,
    ) -> None:
        """`start` is the offset just inside the list. With `report`, this turn is to be spot-checked."""
        self._dialect = dialect
        self._raw = raw
        self._start = start
        self._entry = entry
        self._put = put
        self._report = report
        self._new_bytes = len(raw) - (len(entry.raw) if entry else 0)
        self._sent: Sent | None = None  # on a hit, with only the new items
        self._items: list[Any] | None = None  # the new ones; None if they cannot be kept
        self._value_count = 0

    @property
    def work_bytes(self) -> int:
        """The size of an unknown body that would be as much work."""
        if self._entry is None or self._report:
            return len(self._raw)
        return self._new_bytes // _NEW_BYTES_PER_WORK_BYTE + len(self._entry.raw) // _KEPT_BYTES_PER_WORK_BYTE

    def decode(self) -> tuple[JsonObject, list[str], int]:
        """As `decode_counting`, except that one divider may stand for the list's first items."""
        decoded = self._decode_new(self._entry) if self._entry else None
        if decoded is None:
            self._entry = None
            decoded = decode_counting(self._raw)
        body, repairs, self._value_count = decoded
        items = body.get(self._dialect.field)
        if isinstance(items, list) and not repairs and self._value_count <= _MOST_VALUES:
            self._items = items[1:] if self._entry else items
        return decoded

    def parse(self, parse: Callable[[JsonObject], _Parsed], body: JsonObject) -> _Parsed:
        """What `parse` gives for the whole body, with a conversation that the renderer can go on from."""
        try:
            parsed = self._spliced(parse, body)
        except RequestError:
            parsed = None
        if parsed is None:
            return parse(self.whole(body))
        if self._report and self._entry:
            plain = parse(self.whole(body))
            if _serialized(plain.request) != _serialized(parsed.request):
                self._report(False)
                return plain
        return parsed

    def whole(self, body: JsonObject) -> JsonObject:
        """The decoded body with its kept items back in place."""
        if self._entry is None:
            return body
        kept = msgspec.json.decode(b"".join((b"[", _without_comma(self._entry.raw), b"]")))
        return body | {self._dialect.field: kept + body[self._dialect.field][1:]}

    def _decode_new(self, entry: Entry) -> tuple[JsonObject, list[str], int] | None:
        raw, field = memoryview(self._raw), self._dialect.field
        shortened = b"".join((raw[: self._start], _DIVIDER_BYTES, raw[self._start + len(entry.raw) :]))
        try:
            body, _, value_count = decoded = decode_counting(shortened)
            sent = self._dialect.split(shortened)
        except (RequestError, ValueError):
            return None
        items = body.get(field)
        if not (
            isinstance(items, list)
            and items[:1] == [_DIVIDER]  # so the bytes were cut from the real list, and not from a namesake
            and all(isinstance(item, dict) and not self._dialect.looks_back(item) for item in items)
            and sent.bearing == entry.bearing
            and entry.value_count + value_count <= _MOST_VALUES
        ):
            return None
        self._sent = replace(sent, items=sent.items[1:])
        self._new_bytes = sum(map(len, sent.items))
        return decoded

    def _spliced(self, parse: Callable[[JsonObject], _Parsed], body: JsonObject) -> _Parsed | None:
        dialect, entry, items = self._dialect, self._entry, self._items
        if items is None or not _are_same(items, body.get(dialect.field), skipped=entry is not None):
            return None  # the handler has filled in stored items, which may be deleted before the next turn
        cut = self._cut(items)
        if entry is None and cut == 0:
            return None
        try:
            sent = self._sent or dialect.split(self._raw)
        except ValueError:  # a byte order mark
            return None
        if (cut_offset := self._offset(sent.items[:cut])) is None:
            return None
        settled, last = items[:cut], items[cut:]
        replayed = entry.replayed if entry else []
        divided = [_DIVIDER, *replayed, _DIVIDER, *settled, _DIVIDER, *last]
        parsed = parse(body | {dialect.field: divided})
        request, conversation = parsed.request, parsed.request.input
        # A summary draws on all items, so none can be left out of its parse.
        is_summary = isinstance(parsed, ResponseCall) and parsed.outlasting is not None
        if is_summary or not isinstance(conversation, Conversation):
            return None
        read = conversation.messages
        first, second, third = (at for at, message in enumerate(read) if message == _DIVIDER)
        kept_messages = (entry.messages if entry else []) + read[second + 1 : third]

        others = [item for item in settled if not dialect.is_plain(item)]
        repairs = entry.repairs if entry else Counter[str]()
        new_repairs = Counter(request.repairs)
        if new_repairs:  # those of the settled plain items are the ones that go when these items do
            without = parse(body | {dialect.field: [_DIVIDER, *replayed, *others, _DIVIDER, *last]})
            new_repairs -= Counter(without.request.repairs)
        request.repairs += repairs.elements()
        if isinstance(parsed, ResponseCall):
            # They are only ever written out again, so the kept ones can stay bytes.
            parsed.items[:] = [Raw(_without_comma(entry.raw)), *items] if entry else items
        bearing = entry.bearing if entry else sent.bearing
        replayed = replayed + others
        next_entry = Entry(
            raw=memoryview(self._raw)[self._start : cut_offset],
            bearing=bearing,
            messages=kept_messages,
            replayed=replayed,
            repairs=repairs + new_repairs,
            value_count=(entry.value_count if entry else 0) + _value_count(settled),
            size_bytes=len(self._raw) + sum(map(len, bearing)) + deep_size_bytes(replayed),
        )
        request.input = RememberedConversation(
            **asdict(replace(conversation, messages=read[:first] + kept_messages + read[third + 1 :])),
            memory=entry.memory if entry else None,
            settled_count=first + len(kept_messages),
            keep=partial(_keep, self._put, next_entry, entry),
            report=self._report if entry else None,
        )
        return parsed

    def _cut(self, items: list[Any]) -> int:
        """The index of the item that starts the last assistant turn that is done with, or else 0."""
        dialect, end = self._dialect, len(items) - 1
        if not all(isinstance(item, dict) for item in items):
            return 0
        for at in range(end, max(end - _MARKED_ITEMS, -1), -1):
            if _has_cache_marker(items[at]):
                end = at
        for at in range(end, 0, -1):
            before = items[at - 1]
            if dialect.is_output(items[at]) and not dialect.is_output(before) and dialect.is_plain(before):
                return at
        return 0

    def _offset(self, items: list[Raw]) -> int | None:
        """Where the item after these new ones starts in the body. None if they are not where they seemed."""
        at = self._start + (len(self._entry.raw) if self._entry else 0)
        for item in items:
            at = _after_separator(self._raw, at)
            if not self._raw.startswith(item, at):
                return None
            at += len(item)
        return _after_separator(self._raw, at)


def _after_separator(raw: bytes, at: int) -> int:
    found = _NO_SEPARATOR.search(raw, at)
    return found.start() if found else at


def _keep(
    put: Callable[[Entry, Entry | None], None], entry: Entry, replaced: Entry | None, memory: RenderState
) -> None:
    put(replace(entry, memory=memory), replaced)


def _are_same(items: list[Any], given: Any, *, skipped: bool) -> bool:
    return (
        isinstance(given, list)
        and len(given) == len(items) + skipped
        and all(map(is_, items, given[skipped:]))
    )


def _has_cache_marker(item: JsonObject) -> bool:
    content = item.get("content")
    blocks = content if isinstance(content, list) else ()
    return "cache_control" in item or any(
        isinstance(block, dict) and "cache_control" in block for block in blocks
    )


def _without_comma(items: memoryview) -> memoryview:
    end = len(items)
    while items[end - 1] != ord("}"):
        end -= 1
    return items[:end]


def _value_count(values: list[Any]) -> int:
    count = 0
    while values:
        count += len(values)
        values = gc.get_referents(*values)
    return count


def _serialized(request: Request) -> bytes:
    """As JSON, which tells 1 from 1.0 and one order of keys from another."""
    conversation = {name: getattr(request.input, name) for name in Conversation.__struct_fields__}
    return msgspec.json.encode(asdict(request) | {"input": conversation, "repairs": sorted(request.repairs)})
