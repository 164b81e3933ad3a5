"""What the commands that call a running router's /admin routes have in common."""

import asyncio
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from warmroute.errors import SetupError
from warmroute.request import JsonObject

_TIMEOUT_S = 60


class AdminClient:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"x-api-key": admin_key.strip()} if admin_key else {}

    def call(self, method: str, path: str, body: JsonObject | None = None, **query: str | None) -> Any:
        return json.loads(self.fetch(method, path, body, query))

    def fetch(
        self, method: str, path: str, body: JsonObject | None, query: Mapping[str, str | None]
    ) -> bytes:
        given = {name: value for name, value in query.items() if value}
        status, content = asyncio.run(self._send(method, f"{self._url}/admin/{path}", body, given))
        if status == 200 and (given.get("format") == "csv" or content.startswith((b"{", b"["))):
            return content
        try:
            message = json.loads(content)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = (
                f"--url does not lead to a router: it answers with HTTP {status} and another kind of body"
            )
        raise SetupError(f"{message} Give it with --admin-key." if status == 401 else message)

    async def _send(
        self, method: str, url: str, body: JsonObject | None, query: dict[str, str]
    ) -> tuple[int, bytes]:
        import aiohttp

        try:
            async with (
                aiohttp.ClientSession(
                    headers=self._headers, timeout=aiohttp.ClientTimeout(_TIMEOUT_S)
                ) as session,
                session.request(method, url, json=body, params=query, allow_redirects=False) as response,
            ):
                return response.status, await response.read()
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise SetupError("--url must be like http://HOST:PORT") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise SetupError(f"the router cannot be reached: {str(error) or 'it does not answer'}") from None


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command --url and --admin-key, and passes it a client as its first argument."""

    @click.option(
        "--url",
        envvar="WARMROUTE_URL",
        default="http://127.0.0.1:8000",
        show_default=True,
        help="The router.",
    )
    @click.option(
        "--admin-key", envvar="WARMROUTE_ADMIN_KEY", help="Its admin key; or set WARMROUTE_ADMIN_KEY."
    )
    @functools.wraps(command)
    def connected(url: str, admin_key: str | None, **arguments: Any) -> None:
        command(AdminClient(url, admin_key), **arguments)

    return connected


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_rows(rows: Sequence[JsonObject], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    lines = [[name.upper() for name in columns], *([_cell(row[name]) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    if value is None or value in ("", {}):
        return "-"
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else ascii(text)  # a terminal would obey control characters
