"""Limits on how many values JSON may hold, checked on the text before any value is built.

A parsed `{}` takes thirty times the memory of its text, so a limit on bytes is not enough. The limits grow
with the text up to a ceiling, since garbage collection and freeing of the values hold the GIL.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmroute.errors import Fault, RequestError
from warmroute.pacing import pace
from warmroute.request import JsonObject

PIECE_BYTES = 256 << 10  # a call on this much takes a few milliseconds at worst
_HIDDEN_ESCAPE = b"\0\0"  # stands in for a two-byte escape; valid JSON never has a NUL byte

_UNCHECKED_BYTES = 1 << 20  # even the densest JSON of this size parses into less than 50 MB
# Every byte except those that start a string, start a container or separate values.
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
    """Refuses too many values. Returns about how many there are, or 0 if the text is too short to matter."""
    return _check([text], len(text), 1, subject) if len(text) > _UNCHECKED_BYTES else 0


def check_call_arguments(messages: list[JsonObject]) -> None:
    """Limits the JSON inside past calls' `arguments` strings. Together they get half of a body's limits."""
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
    """Yields the text in pieces, with each escaped backslash replaced by two NUL bytes.

    Offsets stay the same, and a quote is then escaped exactly if a backslash stands before it.
    """
    start = 0
    while start < len(text):
        piece = hide_escape(text[start : start + PIECE_BYTES], b"\\\\")
        if piece.endswith(b"\\") and start + PIECE_BYTES < len(text):
            piece = piece[:-1]
        start += len(piece)
        pace()
        yield piece


def hide_escape(piece: bytes, escape: bytes) -> bytes:
    # Most of a big body is base64. One byte is ruled out in it many times faster than two.
    return piece.replace(escape, _HIDDEN_ESCAPE) if b"\\" in piece else piece


def _check(texts: Iterable[bytes], size_bytes: int, divisor: int, subject: str) -> int:
    containers = separators = 0
    for text in texts:
        in_string = False
        for piece in without_escaped_backslashes(text):
            if in_string and b'"' not in piece:
                continue
            runs = hide_escape(piece, b'\\"').translate(None, _NO_MARKS).split(b'"')
            # The runs between quotes lie inside and outside strings in turn. Keep those outside.
            marks = b"".join(runs[in_string::2])
            in_string ^= len(runs) % 2 == 0
            opened = marks.count(b"{") + marks.count(b"[")
            containers += opened
            separators += len(marks) - opened
            _CONTAINERS.check(containers, size_bytes, divisor, subject)
            _VALUES.check(containers + separators, size_bytes, divisor, subject)
    return containers + separators
