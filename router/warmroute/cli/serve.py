"""`warmroute serve`: the router."""

from functools import partial
from typing import Any

import click

from warmroute.cli.help import Command
from warmroute.cli.options import settings_options
from warmroute.config import load_settings
from warmroute.settings import ModelSettings, ServerSettings, Settings


@click.command(
    "serve",
    cls=Command,
    epilog="serve --worker http://gpu1:8000 --worker http://gpu2:8000\n"
    "serve --config warmroute.toml --database accounts.db",
)
@settings_options(ModelSettings, ServerSettings)
def command(**flags: Any) -> None:
    """Route requests to workers that are running, or will be.

    Without --model, it asks the workers which model they run. Each option is also a variable, such as
    WARMROUTE_API_KEY, and a key of the TOML file.
    """
    from warmroute.fleet.served_model import ModelLearner
    from warmroute.gateway.http.cors import check_origins
    from warmroute.gateway.process.supervisor import run_processes
    from warmroute.gateway.server import serve
    from warmroute.gateway.telemetry.logs import configure_logs
    from warmroute.tenants.access import check_exposure

    learner = ModelLearner(waits=True)

    def read_settings() -> Settings:
        settings = load_settings(flags, learner)
        check_origins(settings.server)
        return settings

    settings = read_settings()
    learner.waits = False  # a reload must end
    check_exposure(settings)
    configure_logs(settings.server.log_level, settings.server.log_format)
    run_processes(settings, partial(serve, read_settings))
