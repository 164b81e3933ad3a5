"""A past call's arguments, cut into the members that Kimi-K3 shows one by one."""

import json
import re
from typing import Any

from warmroute.prompt.calls import parse_arguments, without_surrogates
from warmroute.prompt.jinja.sandbox import to_json

Member = tuple[str, str, str]  # key, JSON type, text

_read_value = json.JSONDecoder(strict=False).raw_decode
_PUNCTUATION = re.compile(r"[ \t\r\n]*([}:,])[ \t\r\n]*")
_OPENING = re.compile(r"[ \t\r\n]*\{[ \t\r\n]*")
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def split_arguments(arguments: Any, *, keep_spelling: bool) -> list[Member] | None:
    """None if they are not an object. With `keep_spelling`, `1e2` stays as the model wrote it."""
    if isinstance(arguments, str) and arguments and keep_spelling:
        try:
            return _scan(arguments)
        except (ValueError, RecursionError):
            return None
    parsed = parse_arguments(arguments)
    return None if parsed is None else [_member(key, value, None) for key, value in parsed.items()]


def _member(key: str, value: Any, spelling: str | None) -> Member:
    text = without_surrogates(value) if isinstance(value, str) else spelling or to_json(value)
    return without_surrogates(key), _TYPES.get(type(value), "null"), text


def _scan(text: str) -> list[Member]:
    opening = _OPENING.match(text)
    if not opening:
        raise ValueError("not an object")
    members: list[Member] = []
    at = opening.end()
    is_closed = text.startswith("}", at)
    while not is_closed:
        key, at = _read_value(text, at)
        if not isinstance(key, str):
            raise ValueError("not a key")
        _, start = _expect(":", text, at)
        value, at = _read_value(text, start)
        members.append(_member(key, value, text[start:at]))
        sign, at = _expect(",}", text, at)
        is_closed = sign == "}"
    return members


def _expect(signs: str, text: str, at: int) -> tuple[str, int]:
    found = _PUNCTUATION.match(text, at)
    if not found or found[1] not in signs:
        raise ValueError(f"expected one of {signs}")
    return found[1], found.end()
