"""Decodes JSON with very many values in pieces, since one call would hold the GIL and stall other clients.

The text is cut at commas. Each piece is made valid JSON by reopening the objects and arrays that were open at
its start, and closing those that are open at its end. Its values are then moved into the real containers. Two
random keys mark the reopened containers and the point where the piece ends.
"""

import gc
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from warmroute.api.json_size import hide_escape, without_escaped_backslashes

_REOPENED, _END = secrets.token_hex(16), secrets.token_hex(16)  # random, so that no client can send them
_OPENINGS = {ord("["): b"[", ord("{"): b'{"%b":' % _REOPENED.encode()}
_ENDS = {ord("["): b',"%b"' % _END.encode(), ord("{"): b',"%b":0' % _END.encode()}
_CLOSING = bytes.maketrans(b"[{", b"]}")
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


def count_values(value: object, max_depth: int) -> int:
    """Counts the values nested in a JSON value. Raises RecursionError past `max_depth`."""
    level, count = [value], 0
    for _ in range(max_depth):
        level = gc.get_referents(*level)  # the values of all these lists and dicts, gathered in C
        if not level:
            return count
        count += len(level)
    if any(isinstance(each, dict | list) for each in level):
        raise RecursionError
    return count


def decode_in_pieces(text: bytes, max_depth: int) -> tuple[Any, int]:
    """Returns what `msgspec.json.decode` would, and about what `count_values` would."""
    start, reopening, count = 0, b"", 0
    opened: list[Any] = []  # the objects and arrays that are open at `start`, the outermost first
    for comma, brackets in _cuts(text, max_depth):
        closing = _ENDS[brackets[-1]] + brackets[::-1].translate(_CLOSING)
        piece = _decode(reopening, text[start:comma], closing, start)
        count += count_values(piece, max_depth)
        path = _take_end(piece, len(brackets))
        assert path
        moved = _move_into(opened, piece)
        opened = [moved.get(id(container), container) for container in path]
        start, reopening = comma + 1, b"".join([_OPENINGS[bracket] for bracket in brackets]) + b"0,"
    piece = _decode(reopening, text[start:], b"", start)
    count += count_values(piece, max_depth)
    _move_into(opened, piece)
    return opened[0] if opened else piece, count


def _cuts(text: bytes, max_depth: int) -> Iterator[tuple[int, bytes]]:
    """Yields the offset of each piece's last comma outside strings, and the brackets that are open there."""
    end, in_string, brackets = 0, False, b""
    for stretch in without_escaped_backslashes(text):
        end += len(stretch)
        if in_string and b'"' not in stretch:
            continue
        runs = hide_escape(stretch, b'\\"').split(b'"')
        before, comma, after = b"".join(runs[in_string::2]).rpartition(b",")
        if comma:
            last = next(at for at in reversed(range(in_string, len(runs), 2)) if b"," in runs[at])
            brackets = _still_open(brackets, before, max_depth)
            if not brackets or brackets.strip(b"[{"):
                raise ValueError(f"its brackets do not match, before byte {end}")
            yield end - len(b'"'.join(runs[last:])) + runs[last].rindex(b","), brackets
        brackets = _still_open(brackets, after, max_depth)
        in_string ^= len(runs) % 2 == 0


def _still_open(brackets: bytes, text: bytes, max_depth: int) -> bytes:
    brackets += text.translate(None, _NO_BRACKETS)
    for _ in range(max_depth + 1):
        shorter = brackets.replace(b"[]", b"").replace(b"{}", b"")
        if len(shorter) == len(brackets) <= max_depth:
            return brackets
        if len(shorter) == len(brackets):
            break
        brackets = shorter
    raise RecursionError


def _decode(reopening: bytes, text: bytes, closing: bytes, start: int) -> Any:
    try:
        return msgspec.json.decode(b"".join((reopening, text, closing)))
    except msgspec.DecodeError as error:
        cause = str(error).partition(" (byte")[0].partition(" - at")[0]
        raise ValueError(f"{cause}, between bytes {start} and {start + len(text)}") from None


def _take_end(value: Any, depth: int) -> list[Any] | None:
    """Removes the end marker, and returns the containers that lead to it, the outermost first.

    The marker is in the last child at each level, unless a repeated key has moved that child forward.
    """
    if type(value) is list:
        if depth == 1:
            return [value] if value[-1:] == [_END] and value.pop() else None
        children: Any = value[-1:]
    elif type(value) is dict:
        if depth == 1:
            return [value] if value.pop(_END, None) == 0 else None
        children = reversed(value.values())
    else:
        return None
    return next(([value, *path] for child in children if (path := _take_end(child, depth - 1))), None)


def _move_into(opened: list[Any], piece: Any) -> dict[int, Any]:
    """Moves a piece's values into the open containers. Maps the id of each reopened copy to the real one."""
    moved = {}
    for container in opened:
        moved[id(piece)] = container
        if type(container) is list:
            inner = piece.pop(0)
            container.extend(piece)
        else:
            inner = piece.pop(_REOPENED)
            container.update(piece)
        piece = inner
    return moved
