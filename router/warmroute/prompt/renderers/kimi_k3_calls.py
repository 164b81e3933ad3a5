"""Past calls and their results, as Kimi-K3 shows them."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from warmroute.prompt.jinja.sandbox import to_json
from warmroute.prompt.messages.calls import parse_arguments, without_surrogates
from warmroute.request import JsonObject

Member = tuple[str, str, str]  # key, JSON type, text
Label = tuple[str, int]  # a result's tool and number

_read_value = json.JSONDecoder(strict=False).raw_decode
_PUNCTUATION = re.compile(r"[ \t\r\n]*([}:,])[ \t\r\n]*")
_OPENING = re.compile(r"[ \t\r\n]*\{[ \t\r\n]*")
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}


def with_named_results(messages: list[JsonObject]) -> Iterator[tuple[JsonObject, Label | None]]:
    """Yields each message, a result with its label. A run of results is put in the order of their calls."""
    names: list[str] = []  # of the latest assistant message's calls
    places: dict[str, int] = {}
    earlier_names: dict[str, str] = {}
    number = 0
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if not is_result:
            for message in group:
                if message["role"] == "assistant":
                    names, places, number = [], {}, 0
                    for call in message.get("tool_calls", ()):
                        places.setdefault(call["id"], len(names))
                        names.append(call["function"]["name"])
                        earlier_names[call["id"]] = names[-1]
                yield message, None
            continue
        run = list(group)
        if is_matched := all(result.get("tool_call_id") in places for result in run):
            run.sort(key=lambda result: places[result["tool_call_id"]])
        for result in run:
            number += 1
            name = (
                names[places[result["tool_call_id"]]]
                if is_matched
                else result.get("tool", result.get("name"))
            )
            if not name or not isinstance(name, str):
                by_id = earlier_names.get(result.get("tool_call_id", ""), "")
                name = names[number - 1] if number <= len(names) else by_id
            yield result, (name, number)


def split_arguments(arguments: Any, *, keep_source_text: bool) -> list[Member] | None:
    """None if they are not an object. With `keep_source_text`, `1e2` stays as the model wrote it."""
    if isinstance(arguments, str) and arguments and keep_source_text:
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
    """Parses a JSON object's members by hand, to keep the source text of each value."""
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
