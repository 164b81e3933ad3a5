"""One request's way through the conversation cache, and how that cache works.

An agent resends its whole conversation on every turn, perhaps 140,000 tokens to add 500. The cache keeps
what was made of the earlier turns, so that only the new part is decoded, parsed and rendered.

A body holds a list of *items*: `messages`, or `input` in the Responses API. Clients may still edit the
latest items, so the list is *cut* where the last assistant turn begins. The items before the cut are
*settled*. An `Entry` keeps their bytes as sent, the messages that they became, and the renderer's state.

A later body hits an entry if its list begins with the same bytes. Those bytes are removed before the JSON
is decoded. The dialect's ordinary parser then reads the rest, between *dividers*, which are user messages
with a random text:

    divider, cached items that are not plain, divider, newly settled items, divider, items after the cut

The dividers come out of the parser as messages, and so show which messages came from which items. The
cached messages replace the first part, and the second part is added to them for the next turn's entry.
An item is *plain* if it has no effect beyond its own messages. Any other, such as one that declares tools,
must be parsed again on every turn for that effect (see dialects.py). The body's tools, which an agent also
resends, are cut out in the same way, and the entry's decoded ones take their place.

The cache must never change a result. If anything is unusual or fails, the whole body is parsed instead,
which also gives the client the right error. Some hits are checked against a whole parse (see cache.py).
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
from warmroute.gateway.conversation_cache.dialects import Dialect, RawBody
from warmroute.gateway.conversation_cache.table import Entry
from warmroute.prompt.incremental.state import RememberedConversation, RenderState, deep_size_bytes
from warmroute.request import Conversation, JsonObject, Request

_Parsed = TypeVar("_Parsed", bound=ParsedRequest)

_DIVIDER = {"role": "user", "content": secrets.token_hex(16)}
_DIVIDER_BYTES = msgspec.json.encode(_DIVIDER)
_SOUGHT_BYTES = 256
_NO_SEPARATOR = re.compile(rb"[^ \t\r\n,]")
# The limits on a body's JSON are checked only on the new part, so a body that could come near one is not
# cached.
_MOST_VALUES = 150_000
# Clients move a `cache_control` marker from turn to turn. It is looked for among this many last items.
_MARKED_ITEMS = 6
# On a hit, a new byte takes about 1/4 of the work of a byte in an unknown body, and a cached byte 1/256.
_NEW_BYTES_PER_WORK_BYTE, _KEPT_BYTES_PER_WORK_BYTE = 4, 256
# Some formats take long over the whole history, however little is new. Their turns count as too much work for
# the event loop.
_SLOW_RENDER_S, _SLOW_WORK_BYTES = 0.0025, 16 << 10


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
        """`start` is the offset just inside the list's bracket. `put` stores an entry in place of another.

        With `report`, this turn is checked against a whole parse, and `report` is told if they agree.
        """
        self._dialect = dialect
        self._raw = raw
        self._start = start
        self._entry = entry
        self._put = put
        self._report = report
        self._new_bytes = len(raw) - (len(entry.raw) if entry else 0)
        self._raw_body: RawBody | None = None  # on a hit, with only the new items
        self._items: list[Any] | None = None  # the new ones; None if they cannot be kept
        self._tools: object = None

    @property
    def work_bytes(self) -> int:
        """The size of an unknown body that would be as much work."""
        if self._entry is None or self._report:
            return len(self._raw)
        by_size = (
            self._new_bytes // _NEW_BYTES_PER_WORK_BYTE + len(self._entry.raw) // _KEPT_BYTES_PER_WORK_BYTE
        )
        is_slow = self._entry.memory and self._entry.memory.render_s > _SLOW_RENDER_S
        return max(by_size, _SLOW_WORK_BYTES) if is_slow else by_size

    def decode(self) -> tuple[JsonObject, list[str], int]:
        """As `decode_counting`, except that on a hit one divider stands for the cached items."""
        decoded = self._decode_new(self._entry) if self._entry else None
        if decoded is None:
            self._entry = None
            decoded = decode_counting(self._raw)
        body, repairs, value_count = decoded
        items, self._tools = body.get(self._dialect.field), body.get("tools")
        if isinstance(items, list) and not repairs and value_count <= _MOST_VALUES:
            self._items = items[1:] if self._entry else items
        return decoded

    def parse(self, parse: Callable[[JsonObject], _Parsed], body: JsonObject) -> _Parsed:
        """What `parse` gives for the whole body, with a conversation that the renderer can go on from."""
        try:
            parsed = self._parse_new(parse, body)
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
        """The decoded body with its cached items back in place."""
        if self._entry is None:
            return body
        kept = msgspec.json.decode(b"".join((b"[", _without_comma(self._entry.raw), b"]")))
        return body | {self._dialect.field: kept + body[self._dialect.field][1:]}

    def _decode_new(self, entry: Entry) -> tuple[JsonObject, list[str], int] | None:
        raw, field = memoryview(self._raw), self._dialect.field
        shortened = b"".join((raw[: self._start], _DIVIDER_BYTES, b",", raw[self._start + len(entry.raw) :]))
        context = entry.context
        if entry.tools:
            shortened = _with_divider_for(context.tools, shortened)
            context = context._replace(tools=_DIVIDER_BYTES)
        try:
            body, _, value_count = decoded = decode_counting(shortened)
            raw_body = self._dialect.split(shortened)
        except (RequestError, ValueError):
            return None
        items = body.get(field)
        if not (
            isinstance(items, list)
            and items[:1] == [_DIVIDER]  # or the bytes were cut from a nested list of the same name
            and all(isinstance(item, dict) and not self._dialect.looks_back(item) for item in items)
            and raw_body.context == context
            and entry.value_count + value_count <= _MOST_VALUES
        ):
            return None
        if entry.tools:
            body["tools"] = entry.tools
        self._raw_body = replace(raw_body, items=raw_body.items[1:])
        self._new_bytes = sum(map(len, raw_body.items))
        return decoded

    def _parse_new(self, parse: Callable[[JsonObject], _Parsed], body: JsonObject) -> _Parsed | None:
        """Parses only the new items. Returns None if the whole body has to be parsed instead."""
        dialect, entry, items = self._dialect, self._entry, self._items
        if items is None or not _are_same(items, body.get(dialect.field), skipped=entry is not None):
            return None  # the handler has filled in stored items, which may be deleted before the next turn
        cut = self._find_cut(items)
        if entry is None and cut == 0:
            return None
        try:
            raw_body = self._raw_body or dialect.split(self._raw)
        except ValueError:  # a byte order mark
            return None
        if (cut_offset := self._offset(raw_body.items[:cut])) is None:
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
        messages = conversation.messages
        first, second, third = (at for at, message in enumerate(messages) if message == _DIVIDER)
        kept_messages = (entry.messages if entry else []) + messages[second + 1 : third]

        not_plain = [item for item in settled if not dialect.is_plain(item)]
        repairs = entry.repairs if entry else Counter[str]()
        new_repairs = Counter(request.repairs)
        if new_repairs:
            # Parse again without the newly cached items. The repairs that vanish are theirs, so cache those.
            without = parse(body | {dialect.field: [_DIVIDER, *replayed, *not_plain, _DIVIDER, *last]})
            new_repairs -= Counter(without.request.repairs)
        request.repairs += repairs.elements()
        if isinstance(parsed, ResponseCall):
            # The items are needed only to store the response, so the cached ones can stay as bytes.
            parsed.items[:] = [Raw(_without_comma(entry.raw)), *items] if entry else items
        context = entry.context if entry else raw_body.context
        replayed = replayed + not_plain
        next_entry = Entry(
            raw=memoryview(self._raw)[self._start : cut_offset],
            context=context,
            tools=self._tools,
            messages=kept_messages,
            replayed=replayed,
            repairs=repairs + new_repairs,
            value_count=(entry.value_count if entry else _value_count([self._tools])) + _value_count(settled),
            size_bytes=len(self._raw) + sum(map(len, context)) + deep_size_bytes(replayed),
        )
        request.input = RememberedConversation(
            **asdict(
                replace(conversation, messages=messages[:first] + kept_messages + messages[third + 1 :])
            ),
            memory=entry.memory if entry else None,
            settled_count=first + len(kept_messages),
            keep=partial(_keep, self._put, next_entry, entry),
            report=self._report if entry else None,
        )
        return parsed

    def _find_cut(self, items: list[Any]) -> int:
        """The index at which the last assistant turn begins, ahead of any cache marker. 0 if none does."""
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
        """The offset in the body after these new items. None if their bytes are not where expected."""
        at = self._start + (len(self._entry.raw) if self._entry else 0)
        for item in items:
            at = _after_separator(self._raw, at)
            if not self._raw.startswith(item, at):
                return None
            at += len(item)
        return _after_separator(self._raw, at)


def _with_divider_for(value: bytes, raw: bytes) -> bytes:
    """Looks only for the value's start, since a search for all of it would take as long as decoding it."""
    at = raw.find(value[:_SOUGHT_BYTES])
    if at < 0 or not raw.startswith(value, at):
        return raw
    return b"".join((raw[:at], _DIVIDER_BYTES, raw[at + len(value) :]))


def _after_separator(raw: bytes, at: int) -> int:
    found = _NO_SEPARATOR.search(raw, at)
    return found.start() if found else at


def _keep(
    put: Callable[[Entry, Entry | None], None], entry: Entry, replaced: Entry | None, memory: RenderState
) -> None:
    put(replace(entry, memory=memory), replaced)


def _are_same(items: list[Any], given: Any, *, skipped: bool) -> bool:
    """Whether `given` holds these very objects, after one divider if `skipped`."""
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
    """About how many JSON values are nested in these. `gc.get_referents` is Python's fastest way to walk
    them.
    """
    count = 0
    while values:
        count += len(values)
        values = gc.get_referents(*values)
    return count


def _serialized(request: Request) -> bytes:
    """The request as JSON, for comparison. Unlike `==`, that tells 1 from 1.0, and sees the order of keys."""
    conversation = {name: getattr(request.input, name) for name in Conversation.__struct_fields__}
    return msgspec.json.encode(asdict(request) | {"input": conversation, "repairs": sorted(request.repairs)})
