"""`warmroute tenants`: the tenants of a running router."""

from typing import Any
from urllib.parse import quote

import click

from warmroute.cli.admin_client import AdminClient, json_option, print_rows, with_client
from warmroute.cli.help import Group

_LIMITS = ("requests_per_minute", "tokens_per_minute", "max_concurrency")
_COLUMNS = ("name", "source", "priority", "models", *_LIMITS, "spent", "budget", "budget_period")


@click.group("tenants", cls=Group, epilog="tenants set search --budget 500")
def command() -> None:
    """Create, change, list and delete tenants.

    The router must have a database.
    """


@command.command("list", epilog="tenants list")
@with_client
@json_option
def list_tenants(client: AdminClient, as_json: bool) -> None:
    """Show each tenant's limits, and what it has spent in its budget's period."""
    print_rows(client.call("GET", "tenants"), _COLUMNS, as_json)


@command.command("set", epilog="tenants set search --budget 500 --max-concurrency 32")
@with_client
@click.argument("name")
@click.option(
    "--model", "models", multiple=True, help="A model that it may use; * is a wildcard. May be repeated."
)
@click.option("--requests-per-minute", type=int, help="Its request rate.")
@click.option("--tokens-per-minute", type=int, help="Its rate of prompt and output tokens.")
@click.option("--max-concurrency", type=int, help="How many requests it may have open.")
@click.option("--priority", type=click.Choice(["high", "normal", "low"]), help="The class of its requests.")
@click.option("--cache-group", help="Tenants of one group share cached prefixes.")
@click.option(
    "--budget", type=float, help="What it may spend in a period, in the unit of the models' prices."
)
@click.option("--budget-period", type=click.Choice(["day", "month"]), help="The budget's period, in UTC.")
@click.option(
    "--unset",
    multiple=True,
    type=click.Choice([name.replace("_", "-") for name in (*_LIMITS, "cache_group", "budget")]),
    help="Remove this limit. May be repeated.",
)
def set_tenant(client: AdminClient, name: str, unset: tuple[str, ...], **fields: Any) -> None:
    """Create a tenant, or change it. Settings that are not given stay as they are."""
    changes = {field: value for field, value in fields.items() if value not in (None, ())}
    changes |= {field.replace("-", "_"): None for field in unset}
    if any(each["name"] == name for each in client.call("GET", "tenants")):
        tenant = client.call("PATCH", f"tenants/{quote(name, safe='')}", changes)
    else:
        tenant = client.call("POST", "tenants", {"name": name} | changes)
    print_rows([tenant], _COLUMNS, as_json=False)


@command.command("delete", epilog="tenants delete search")
@with_client
@click.argument("name")
def delete_tenant(client: AdminClient, name: str) -> None:
    """Delete a tenant and revoke its keys. Its usage stays in the ledger."""
    client.call("DELETE", f"tenants/{quote(name, safe='')}")
    click.echo(f"Deleted {name}, and revoked its keys.")
