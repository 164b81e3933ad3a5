"""Decodes a JSON string of many megabytes in pieces, since one call would hold the GIL throughout."""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from warmroute.api.json_size import PIECE_BYTES, hide_escape, without_escaped_backslashes
from warmroute.errors import Fault, RequestError
from warmroute.pacing import pace

LONG_BYTES = 8 << 20  # one call on this much takes up to 50 ms

_LONGEST_CHARACTER_BYTES = 12  # an escaped surrogate pair
# One character past U+FFFF makes Python use four bytes for every character of the string. Joining the pieces
# cannot be paused, so such a string has a lower limit.
_WIDE = re.compile("[\U00010000-\U0010ffff]")
_LONGEST_WIDE_CHARS = 16 << 20


def take_long_strings(text: bytes) -> tuple[bytes, dict[str, str]]:
    """Returns the text with a random placeholder for each long string, and the strings by placeholder."""
    strings, kept, kept_from = {}, [], 0
    for start, end in _long_strings(text):
        name = secrets.token_hex(16)
        strings[name] = "".join(_decoded_pieces(text, start, end))
        kept += [text[kept_from:start], name.encode()]
        kept_from = end
    return b"".join([*kept, text[kept_from:]]), strings


def put_back(value: Any, strings: dict[str, str]) -> Any:
    """Replaces the placeholders in a decoded value by their strings."""
    if type(value) is str:
        return strings.get(value, value)
    pace()
    if type(value) is list:
        return [put_back(each, strings) for each in value]
    if type(value) is dict:
        return {strings.get(key, key): put_back(each, strings) for key, each in value.items()}
    return value


def _long_strings(text: bytes) -> Iterator[tuple[int, int]]:
    """Yields the start and end offset of each long string, without its quotes."""
    at, start, in_string = 0, 0, False
    for piece in without_escaped_backslashes(text):
        marks = hide_escape(piece, b'\\"')
        if (first := marks.find(b'"')) >= 0:
            if in_string and at + first - start > LONG_BYTES:
                yield start, at + first
            start = at + marks.rfind(b'"') + 1
            in_string ^= marks.count(b'"') % 2 == 1
        at += len(piece)


def _decoded_pieces(text: bytes, start: int, end: int) -> Iterator[str]:
    chars, is_wide = 0, False
    while start < end:
        pace()
        piece, start = _decode_up_to(text, start, min(start + PIECE_BYTES, end))
        chars, is_wide = chars + len(piece), is_wide or not (piece.isascii() or _WIDE.search(piece) is None)
        if is_wide and chars > _LONGEST_WIDE_CHARS:
            message = f"A string with emoji or other characters past U+FFFF may have {_LONGEST_WIDE_CHARS}"
            raise RequestError(f"{message} characters, and one in this request has more.", Fault.TOO_LARGE)
        yield piece


def _decode_up_to(text: bytes, start: int, end: int) -> tuple[str, int]:
    """Returns the text and its real end, which moves back if `end` is inside a character or an escape."""
    for cut in range(end, max(end - _LONGEST_CHARACTER_BYTES, start), -1):
        try:
            return msgspec.json.decode(b'"%b"' % text[start:cut]), cut
        except ValueError:
            continue
    raise ValueError(f"a string has an invalid character or escape, between bytes {start} and {end}")
