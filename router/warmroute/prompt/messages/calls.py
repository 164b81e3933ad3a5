"""Tool declarations, and the calls in a conversation's history."""

import gc
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
import xxhash

from warmroute.prompt.control import map_strings
from warmroute.prompt.jinja.sandbox import to_json
from warmroute.request import JsonObject

_decode_object = msgspec.json.Decoder(dict).decode
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_MAX_NESTING = 128


def standard_tool(tool: JsonObject) -> JsonObject:
    """The tool with the fields that vLLM passes to a template, in vLLM's order."""
    given = tool["function"]
    function = {
        "name": given["name"],
        "description": given.get("description"),
        "parameters": given.get("parameters"),
    }
    for flag in ("strict", "defer_loading"):
        if given.get(flag) is not None:
            function[flag] = given[flag]
    return {"type": "function", "function": function}


def parse_arguments(arguments: Any) -> JsonObject | None:
    """Returns None unless the arguments are a JSON object, or the text of one."""
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(arguments, str):
        return {} if arguments is None else None
    parsed: JsonObject | None
    try:
        parsed = _decode_object(arguments)
    except (msgspec.MsgspecError, RecursionError):
        parsed = _parse_leniently(arguments)
    is_long = len(arguments) > 2 * _MAX_NESTING
    return None if parsed is None or (is_long and _nests_deeper(parsed, _MAX_NESTING)) else parsed


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else to_json(arguments)


def short_call_id(call_id: str) -> str:
    """An id of nine letters and digits, as Mistral's templates demand."""
    return call_id if _SHORT_ID.fullmatch(call_id) else xxhash.xxh3_64_hexdigest(call_id.encode())[:9]


def call_stub(call: JsonObject) -> msgspec.Raw:
    """A past call without its arguments, which a worker does not need unless it renders.

    It is encoded at once, since every later turn of the conversation sends it again.
    """
    function = {"name": call["function"]["name"], "arguments": "{}"}
    return msgspec.Raw(msgspec.json.encode({"id": call["id"], "type": "function", "function": function}))


def kimi_call_id(call_id: str, name: str, number: int) -> str:
    """An id of the form `functions.NAME:N`. Kimi's template shows the tool's name nowhere else."""
    stem, _, digits = call_id.rpartition(":")
    is_own = digits.isdecimal() and stem in (name, f"functions.{name}")
    return call_id if is_own else f"functions.{name}:{number}"


def one_call_a_turn(messages: list[JsonObject]) -> list[JsonObject]:
    """Splits parallel calls into one assistant message each, followed by that call's result."""
    turns: list[JsonObject] = []
    later_calls: deque[JsonObject] = deque()  # each waits for the result of the one before it
    later_ids: set[str | None] = set()
    for message in _results_in_call_order(messages):
        if message["role"] == "tool":
            if later_calls and turns[-1]["role"] == "tool":
                turns.append(later_calls.popleft())
            # These templates pair a result with the call just before it. So first add the calls that have no
            # result.
            call_id = message.get("tool_call_id")
            while later_calls and call_id in later_ids and turns[-1]["tool_calls"][0]["id"] != call_id:
                turns.append(later_calls.popleft())
            later_ids.discard(call_id)
        elif "tool_calls" in message and not message["content"] and turns and "tool_calls" in turns[-1]:
            # Some clients send parallel calls as a message each.
            later_calls.extend(_split_calls(message))
            later_ids.update(call["id"] for call in message["tool_calls"])
            continue
        else:
            turns += later_calls
            later_calls.clear()
            later_ids.clear()
        if len(message.get("tool_calls", ())) > 1:
            later_ids.update(call["id"] for call in message["tool_calls"][1:])
            message, *others = _split_calls(message)
            later_calls.extend(others)
        turns.append(message)
    return [*turns, *later_calls]


def _split_calls(message: JsonObject) -> list[JsonObject]:
    first, *others = message["tool_calls"]
    return [
        message | {"tool_calls": [first]},
        *({"role": "assistant", "content": "", "tool_calls": [call]} for call in others),
    ]


def _results_in_call_order(messages: list[JsonObject]) -> Iterator[JsonObject]:
    places: dict[str | None, int] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        else:
            made = (call for message in run for call in message.get("tool_calls", ()))
            places = {call["id"]: place for place, call in enumerate(made)}
        yield from run


def without_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def _parse_leniently(arguments: str) -> JsonObject | None:
    """Python's parser, which vLLM uses, also takes NaN and escaped lone surrogates."""
    try:
        parsed = map_strings(json.loads(arguments.strip() or "{}"), without_surrogates)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _nests_deeper(value: JsonObject, levels: int) -> bool:
    level: list[Any] = [value]
    for _ in range(levels):
        if not (level := gc.get_referents(*level)):  # the items of these lists and dicts, gathered in C
            return False
    return any(isinstance(item, dict | list) for item in level)
