"""`warmroute usage`: a report from a running router's ledger."""

import json

import click

from warmroute.cli.admin_client import AdminClient, json_option, print_rows, with_client
from warmroute.cli.help import Command
from warmroute.storage.rows import COSTS, COUNTS, SUMS


@click.command("usage", cls=Command, epilog="usage --group-by tenant,day --csv")
@with_client
@click.option("--group-by", default="tenant", show_default=True, help="Any of tenant,key,model,day.")
@click.option("--from", "first_day", metavar="DATE", help="The first day, in UTC.")
@click.option("--to", "last_day", metavar="DATE", help="The last day, which is included.")
@click.option("--tenant", help="Only this tenant's.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def command(
    client: AdminClient,
    group_by: str,
    first_day: str | None,
    last_day: str | None,
    tenant: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show who used how many tokens, and what they cost."""
    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json.")
    query = {"group_by": group_by, "from": first_day, "to": last_day, "tenant": tenant}
    report = client.fetch("GET", "usage", None, query | {"format": "csv" if as_csv else "json"})
    if as_csv:
        click.echo(report, nl=False)
    elif (rows := json.loads(report)) or as_json:
        groups = [name for name in (rows[0] if rows else ()) if name not in SUMS]
        print_rows(rows, [*groups, *COUNTS, *COSTS], as_json)
    else:
        click.echo("No usage on these days.")
