"""Reports from the usage ledger, as JSON or CSV."""

import asyncio
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import cache, partial
from typing import Any

import msgspec

from warmroute.errors import Fault, RequestError
from warmroute.storage.rows import COSTS, COUNTS, SUMS, UsageQuery
from warmroute.storage.usage import read_usage
from warmroute.tenants.access import FILE_KEY_PREFIX, USER_PREFIX, Tenant
from warmroute.tenants.accounts import Accounts

_GROUPS = {"tenant": "tenant", "key": "key_id", "model": "model", "day": "day"}
_FILTERS = ("tenant", "key_id", "model")
_PARAMETERS = ("group_by", "from", "to", "format", *_FILTERS)
_MOST_ROWS = 400_000  # a month of 10,000 keys by day
_PIECE_ROWS = 200  # encoding all rows in one call would hold the GIL, and stall the event loop
_TIMEOUT_S = 30.0
# Where a spreadsheet would start a formula. In some countries it splits cells at semicolons.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@＝＋－＠])")


class Reports:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        # Two threads, so that key holders cannot keep the operator waiting.
        self._operator_thread, self._holder_thread = (
            accounts.database.new_thread(),
            accounts.database.new_thread(),
        )

    async def usage(self, parameters: Mapping[str, str], holder: Tenant | None) -> bytes:
        """The usage of every key, or only that of the key which `holder` presented."""
        query, is_csv = parse_query(parameters), parameters.get("format") == "csv"
        if holder:
            query.only |= {"tenant": holder.name, "key_id": holder.key_id}
        thread = self._holder_thread if holder else self._operator_thread
        try:
            await self._accounts.write_for_report()
            rows = await thread.run_for_request(
                partial(read_usage, query=query, limit=_MOST_ROWS + 1), _TIMEOUT_S
            )
        except RequestError:
            if holder:  # the cause names the database's address
                raise RequestError("Usage cannot be read for now.", Fault.UNAVAILABLE) from None
            raise
        if len(rows) > _MOST_ROWS:
            raise RequestError(f"The report has more than {_MOST_ROWS:,} rows. Ask for fewer days or groups.")
        names = [*query.groups, *SUMS]
        if "key_id" in names:
            names.insert(names.index("key_id"), "key")
        return await asyncio.to_thread(_as_csv if is_csv else _as_json, names, self._pieces(query, rows))

    def _pieces(self, query: UsageQuery, rows: Sequence[Sequence[Any]]) -> Iterator[list[Iterable[Any]]]:
        """Yields a few rows at a time, as columns, which costs far less than a list for each row."""
        first_cost = len(query.groups) + len(COUNTS)
        key_name = cache(self._key_name)
        for first in range(0, len(rows), _PIECE_ROWS):
            columns: list[Iterable[Any]] = list(zip(*rows[first : first + _PIECE_ROWS], strict=True))
            for at in range(first_cost, first_cost + len(COSTS)):
                columns[at] = [round(cost, 12) for cost in columns[at]]
            if "key_id" in query.groups:
                at = query.groups.index("key_id")
                columns.insert(at, map(key_name, columns[at]))
            yield columns

    def _key_name(self, key_id: str) -> str:
        if key := self._accounts.keyring.keys.get(key_id):
            return key.name
        if key_id.startswith(USER_PREFIX):
            return key_id.removeprefix(USER_PREFIX)
        return "from the settings" if key_id.startswith(FILE_KEY_PREFIX) else ""


def parse_query(parameters: Mapping[str, str]) -> UsageQuery:
    """An empty parameter counts as absent."""
    for name, value in parameters.items():
        if name not in _PARAMETERS:
            raise RequestError(f"There is no parameter {name[:50]!a}. There are {', '.join(_PARAMETERS)}.")
        if not value.isprintable():
            raise RequestError(f"{name} has a control character.", param=name)
    if parameters.get("format", "") not in ("", "json", "csv"):
        raise RequestError("format must be json or csv.", param="format")
    groups = [name.strip() for name in (parameters.get("group_by") or "tenant").split(",")]
    if not _GROUPS.keys() >= set(groups):
        raise RequestError(
            f"group_by takes any of {', '.join(_GROUPS)}, with commas between.", param="group_by"
        )
    first_day, last_day = _day(parameters, "from"), _day(parameters, "to")
    if first_day and last_day and first_day > last_day:
        raise RequestError("from is later than to.", param="from")
    return UsageQuery(
        groups=tuple(dict.fromkeys(_GROUPS[name] for name in groups)),
        first_day=first_day,
        last_day=last_day,
        only={name: parameters[name] for name in _FILTERS if parameters.get(name)},
    )


def _day(parameters: Mapping[str, str], name: str) -> str | None:
    try:
        return date.fromisoformat(parameters[name]).isoformat() if parameters.get(name) else None
    except ValueError:
        raise RequestError(f"{name} must be a date such as 2030-01-31.", param=name) from None


def _as_json(names: list[str], pieces: Iterable[list[Iterable[Any]]]) -> bytes:
    row, body = _row_type(tuple(names)), io.BytesIO()
    body.write(b"[")
    for number, columns in enumerate(pieces):
        body.write(b"," if number else b"")
        body.write(msgspec.json.encode(list(map(row, *columns)))[1:-1])
    body.write(b"]")
    return body.getvalue()


@cache
def _row_type(names: tuple[str, ...]) -> type[msgspec.Struct]:
    return msgspec.defstruct("UsageRow", names, gc=False)


def _as_csv(names: list[str], pieces: Iterable[list[Iterable[Any]]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(names)
    as_text, group_count = cache(partial(_FORMULA.sub, "'")), len(names) - len(SUMS)
    for columns in pieces:
        groups = [map(as_text, column) for column in columns[:group_count]]
        writer.writerows(zip(*groups, *columns[group_count:], strict=True))
    return text.getvalue().encode()
