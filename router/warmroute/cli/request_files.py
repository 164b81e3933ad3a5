"""Requests as people save them: one JSON document, an array of them, or several that each start a line."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from warmroute.errors import SetupError

_START = re.compile("([ \t]*)([^\\s\ufeff])")  # files that were joined keep a byte order mark each
_LINE_END = re.compile(r"[ \t]*$", re.MULTILINE)
_read_document = json.JSONDecoder().raw_decode


def read_requests(file: str) -> list[bytes]:
    """The text of each request in a file, or in standard input for `-`. A broken one counts too."""
    try:
        raw = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        text = raw.decode(json.detect_encoding(raw), "surrogateescape")  # a stray byte spoils one request
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"Cannot read {file}: it is not valid {error.encoding}.") from error
    documents = _documents(re.sub("\r\n?", "\n", text))
    requests = [each for document in documents for each in _items(document.encode(errors="surrogateescape"))]
    if not requests:
        raise SetupError(f"{'Standard input' if file == '-' else file} holds no request.")
    return requests


def _items(document: bytes) -> list[bytes]:
    """An array's requests, each as it was written. An array of messages stays whole, to be refused once."""
    try:
        items = msgspec.json.decode(document, type=list[dict[str, msgspec.Raw]])
        if items and not any("role" in item for item in items):
            return [bytes(each) for each in msgspec.json.decode(document, type=list[msgspec.Raw])]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    return [document]


def _documents(text: str) -> Iterator[str]:
    end = 0
    while found := _START.search(text, end):
        start = found.start(2)
        end = _end_of_valid_json(text, start) or _end_of_broken_json(text, start, indent_chars=len(found[1]))
        yield text[start:end]


def _end_of_valid_json(text: str, start: int) -> int | None:
    try:
        _, end = _read_document(text, start)
    except (ValueError, RecursionError):
        return None
    return end if _LINE_END.match(text, end) else None


def _end_of_broken_json(text: str, start: int, indent_chars: int) -> int:
    """A broken request includes the following lines that are indented further or close a bracket."""
    next_start = re.compile(rf"\n[ \t]{{0,{indent_chars}}}[^\s\]}}]").search(text, start)
    return next_start.start() if next_start else len(text)
