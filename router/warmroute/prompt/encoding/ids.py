"""A prompt's ids, gathered window by window, both packed and as JSON."""

from __future__ import annotations

import io
from array import array
from typing import NamedTuple

import msgspec

from warmroute.pacing import pace
from warmroute.prompt.encoding.cache import Fragment
from warmroute.prompt.encoding.token_limit import TokenLimit

_STEP_TOKENS = 1 << 16  # ids converted at once, since a Python list takes ten times the memory


class Encoded(msgspec.Struct):
    ids: array[int]
    ids_json: bytes  # the same ids as a JSON array; empty if that was not asked for
    has_literals: bool = False  # whether content holds a control string, if the format `finds_literals`

    @classmethod
    def of(cls, ids: list[int]) -> Encoded:
        return cls(array("I", ids), msgspec.json.encode(ids))


class WindowEnd(NamedTuple):
    """The end of a window in the text, in the ids and in their JSON. A later turn can go on from there."""

    chars: int
    tokens: int
    json_bytes: int


class IdWriter:
    def __init__(self, limit: TokenLimit | None = None, *, writes_json: bool = True) -> None:
        self.ids = array("I")
        self.writes_json = writes_json
        self._json = io.BytesIO()
        self._json.write(b"[")
        self._json_head = memoryview(b"")  # the JSON reused from an earlier prompt, copied once in `finish`
        self._limit = limit

    def add_beginning(self, earlier: Encoded, window_end: WindowEnd) -> None:
        """Starts with an earlier prompt's ids, up to one of its window ends."""
        self.ids = earlier.ids[: window_end.tokens]
        if self.writes_json:
            self._json_head = memoryview(earlier.ids_json)[: window_end.json_bytes]
            self._json = io.BytesIO()

    def add(self, fragment: Fragment) -> None:
        pace()
        self.ids.frombytes(fragment[0])
        if self.writes_json:
            self._json.write(fragment[1] or fragment_of(array("I", fragment[0]))[1])
        if self._limit:
            self._limit.check(len(self.ids))

    def add_ids(self, ids: array[int]) -> None:
        for start in range(0, len(ids), _STEP_TOKENS):
            self.add(fragment_of(ids[start : start + _STEP_TOKENS], self.writes_json))

    def window_end(self, chars: int) -> WindowEnd:
        return WindowEnd(chars, len(self.ids), len(self._json_head) + self._json.tell())

    def finish(self) -> Encoded:
        return Encoded(self.ids, self._closed_json())

    def _closed_json(self) -> bytes:
        if not self.writes_json:
            return b""
        if not self.ids:
            return b"[]"
        if not self._json.tell():
            return b"".join((self._json_head[:-1], b"]"))
        self._json.seek(-1, io.SEEK_END)  # over the last comma
        self._json.write(b"]")
        rest = self._json.getvalue()  # without a copy
        return b"".join((self._json_head, rest)) if self._json_head else rest


def fragment_of(ids: array[int], with_json: bool = True) -> Fragment:
    return ids.tobytes(), msgspec.json.encode(ids.tolist())[1:-1] + b"," if ids and with_json else b""
