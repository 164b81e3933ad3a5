"""A request's bytes as a JSON object."""

import gc
import json
import re

import msgspec

from warmroute.errors import RequestError
from warmroute.request import JsonObject

MAX_DEPTH = 128

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"The request body is nested more than {MAX_DEPTH} levels deep."


def decode_body(raw: bytes) -> tuple[JsonObject, list[str]]:
    """The body's object, and the kinds of repair that it needed."""
    try:
        body, repairs = _decode_json(raw)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.")
    if _is_too_deep(body):
        raise RequestError(_TOO_DEEP)
    return body, repairs


def _decode_json(raw: bytes) -> tuple[object, list[str]]:
    """Any JSON value, with U+FFFD for each lone surrogate. Raises ValueError or RecursionError."""
    try:
        return msgspec.json.decode(raw), []
    except (msgspec.DecodeError, UnicodeError):
        # The standard library is slower, but reads byte-order marks and half an emoji.
        text = json.dumps(json.loads(raw), ensure_ascii=False, allow_nan=False)
    text, replaced = _SURROGATE.subn("\ufffd", text)
    return json.loads(text), ["lone_surrogate"] if replaced else []


def _is_too_deep(body: JsonObject) -> bool:
    level: list[object] = [body]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # the values of all these lists and dicts, gathered in C
        if not level:
            return False
    return any(isinstance(value, dict | list) for value in level)
