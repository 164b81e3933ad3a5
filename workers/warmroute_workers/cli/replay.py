"""`warmroute replay`: a trace on a simulated fleet, or against a live endpoint."""

import asyncio
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec

from warmroute.cli.help import Command
from warmroute.cli.options import load_section, settings_options
from warmroute.errors import SetupError
from warmroute_workers.replay.captures import recorded
from warmroute_workers.replay.chart import Panel, draw
from warmroute_workers.replay.generated import GENERATORS
from warmroute_workers.replay.live import Endpoint, LiveReplay
from warmroute_workers.replay.rivals import RIVALS
from warmroute_workers.replay.settings import ReplaySettings
from warmroute_workers.replay.simulation import POLICIES, Setup, Simulation
from warmroute_workers.replay.summary import Summary, as_table
from warmroute_workers.replay.thoughts import drop_thoughts
from warmroute_workers.replay.traces import read_trace, recorded_requests, trace_settings
from warmroute_workers.replay.workload import Conversation, count_turns, reshape
from warmroute_workers.sim.block_needs import BlockNeeds
from warmroute_workers.sim.layouts import parse_layout
from warmroute_workers.sim.step_times import KV_TOKEN_BYTES, StepTimes

_GENERATED_REQUESTS = 3000
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's default, the collector takes a sixth of the time
_CHART_LOADS = (0.5, 0.75, 1.0, 1.25, 1.5)
_CHART_PANELS = {
    "ttft_mean_s": "Mean time to first token",
    "ttft_p99_s": "p99 time to first token",
    "e2e_mean_s": "Mean end-to-end time",
}


@click.command("replay", cls=Command, epilog="replay agents --policy warmroute,round_robin")
@click.argument("trace")
@settings_options(ReplaySettings)
def command(trace: str, **flags: Any) -> None:
    """Replay a trace on a simulated fleet, or against a live endpoint.

    TRACE is a file from --capture, a Mooncake or WEKA trace, or a generated workload: agents,
    shared-prefix, hot-prefix, no-sharing or fan-out.
    """
    settings = load_settings(trace, flags)
    policies, setup = _policies(settings), build_setup(settings)
    conversations = load_traffic(trace, settings)
    if settings.url:
        results = {name: _replay_live(conversations, settings, setup, name) for name in policies}
    else:
        results = {name: simulate(conversations, setup, name) for name in policies}
    click.echo(msgspec.json.format(msgspec.json.encode(results)) if settings.json else as_table(results))
    real = None if settings.json else recorded(recorded_requests(Path(trace), settings.served_model_name))
    if real and real.hit_rate is not None:
        click.echo(f"The capture recorded a hit rate of {real.hit_rate:.1%}.")
    if settings.chart:
        _write_chart(Path(settings.chart), conversations, setup, results)
    if any(summary.failures for summary in results.values()):
        sys.exit(1)


def load_settings(trace: str, flags: dict[str, Any]) -> ReplaySettings:
    """A capture's own fleet takes the place of the defaults."""
    settings, defaults = load_section(ReplaySettings, flags), ReplaySettings()
    captured = trace_settings(Path(trace), settings.served_model_name) if Path(trace).exists() else {}
    unset = {
        name: value
        for name, value in captured.items()
        if flags.get(name) is None and getattr(settings, name) == getattr(defaults, name)
    }
    return msgspec.structs.replace(settings, **unset)


def _policies(settings: ReplaySettings) -> list[str]:
    if settings.url and settings.chart:
        raise SetupError("--chart needs a simulated fleet, so it cannot go with --url.")
    if len(settings.url) == 1:
        if settings.policy != "warmroute":
            raise SetupError("With one --url, the endpoint does its own routing. Leave out --policy.")
        return ["live"]
    known = [name for name, rule in RIVALS.items() if not rule.watches_workers] if settings.url else POLICIES
    names = list(known) if settings.policy == "all" else [name.strip() for name in settings.policy.split(",")]
    for name in names:
        if name not in known:
            where = " over several --url" if settings.url else ""
            raise SetupError(f"There is no policy {name!r}{where}. Choose from {', '.join(known)}, or all.")
    return list(dict.fromkeys(names))


def build_setup(settings: ReplaySettings) -> Setup:
    try:
        times = msgspec.convert(settings.step_times, StepTimes)
    except msgspec.ValidationError as error:
        raise SetupError(
            f"--step-times: {error}. Its keys are {', '.join(StepTimes.__struct_fields__)}."
        ) from None
    if settings.peer_gbps:
        times = msgspec.structs.replace(times, peer_token_s=KV_TOKEN_BYTES / (settings.peer_gbps * 1e9))
    tier_tokens = settings.cpu_tier_tokens
    block_tokens = parse_layout(settings.cache_layout, settings.block_tokens).block_tokens
    if 0 < tier_tokens < block_tokens:
        raise SetupError(f"--cpu-tier-tokens must hold at least one block of {block_tokens} tokens.")
    if settings.peer_gbps and not tier_tokens and not settings.prefill_workers:
        tier_tokens = settings.cache_tokens
        click.echo(
            f"A pull goes through the CPU tier, so each worker gets one of {tier_tokens} tokens.", err=True
        )
    return Setup(
        workers=[times] * (len(settings.url) or settings.workers + settings.prefill_workers),
        block_tokens=settings.block_tokens,
        cache_layout=settings.cache_layout,
        cache_tokens=settings.cache_tokens,
        max_step_tokens=settings.max_step_tokens,
        long_prefill_token_threshold=settings.long_prefill_token_threshold,
        replicas=settings.replicas,
        max_wait_s=settings.max_queue_wait_s,
        speed=settings.speed,
        concurrency=settings.concurrency,
        seed=settings.seed,
        cpu_tier_tokens=tier_tokens,
        peer_pull=settings.peer_gbps is not None,
        prefill_workers=settings.prefill_workers,
        prefill_split=settings.prefill_split,
        prefill_ahead=settings.prefill_ahead,
    )


def load_traffic(trace: str, settings: ReplaySettings) -> list[Conversation]:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if Path(trace).exists():
        conversations = read_trace(Path(trace), settings.seed, fan_out=True, model=settings.served_model_name)
    elif trace in GENERATORS:
        conversations = GENERATORS[trace](settings.requests or _GENERATED_REQUESTS, settings.seed)
    else:
        raise SetupError(f"{trace} is neither a file nor one of the workloads {', '.join(GENERATORS)}.")
    layout = parse_layout(settings.cache_layout, settings.block_tokens)
    needs = BlockNeeds(layout, settings.max_step_tokens)
    limit = min(
        settings.context_tokens, needs.longest_request_tokens(settings.cache_tokens // layout.block_tokens)
    )
    conversations, too_long = reshape(
        conversations,
        shrink=settings.shrink,
        context_tokens=limit,
        max_pause_s=settings.max_pause_s,
        max_requests=settings.requests,
    )
    if not conversations:
        flag = "--context-tokens" if limit == settings.context_tokens else "--cache-tokens"
        raise SetupError(f"Every request is longer than {limit} tokens. See {flag} and --shrink.")
    if too_long:
        click.echo(f"Left out {too_long} requests of more than {limit} tokens.", err=True)
    return drop_thoughts(conversations) if settings.drop_thoughts else conversations


def simulate(conversations: list[Conversation], setup: Setup, policy: str) -> Summary:
    # The workload outlives the run, so the collector need not walk it again. An earlier run is freed first.
    gc.collect()
    gc.freeze()
    with _progress(policy, conversations) as on_answer:
        return Simulation(conversations, setup, policy).run(on_answer)


def _replay_live(
    conversations: list[Conversation], settings: ReplaySettings, setup: Setup, name: str
) -> Summary:
    endpoint = Endpoint(
        urls=settings.url,
        rule=RIVALS[name](setup.rival_facts(), setup.seed) if name in RIVALS else None,
        block_tokens=setup.layout.block_tokens,
        model=settings.served_model_name,
        api_key=settings.url_api_key,
        chat=settings.route == "chat",
    )
    with _progress(name, conversations) as on_answer:
        replay = LiveReplay(endpoint, on_answer)
        summary = asyncio.run(replay.run(conversations, setup.speed, setup.concurrency))
    if replay.errors:
        click.echo(f"{len(replay.errors)} requests failed. The first: {replay.errors[0]}", err=True)
    if not replay.reports_cached_tokens:
        click.echo("No reply reported cached tokens, so the hit rate reads as zero.", err=True)
    return summary


def _write_chart(
    path: Path, conversations: list[Conversation], setup: Setup, results: dict[str, Summary]
) -> None:
    def at(factor: float) -> Setup:
        concurrency = setup.concurrency and max(round(setup.concurrency * factor), 1)
        return msgspec.structs.replace(setup, speed=setup.speed * factor, concurrency=concurrency)

    runs = {
        name: [known if factor == 1 else simulate(conversations, at(factor), name) for factor in _CHART_LOADS]
        for name, known in results.items()
    }
    loads = [at(factor).concurrency or at(factor).speed for factor in _CHART_LOADS]
    load_name = (
        f"{'concurrency' if setup.concurrency else 'speed'}, on {len(setup.workers)} simulated workers"
    )
    panels = [
        Panel(title, load_name, loads, {name: [getattr(run, key) for run in runs[name]] for name in runs})
        for key, title in _CHART_PANELS.items()
    ]
    try:
        path.write_text(draw(panels), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}") from None


@contextmanager
def _progress(label: str, conversations: list[Conversation]) -> Iterator[Callable[[], None]]:
    total = count_turns(conversations)
    if not sys.stderr.isatty():
        yield lambda: None
        return
    stride = total // 100 + 1
    with click.progressbar(
        length=total, label=f"{label:<12}", file=sys.stderr, update_min_steps=stride
    ) as bar:
        yield lambda: bar.update(1)
        bar.update(stride)
