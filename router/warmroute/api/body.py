"""A request's bytes as a JSON object."""

import gc
import json
import re

import msgspec

from warmroute.api.json_size import PIECE_BYTES, check_values, without_escaped_backslashes
from warmroute.errors import RequestError
from warmroute.pacing import pace
from warmroute.request import JsonObject

MAX_DEPTH = 128

_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
# Half of an emoji, escaped or as bytes, and U+FFFD in the same form and length.
_LONE_SURROGATES = (
    (re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW)), rb"\ufffd"),
    (re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]"), "\ufffd".encode()),
)
_PAIR_BYTES = 12
_VALUES_AT_ONCE = 50_000
_TOO_DEEP = f"The request body is nested more than {MAX_DEPTH} levels deep."


def decode_body(raw: bytes) -> tuple[JsonObject, list[str]]:
    """The body's object, and the kinds of repair that it needed."""
    body, repairs, _ = decode_counting(raw)
    return body, repairs


def decode_counting(raw: bytes) -> tuple[JsonObject, list[str], int]:
    """The same, and the number of values in the body."""
    try:
        body, repairs = _decode_json(raw)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.")
    return body, repairs, _count_values(body)


def _decode_json(raw: bytes) -> tuple[object, list[str]]:
    """Any JSON value, with U+FFFD for each lone surrogate. Raises ValueError or RecursionError."""
    if (encoding := json.detect_encoding(raw)) == "utf-8-sig":
        raw = raw[3:]
    elif encoding != "utf-8":
        raw = raw.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    check_values(raw)
    try:
        return msgspec.json.decode(raw), []
    except ValueError as error:
        cause = str(error)  # not the error itself, which holds a copy of the text
    mended = _without_lone_surrogates(raw)
    if mended == raw:
        raise ValueError(cause)
    return msgspec.json.decode(mended), ["lone_surrogate"]


def _without_lone_surrogates(raw: bytes) -> bytearray:
    searched, mended = b"".join(without_escaped_backslashes(raw)), bytearray(raw)
    for start in range(0, len(raw), PIECE_BYTES):
        end = start + PIECE_BYTES
        for pattern, replacement in _LONE_SURROGATES:
            for found in pattern.finditer(searched, start, end + _PAIR_BYTES):
                if found.start() < end:
                    mended[found.start() : found.end()] = replacement
        pace()
    return mended


def _count_values(body: JsonObject) -> int:
    """Level by level, so that it also finds a body that is too deep."""
    level: list[object] = [body]
    count = 0
    for _ in range(MAX_DEPTH):
        if not (level := _values_in(level)):
            return count
        count += len(level)
    if any(isinstance(value, dict | list) for value in level):
        raise RequestError(_TOO_DEEP)
    return count


def _values_in(level: list[object]) -> list[object]:
    """The values of all these lists and dicts, gathered in C."""
    values = gc.get_referents(*level[:_VALUES_AT_ONCE])
    for start in range(_VALUES_AT_ONCE, len(level), _VALUES_AT_ONCE):
        pace()
        values += gc.get_referents(*level[start : start + _VALUES_AT_ONCE])
    return values
