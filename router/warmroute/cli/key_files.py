"""A table of existing keys, as a database or a spreadsheet exports it."""

import csv
import io
import json
import re
from collections.abc import Sequence

from warmroute.errors import SetupError
from warmroute.request import JsonObject

_NUMBERS = ("budget", "requests_per_minute", "tokens_per_minute")
_COLUMNS = ("sha256", "tenant", "name", "expires_at", "budget_period", *_NUMBERS)
_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


def read_keys(raw: bytes, tenant: str | None) -> list[JsonObject]:
    """The body of POST /admin/keys for each row. No message quotes a cell, which may be a key by mistake."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise SetupError("The file is not in UTF-8 or UTF-16. Save it as CSV UTF-8.") from None
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=first_line.count)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    header: Sequence[str] = ["sha256"] if _DIGEST.fullmatch(text.lstrip()[:64]) else []
    keys = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or (header and _names(cells) == header):  # joined files repeat it
                continue
            if header:
                keys.append(_key(header, cells, tenant))
            else:
                header = _checked_header(_names(cells))
    except (csv.Error, ValueError) as error:
        raise SetupError(f"Line {reader.line_num}: {error}.") from None
    if not keys:
        raise SetupError("The file holds no key.")
    return keys


def _names(cells: list[str]) -> list[str]:
    return [re.sub("[ -]", "_", cell.lstrip("\ufeff").lower()) for cell in cells]


def _checked_header(names: list[str]) -> list[str]:
    for number, name in enumerate(names, 1):
        if name and (name not in _COLUMNS or names.count(name) > 1):  # it may be a limit that is misspelt
            raise ValueError(f"the header's column {number} is repeated, or is none of {', '.join(_COLUMNS)}")
    if "sha256" not in names:
        raise ValueError("the header lacks the column sha256")
    return names


def _key(header: Sequence[str], cells: list[str], tenant: str | None) -> JsonObject:
    if any(cells[len(header) :]) or any(cell for name, cell in zip(header, cells, strict=False) if not name):
        raise ValueError("a cell is in a column that no header names")
    if len(cells) < len(header) and any(header[len(cells) :]):
        raise ValueError("it has fewer cells than the header")
    key: JsonObject = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    if not _DIGEST.fullmatch(key.get("sha256", "")):
        raise ValueError("sha256 is not 64 hex digits")
    if not key.setdefault("tenant", tenant):
        raise ValueError("it names no tenant, and --tenant is not given")
    for name in key.keys() & _NUMBERS:
        if not re.fullmatch(r"\d+(\.\d*)?([eE][+-]?\d\d?)?" if name == "budget" else r"\d+(\.0)?", key[name]):
            raise ValueError(f"{name} is not a number like {'12.5' if name == 'budget' else '6000'}")
        key[name] = float(key[name]) if name == "budget" else int(float(key[name]))
    if re.fullmatch(r"\d{10}", key.get("expires_at", "")):  # seconds, and not a spreadsheet's count of days
        key["expires_at"] = int(key["expires_at"])
    return key
