"""Decodes a request's body into a JSON object, within the limits on its size and depth."""

import json
import re
from typing import Any

import msgspec

from warmroute.api.json_pieces import count_values, decode_in_pieces
from warmroute.api.json_size import PIECE_BYTES, check_values, without_escaped_backslashes
from warmroute.api.json_strings import LONG_BYTES, put_back, take_long_strings
from warmroute.errors import RequestError
from warmroute.pacing import pace
from warmroute.request import JsonObject

MAX_DEPTH = 128
MAX_FIELDS = 1000

_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
# A lone surrogate (half of an emoji) as a JSON escape or as UTF-8 bytes, each with U+FFFD in the same form.
# The replacement has the same length, so no offset moves.
_LONE_SURROGATES = (
    (re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW)), rb"\ufffd"),
    (re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]"), "\ufffd".encode()),
)
_PAIR_BYTES = 12
_VALUES_AT_ONCE = 100_000  # one call decodes this many in 10 to 20 ms
_TOO_DEEP = f"The request body is nested more than {MAX_DEPTH} levels deep."


def decode_body(raw: bytes) -> tuple[JsonObject, list[str]]:
    """Returns the object, and the kinds of repair that it needed. Raises RequestError."""
    body, repairs, _ = decode_counting(raw)
    return body, repairs


def decode_counting(raw: bytes) -> tuple[JsonObject, list[str], int]:
    """Like `decode_body`, but also returns the number of JSON values in the body."""
    try:
        body, repairs, value_count = _decode_json(raw)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.")
    if len(body) > MAX_FIELDS:
        raise RequestError(f"The request body has {len(body)} fields; the limit is {MAX_FIELDS}.")
    return body, repairs, value_count


def decode_checked(text: bytes, subject: str = "The request body holds") -> tuple[Any, int]:
    """Returns any JSON value and how many values it holds. `subject` starts the message of a refusal.

    Raises ValueError, or RecursionError if it is nested too deeply. A large text is decoded in pieces: one
    call on 60 MB holds the GIL for 100 ms, which doubles the latency of other clients, or worse.
    """
    has_many_values = check_values(text, subject) > _VALUES_AT_ONCE
    if len(text) > LONG_BYTES:
        text, strings = take_long_strings(text)
        value, value_count = decode_in_pieces(text, MAX_DEPTH)
        return put_back(value, strings) if strings else value, value_count
    if has_many_values:
        return decode_in_pieces(text, MAX_DEPTH)
    value = msgspec.json.decode(text)
    return value, count_values(value, MAX_DEPTH)


def _decode_json(raw: bytes) -> tuple[object, list[str], int]:
    """Any JSON value, with U+FFFD for each lone surrogate. Raises ValueError or RecursionError."""
    if (encoding := json.detect_encoding(raw)) == "utf-8-sig":
        raw = raw[3:]
    elif encoding != "utf-8":
        raw = raw.decode(encoding, "surrogatepass").encode("utf-8", "surrogatepass")
    try:
        value, value_count = decode_checked(raw)
        return value, [], value_count
    except ValueError as error:
        cause = str(error)  # keep only the message, since the error holds a copy of the text
    repaired = _without_lone_surrogates(raw)
    if repaired == raw:
        raise ValueError(cause)
    value, value_count = decode_checked(repaired)
    return value, ["lone_surrogate"], value_count


def _without_lone_surrogates(raw: bytes) -> bytes:
    searched, repaired = b"".join(without_escaped_backslashes(raw)), bytearray(raw)
    for start in range(0, len(raw), PIECE_BYTES):
        end = start + PIECE_BYTES
        for pattern, replacement in _LONE_SURROGATES:
            for found in pattern.finditer(searched, start, end + _PAIR_BYTES):
                if found.start() < end:
                    repaired[found.start() : found.end()] = replacement
        pace()
    del searched
    return bytes(repaired)
