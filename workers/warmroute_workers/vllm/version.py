"""Prints a model's commit, if it is on the hub, and its render_version, for the add-on."""

from typing import Any

import click

from warmroute.cli.options import load_section, settings_options
from warmroute.errors import SetupError
from warmroute.prompt.renderer import load_renderer
from warmroute.settings import RenderSettings


@click.command()
@settings_options(RenderSettings)
def _main(**flags: Any) -> None:
    try:
        renderer = load_renderer(load_section(RenderSettings, flags))
        click.echo(f"{renderer.checkpoint.files.commit or ''} {renderer.render_version}".strip())
    except SetupError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    _main()
