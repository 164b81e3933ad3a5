"""`warmroute report`: what routing saved on captured traffic, and what would help next."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import click
import msgspec
from msgspec import Meta, Struct

from warmroute.cli.help import Command
from warmroute.cli.options import load_section, settings_options
from warmroute.errors import SetupError
from warmroute_workers.cli.replay import build_setup, load_settings, load_traffic, simulate
from warmroute_workers.replay.settings import ReplaySettings
from warmroute_workers.replay.traces import recorded_requests
from warmroute_workers.sizing.report import as_page, as_text
from warmroute_workers.sizing.savings import find_savings
from warmroute_workers.sizing.stretch import busiest_stretch

_DEFAULT_PAGE = "report.html"
_UNUSED_FLAGS = "policy", "chart", "url", "url_api_key", "route", "speed", "concurrency", "shrink"


class ReportSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    page: Annotated[
        str | None,
        Meta(description=f"Where to write the page. Without --json, the default is {_DEFAULT_PAGE}."),
    ] = None


@click.command("report", cls=Command, epilog="report traffic.jsonl")
@click.argument("capture")
@settings_options(ReportSettings, ReplaySettings)
def command(capture: str, **flags: Any) -> None:
    """Say what routing saved on your traffic, and what would help next.

    CAPTURE is a file from --capture, or any other trace that `replay` takes. It is replayed under warmroute,
    round robin and other routers' rules.
    """
    settings = msgspec.structs.replace(load_settings(capture, flags), url=[])
    setup, conversations = build_setup(settings), load_traffic(capture, settings)
    lines = recorded_requests(Path(capture), settings.served_model_name)
    notes = []
    if not settings.requests and (stretch := busiest_stretch(conversations)):
        conversations, notes = stretch.conversations, [stretch.note]
        first_unix_s = min((line.start_unix_s for line in lines), default=0.0) + stretch.start_s
        lines = [line for line in lines if 0 <= line.start_unix_s - first_unix_s < stretch.duration_s]
    savings = find_savings(partial(simulate, conversations), setup, lines[: settings.requests])
    speeds = "your step times" if settings.step_times else "the speed of an 8B model on an H100"
    requests = savings.policies["warmroute"].requests
    notes.insert(0, f"Simulated: {requests:,} requests on a fleet of {len(setup.workers)}, with {speeds}.")
    click.echo(
        msgspec.json.format(msgspec.json.encode(savings)) if settings.json else as_text(savings, notes)
    )
    if page := load_section(ReportSettings, flags).page or (None if settings.json else _DEFAULT_PAGE):
        try:
            Path(page).write_text(as_page(savings, Path(capture).name, notes), "utf-8", "replace")
        except OSError as error:
            raise SetupError(f"Cannot write {page}: {error.strerror}") from None
        click.echo(f"The page with the chart is {page}.", err=settings.json)


command.params = [each for each in command.params if each.name not in _UNUSED_FLAGS]
