"""`warmroute audit`: what operators have changed."""

import click

from warmroute.cli.admin_client import AdminClient, json_option, print_rows, with_client
from warmroute.cli.help import Command


@click.command("audit", cls=Command, epilog="audit --limit 20")
@with_client
@click.option("--limit", help="How many changes, up to 1000. [default: 100]")
@click.option("--before", metavar="ID", help="Only those before the one with this id.")
@json_option
def command(client: AdminClient, limit: str | None, before: str | None, as_json: bool) -> None:
    """Show the latest changes to tenants, keys and workers."""
    entries = client.call("GET", "audit", limit=limit, before=before)
    print_rows(entries, ("id", "time", "action", "subject", "actor", "address", "details"), as_json)
