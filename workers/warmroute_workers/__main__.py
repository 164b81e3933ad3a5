"""The `warmroute` command. It lives in this package because only this one may import both."""

import signal
import sys

# SIGHUP would kill a router that is still importing or loading, so it waits until the router can reload.
if sys.argv[1:2] == ["serve"]:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

import importlib
from typing import Any

import click

from warmroute.cli.help import Group
from warmroute.errors import SetupError

# Imported on use, so that the router's memory holds no simulator and each command starts quickly.
_COMMAND_MODULES = {
    "up": "warmroute_workers.cli.up",
    "serve": "warmroute.cli.serve",
    "worker": "warmroute_workers.cli.worker",
    "doctor": "warmroute.cli.doctor",
    "render": "warmroute.cli.render",
    "diff": "warmroute.cli.diff",
    "replay": "warmroute_workers.cli.replay",
    "calibrate": "warmroute_workers.cli.calibrate",
    "plan": "warmroute_workers.cli.plan",
    "report": "warmroute_workers.cli.report",
    "tenants": "warmroute.cli.tenants",
    "keys": "warmroute.cli.keys",
    "usage": "warmroute.cli.usage",
    "audit": "warmroute.cli.audit",
}
_SECTIONS = {
    "Run": ["up", "serve", "worker"],
    "Check": ["doctor", "render", "diff"],
    "Measure": ["report", "plan", "replay", "calibrate"],
    "Administer a router that has a database": ["tenants", "keys", "usage", "audit"],
}


class _Commands(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def sections(self, ctx: click.Context) -> dict[str, list[str]]:
        return _SECTIONS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            return None
        command: click.Command = importlib.import_module(_COMMAND_MODULES[cmd_name]).command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    epilog="serve --worker http://gpu1:8000 --worker http://gpu2:8000\nserve --help",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="warmroute")
def main() -> None:
    """A KV-cache-aware router and gateway for fleets of vLLM workers."""


if __name__ == "__main__":
    main(prog_name="warmroute")
