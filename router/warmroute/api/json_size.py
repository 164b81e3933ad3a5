"""Limits on how many values JSON may hold, checked before any is built.

A parsed `{}` takes thirty times the room of its text, so the limits grow with the text. They also have a
ceiling, since collecting and freeing the values holds the interpreter.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmroute.errors import Fault, RequestError
from warmroute.pacing import pace
from warmroute.request import JsonObject

PIECE_BYTES = 256 << 10  # a call on this much takes a few milliseconds at worst
HIDDEN_BACKSLASH = b"\0\0"  # no JSON holds it

_UNCHECKED_BYTES = 1 << 20  # even the densest JSON of this size parses into less than 50 MB
_NO_MARKS = bytes(byte for byte in range(256) if byte not in b'"{[,:')


class _Limit(NamedTuple):
    things: str
    base: int
    bytes_each: int
    ceiling: int

    def check(self, count: int, size_bytes: int, divisor: int, subject: str) -> None:
        if count > (allowed := self.allowed(size_bytes, divisor)):
            message = f"{subject} more than {allowed} {self.things}, the limit for JSON of that size."
            raise RequestError(message, Fault.TOO_LARGE)

    def allowed(self, size_bytes: int, divisor: int) -> int:
        return min(self.base + size_bytes // self.bytes_each, self.ceiling) // divisor


_CONTAINERS = _Limit("objects and arrays", base=150_000, bytes_each=32, ceiling=600_000)
_VALUES = _Limit("values and keys", base=1_100_000, bytes_each=20, ceiling=2_000_000)


def check_values(text: bytes, subject: str = "The request body holds") -> int:
    """Returns about how many values and keys it has, or 0 for a text too short to need counting."""
    return _check([text], len(text), 1, subject) if len(text) > _UNCHECKED_BYTES else 0


def check_call_arguments(messages: list[JsonObject]) -> None:
    """Past calls carry JSON inside strings, which the renderer parses. Together they get half the limits."""
    texts = [
        arguments
        for message in messages
        if "tool_calls" in message
        for call in message["tool_calls"] or ()
        if type(arguments := call["function"].get("arguments")) is str
    ]
    if (size := sum(map(len, texts))) > _UNCHECKED_BYTES // 2:
        _check(map(str.encode, texts), size, 2, "The arguments of the past tool calls hold")


def without_escaped_backslashes(text: bytes) -> Iterator[bytes]:
    """The text in pieces, with the same length, in which every backslash starts another kind of escape."""
    start = 0
    while start < len(text):
        piece = text[start : start + PIECE_BYTES].replace(b"\\\\", HIDDEN_BACKSLASH)
        if piece.endswith(b"\\") and start + PIECE_BYTES < len(text):
            piece = piece[:-1]
        start += len(piece)
        pace()
        yield piece


def _check(texts: Iterable[bytes], size_bytes: int, divisor: int, subject: str) -> int:
    containers = separators = 0
    for text in texts:
        in_string = False
        for piece in without_escaped_backslashes(text):
            runs = piece.replace(b'\\"', b"").translate(None, _NO_MARKS).split(b'"')
            marks = b"".join(runs[in_string::2])
            in_string ^= len(runs) % 2 == 0
            opened = marks.count(b"{") + marks.count(b"[")
            containers += opened
            separators += len(marks) - opened
            _CONTAINERS.check(containers, size_bytes, divisor, subject)
            _VALUES.check(containers + separators, size_bytes, divisor, subject)
    return containers + separators
