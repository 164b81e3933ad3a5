"""`warmroute calibrate`: the step times of a real worker, for `replay` and `plan`."""

import asyncio
from statistics import median

import aiohttp
import click
import msgspec

from warmroute.cli.help import Command
from warmroute.errors import SetupError
from warmroute_workers.sizing.fit import FITTED, Decode, Timing, fit, held_out_errors
from warmroute_workers.sizing.timing import WorkerTimer

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=300)
_POOR_ERROR = 0.15


@click.command("calibrate", cls=Command, epilog="calibrate --worker http://gpu1:8000")
@click.option("--worker", required=True, metavar="URL", help="An idle vLLM worker.")
@click.option("--worker-api-key", envvar="WARMROUTE_WORKER_API_KEY", help="The key that the worker asks for.")
@click.option(
    "--max-step-tokens",
    type=click.IntRange(min=1),
    default=8192,
    show_default=True,
    help="The worker's max_num_batched_tokens.",
)
def command(worker: str, worker_api_key: str | None, max_step_tokens: int) -> None:
    """Time a worker, and print the JSON that --step-times takes.

    It fills the worker's cache with test prompts for a minute or a few. How well the times fit goes to
    standard error.
    """
    url = worker.rstrip("/").removesuffix("/v1")
    timings, cache_tokens = asyncio.run(_measure(url, worker_api_key))
    if not any(isinstance(each, Decode) for each in timings):
        raise SetupError(f"{url} sent its tokens too close together to time them.")
    errors = held_out_errors(timings, max_step_tokens)
    usual = median(map(abs, errors))
    worst, timing = max(zip(errors, timings, strict=True), key=lambda pair: abs(pair[0]))
    _say(
        f"Fit: each of the {len(timings)} timings, predicted from the others, is off by {usual:.1%} in the "
        f"median, and by {worst:+.1%} at worst ({_name(timing)})."
    )
    if usual > _POOR_ERROR:
        _say("That is a poor fit, so a plan will be rough. Was the worker, or its machine, busy?")
    if cache_tokens:
        _say(f"Its cache: --cache-tokens {cache_tokens}")
    times = fit(timings, max_step_tokens).times
    click.echo(msgspec.json.encode({name: getattr(times, name) for name in FITTED}))


async def _measure(url: str, api_key: str | None) -> tuple[list[Timing], int | None]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=_TIMEOUT) as session:
        timer, timings = WorkerTimer(session, url), []
        try:
            await timer.read_facts()
            if timer.open_requests:
                _say(
                    f"The worker has {timer.open_requests} other requests open, which will distort the times."
                )
            async for timing in timer.timings():
                _say(f"{_name(timing):<44}{timing.seconds * 1e3:>10.1f} ms")
                timings.append(timing)
        except aiohttp.InvalidURL:
            raise SetupError(f"--worker takes a URL such as http://HOST:8000, not {url!r}.") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise SetupError(f"Cannot time {url}: {str(error) or type(error).__name__}") from None
    return timings, timer.cache_tokens


def _name(timing: Timing) -> str:
    if isinstance(timing, Decode):
        return f"a step of {timing.batch} at {timing.context_tokens:,} tokens each"
    return f"a prompt of {timing.tokens:,} tokens"


def _say(message: str) -> None:
    click.echo(message, err=True)
