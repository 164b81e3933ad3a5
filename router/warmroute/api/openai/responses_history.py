"""Stored responses. A response is kept as a record (its JSON) and a turn (its input and output items).

A chain of responses shares its earlier turns. Joined, the turns are the conversation that the next one
continues.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from warmroute.api.body import decode_checked
from warmroute.api.shapes import invalid, read
from warmroute.errors import Fault, RequestError
from warmroute.pacing import pace
from warmroute.request import JsonObject

# An item's id contains its response's id, so that no index is needed to find it. `i` marks an input item.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})(i?)([0-9a-f]{4,8})")
_OUTPUT_SUFFIX = "_call_output"


class StoredTurn(NamedTuple):
    """What one response added to its conversation."""

    response_id: str
    items: bytes  # a JSON array: its input, and then its output


class Record(Struct):
    format: Literal[1, 2]
    items: Raw = Raw(b"")  # only in format 1, which has no turns: the whole conversation
    response: Raw = Raw(b"")


class UnresolvedItemError(RequestError):
    """The input names an item that has to be looked up first."""


class _Output(Struct):
    output: list[JsonObject]


class _CallFields(Struct, gc=False):
    type: Any = None
    call_id: Any = None
    id: Any = None


class _Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def new_record(response: bytes) -> bytes:
    return b'{"format":2,"response":%b}' % response


def decode_record(record: bytes) -> Record:
    try:
        return msgspec.json.decode(record, type=Record)
    except msgspec.DecodeError:
        message = "The stored response has a format that this version of the router cannot read."
        raise RequestError(message, Fault.NOT_FOUND) from None


def joined_items(arrays: Sequence[bytes]) -> bytes:
    """Concatenates JSON arrays without parsing them."""
    return b"[%b]" % b",".join([memoryview(array)[1:-1] for array in arrays if len(array) > len(b"[]")])


def size_bytes(turns: Sequence[StoredTurn]) -> int:
    return sum(len(turn.items) for turn in turns)


def items_of(turns: Sequence[StoredTurn]) -> list[JsonObject]:
    joined = joined_items([turn.items for turn in turns])
    try:
        items: list[JsonObject] = decode_checked(joined, "The stored conversation holds")[0]
    except RecursionError:
        raise invalid("previous_response_id", "The stored conversation is nested too deeply.") from None
    return items


def output_of(record: bytes) -> list[JsonObject]:
    return msgspec.json.decode(decode_record(record).response, type=_Output).output


def output_item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}{response_id.removeprefix('resp_')}{index:04x}"


def owner_of(item_id: object) -> str | None:
    """The id of the response that holds this item, or None if the item's id is not one of ours."""
    found = _ITEM_ID.fullmatch(item_id) if isinstance(item_id, str) else None
    return f"resp_{found[1]}" if found else None


def is_input_id(item_id: str) -> bool:
    found = _ITEM_ID.fullmatch(item_id)
    return bool(found and found[2])


def references(items: object) -> dict[int, str]:
    """The ids of the input items that only refer to a stored item, by their index in the input."""
    if not isinstance(items, list):
        return {}
    return {
        index: item["id"]
        for index, item in enumerate(items)
        if type(item) is dict and type(item.get("id")) is str and _is_reference(item)
    }


def resolved(items: list[Any], found: Mapping[str, JsonObject]) -> list[Any]:
    """Replaces references by the stored items. A missing item fails the request."""
    whole = list(items)
    for index, item_id in references(items).items():
        if item_id in found:
            whole[index] = found[item_id]
        else:
            message = (
                f"Item with id {item_id[:200]!r} not found: its response was not stored, or has expired."
            )
            raise RequestError(message, Fault.NOT_FOUND, param=f"input[{index}]")
    return whole


def named_items(turn: StoredTurn) -> list[JsonObject]:
    """A turn's items, each with an id."""
    return [
        item if isinstance(item.get("id"), str) else {**item, "id": _input_item_id(item, turn, index)}
        for index, item in enumerate(items_of([turn]))
    ]


def check_results(items: object, earlier: Sequence[StoredTurn]) -> None:
    """Refuses a tool result that matches no call. Searches from the last turn, which usually has it."""
    wanted: dict[str, int] = {}
    made: set[str] = set()
    for index, item in enumerate(read(items, list[_CallFields], "input") if isinstance(items, list) else ()):
        if not isinstance(item.call_id, str):
            continue
        if not str(item.type).endswith(_OUTPUT_SUFFIX):
            made.add(item.call_id)
        elif item.call_id not in made:
            wanted.setdefault(item.call_id, index)
    for turn in reversed(earlier):
        if not wanted:
            return
        pace()
        for item in msgspec.json.decode(turn.items, type=list[_CallFields]):
            if isinstance(item.call_id, str) and not str(item.type).endswith(_OUTPUT_SUFFIX):
                wanted.pop(item.call_id, None)
    for call_id, index in wanted.items():
        raise invalid(f"input[{index}].call_id", f"No tool call has the id {call_id[:200]!r}.")


def input_items_reply(record: bytes, turns: Sequence[StoredTurn], query: Mapping[str, str]) -> bytes:
    """One page of a response's input items, which include all earlier turns."""
    try:
        page = msgspec.convert(dict(query), _Page, strict=False)
    except msgspec.ValidationError:
        raise invalid("", "`limit` takes 1 to 100, and `order` takes asc or desc.") from None
    items = [item for turn in turns for item in named_items(turn)]
    del items[len(items) - len(output_of(record)) :]
    if page.order == "desc":
        items.reverse()
    if page.after is not None:
        # Go on after the last item with that id, or paging would never end if a client repeated one.
        places = [index for index, item in enumerate(items) if item["id"] == page.after]
        if not places:
            raise RequestError(
                f"Item with id {page.after[:200]!r} not found.", Fault.NOT_FOUND, param="after"
            )
        del items[: places[-1] + 1]
    data = list(map(_as_listed, items[: page.limit]))
    ends = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
    return msgspec.json.encode({"object": "list", "data": data, **ends, "has_more": len(items) > page.limit})


def _is_reference(item: JsonObject) -> bool:
    kind = item.get("type")
    if kind != "reasoning":
        return kind == "item_reference" or not (kind or item.get("role"))
    is_empty = not (item.get("content") or item.get("summary") or item.get("encrypted_content"))
    return is_empty and owner_of(item["id"]) is not None


def _input_item_id(item: JsonObject, turn: StoredTurn, index: int) -> str:
    prefix = "msg" if item.get("type") in (None, "message") else "item"
    return f"{prefix}_{turn.response_id.removeprefix('resp_')}i{index:04x}"


def _as_listed(item: JsonObject) -> JsonObject:
    """Adds the fields that a request may leave out, but that a listed item must have."""
    listed = {**item, "type": item.get("type") or "message", "status": item.get("status") or "completed"}
    if listed["type"] == "reasoning":
        listed["summary"] = item.get("summary") or []
    elif listed["type"] == "message":
        content, is_reply = item["content"], item["role"] == "assistant"
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        listed["content"] = [_as_listed_part(part, is_reply) for part in parts]
    return listed


def _as_listed_part(part: JsonObject, is_reply: bool) -> JsonObject:
    if part["type"] == "input_image":
        return {"detail": "auto", **part}
    if part["type"] not in ("text", "input_text", "output_text"):
        return part
    return {"annotations": [], **part, "type": "output_text"} if is_reply else {**part, "type": "input_text"}
