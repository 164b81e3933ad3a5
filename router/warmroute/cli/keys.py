"""`warmroute keys`: the API keys of a running router."""

import json
import re
import time
from typing import Any, BinaryIO
from urllib.parse import quote

import click

from warmroute.cli.admin_client import AdminClient, json_option, print_rows, with_client
from warmroute.cli.help import Group
from warmroute.cli.key_files import read_keys

_COLUMNS = ("id", "tenant", "name", "state", "created_at", "expires_at", "spent", "budget")
_KEYS_A_CALL = 1000
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@click.group("keys", cls=Group, epilog="keys create search --name staging")
def command() -> None:
    """Create, import, list, expire and revoke API keys.

    The router must have a database.
    """


@command.command("create", epilog="keys create search --name ada --budget 50 --expires 90d")
@with_client
@click.argument("tenant")
@click.option("--name", default="", help="Who or what holds it.")
@click.option(
    "--expires", default="never", metavar="WHEN", help="A span such as 12h or 90d, or a time in UTC."
)
@click.option("--budget", type=float, help="What it may spend in a period, inside its tenant's budget.")
@click.option("--budget-period", type=click.Choice(["day", "month"]), default="month", help="In UTC.")
@click.option("--requests-per-minute", type=int, help="Its own request rate.")
@click.option("--tokens-per-minute", type=int, help="Its own rate of prompt and output tokens.")
@json_option
def create_key(client: AdminClient, expires: str, as_json: bool, **fields: Any) -> None:
    """Print a new key for TENANT. It cannot be shown again."""
    key = client.call("POST", "keys", fields | {"expires_at": _expires_at(expires)})
    if not as_json:
        click.echo(f"Created {key['id']}. The key is shown only this once:", err=True)
    click.echo(json.dumps(key, indent=2) if as_json else key["key"])


@command.command("import", epilog="keys import keys.csv --tenant search")
@with_client
@click.argument("file", type=click.File("rb"))
@click.option("--tenant", help="The tenant of the rows that name none.")
def import_keys(client: AdminClient, file: BinaryIO, tenant: str | None) -> None:
    """Take over existing keys by their SHA-256. It is safe to run it again.

    FILE has a hex digest on each line. Or it is CSV with the column sha256, and any of tenant, name,
    expires_at, budget, budget_period, requests_per_minute and tokens_per_minute.
    """
    keys = read_keys(file.read(), tenant)
    for first in range(0, len(keys), _KEYS_A_CALL):
        counts = client.call("POST", "keys/import", {"keys": keys[first : first + _KEYS_A_CALL]})
        click.echo(f"Imported {counts['imported']}, and skipped {counts['skipped']} that were there already.")


@command.command("list", epilog="keys list --tenant search")
@with_client
@click.option("--tenant", help="Only this tenant's.")
@json_option
def list_keys(client: AdminClient, tenant: str | None, as_json: bool) -> None:
    """Show each key's id, name and state."""
    print_rows(client.call("GET", "keys", tenant=tenant), _COLUMNS, as_json)


@command.command("expire", epilog="keys expire key_0123abcd 12h")
@with_client
@click.argument("key_id", metavar="ID")
@click.argument("when", default="0s")
def expire_key(client: AdminClient, key_id: str, when: str) -> None:
    """Let a key expire now, or WHEN: a span such as 12h or 90d, a time in UTC, or never."""
    key = client.call("PATCH", f"keys/{quote(key_id, safe='')}", {"expires_at": _expires_at(when)})
    print_rows([key], _COLUMNS, as_json=False)


@command.command("revoke", epilog="keys revoke key_0123abcd")
@with_client
@click.argument("key_id", metavar="ID")
def revoke_key(client: AdminClient, key_id: str) -> None:
    """Stop a key for good."""
    print_rows([client.call("DELETE", f"keys/{quote(key_id, safe='')}")], _COLUMNS, as_json=False)


def _expires_at(when: str) -> float | str | None:
    if span := re.fullmatch(r"([0-9]{1,9})([smhd])", when):
        return time.time() + int(span[1]) * _UNIT_S[span[2]]
    return None if when == "never" else when
