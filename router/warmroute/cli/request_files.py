"""Requests as people save them: one JSON document, or one on each line."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from warmroute.errors import SetupError


def read_requests(file: str) -> Iterator[bytes]:
    """The text of each request in a file, or in standard input for `-`. A broken line is one too."""
    try:
        raw = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        encoding = json.detect_encoding(raw)
        if encoding != "utf-8":
            raw = raw.decode(encoding).encode()
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"Cannot read {file}: it is not valid {error.encoding}.") from error
    lines = [line for line in raw.splitlines() if line.strip()]
    if not lines:
        raise SetupError(f"{'Standard input' if file == '-' else file} holds no request.")
    # Even a broken document is one request. Its inner lines do not start with a brace in column 1.
    if len(lines) > 1 and not _is_json(raw) and _are_documents(lines):
        yield from lines
    else:
        yield raw


def _are_documents(lines: list[bytes]) -> bool:
    openers = [line for line in lines if line.startswith(b"{")]
    return len(openers) == len(lines) or any(map(_is_json, openers))


def _is_json(raw: bytes) -> bool:
    try:
        json.loads(raw)
    except (ValueError, RecursionError):
        return False
    return True
