"""`warmroute plan`: how many workers a trace needs, by simulation."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import click
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from warmroute.cli.help import Command
from warmroute.cli.options import load_section, settings_options
from warmroute.errors import SetupError
from warmroute_workers.cli.replay import build_setup, load_settings, load_traffic, simulate
from warmroute_workers.replay.chart import Panel, draw
from warmroute_workers.replay.settings import ReplaySettings
from warmroute_workers.replay.simulation import POLICIES, Setup
from warmroute_workers.replay.summary import Summary
from warmroute_workers.replay.workload import Conversation, count_turns
from warmroute_workers.sizing.growth import TIER_FACTOR, doubled
from warmroute_workers.sizing.search import Search, fewest_workers
from warmroute_workers.sizing.stretch import busiest_stretch

_MOST_DOUBLED_REQUESTS = 4000  # with more, the searches at twice the traffic would take minutes
_MOST_WHOLE_REQUESTS = 20_000  # a stretch can be off by a worker or two, so the main answer does without
_WARM_UP_SHARE = 0.25  # of a stretch, whose conversations begin half-way and so with nothing cached


class PlanSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    ttft_p95_s: Annotated[
        Annotated[float, Meta(gt=0, le=1e6)] | None,
        Meta(description="The goal: 95% of requests get a first token within this many seconds."),
    ] = None
    max_workers: Annotated[int, Meta(gt=0, le=4096, description="Try no more workers than this.")] = 256


class _Case(Struct):
    name: str
    setup: Setup
    traffic: int = 1  # times the trace's


@click.command("plan", cls=Command, epilog="plan traffic.jsonl --ttft-p95-s 2")
@click.argument("trace")
@settings_options(PlanSettings, ReplaySettings)
def command(trace: str, **flags: Any) -> None:
    """Find the fewest workers that meet a latency goal.

    It also says what a CPU tier or more traffic would change. TRACE and the fleet are given as for `replay`.
    The search starts at --workers, and --chart draws the latency of each fleet that it tried.
    """
    plan, settings = load_section(PlanSettings, flags), load_settings(trace, flags)
    if (goal_s := plan.ttft_p95_s) is None:
        raise SetupError("Give the goal, such as --ttft-p95-s 5.")
    if settings.url:
        raise SetupError("plan simulates its fleets, so it cannot go with --url.")
    if settings.policy not in POLICIES:
        raise SetupError(f"plan takes one --policy of {', '.join(POLICIES)}.")
    setup, conversations = build_setup(settings), load_traffic(trace, settings)
    cases, first_traffic = list(_cases(setup)), conversations
    keeps_its_times = not settings.requests and not settings.concurrency and settings.speed == 1
    if keeps_its_times and (stretch := busiest_stretch(conversations)):
        conversations = stretch.conversations
        cases = list(
            _cases(replace(setup, window_s=(_WARM_UP_SHARE * stretch.duration_s, stretch.duration_s)))
        )
        if is_whole := count_turns(first_traffic) <= _MOST_WHOLE_REQUESTS:
            cases[0].setup = setup
        else:
            first_traffic = conversations
        click.echo(stretch.note + " The first case has all of it already." * is_whole, err=True)
    traffic = {1: conversations}
    if settings.requests or count_turns(conversations) <= _MOST_DOUBLED_REQUESTS:
        traffic[2] = doubled(conversations, settings.seed)
    searches: list[Search] = []
    for number, case in enumerate(cases):
        # Two fleets side by side serve twice the traffic, so it takes at most twice the case two before.
        known = searches[max(number - 2, 0)].workers if searches else None
        guess = case.traffic * (known or settings.workers)
        if case.traffic in traffic:
            sent = traffic[case.traffic] if number else first_traffic
            searches.append(_search(case, sent, settings.policy, plan, guess))
        else:
            searches.append(Search(known and guess, {}))
    if settings.json:
        click.echo(msgspec.json.format(msgspec.json.encode(_as_json(goal_s, cases, searches))))
    else:
        click.echo(_as_table(goal_s, cases, searches))
    if settings.chart:
        _write_chart(Path(settings.chart), goal_s, settings.policy, cases, searches)
    if searches[0].workers is None:
        click.echo(_why_none(goal_s, searches[0], plan.max_workers), err=True)
        sys.exit(1)


def _cases(setup: Setup) -> Iterator[_Case]:
    if setup.cpu_tier_tokens:
        name, other = "without the CPU tier", replace(setup, cpu_tier_tokens=0)
    else:
        name, other = "with a CPU tier", replace(setup, cpu_tier_tokens=TIER_FACTOR * setup.cache_tokens)
    yield _Case("as given", setup)
    yield _Case(name, other)
    concurrency = setup.concurrency and 2 * setup.concurrency
    yield _Case("twice the traffic", replace(setup, concurrency=concurrency), 2)
    yield _Case(f"twice, {name}", replace(other, concurrency=concurrency), 2)


def _search(
    case: _Case, conversations: list[Conversation], policy: str, plan: PlanSettings, guess: int
) -> Search:
    def run(workers: int) -> Summary:
        fleet = [case.setup.workers[0]] * (workers + case.setup.prefill_workers)
        summary = simulate(conversations, replace(case.setup, workers=fleet), policy)
        click.echo(f"{case.name}, {_workers(workers)}: p95 first token {summary.ttft_p95_s:.2f} s", err=True)
        return summary

    assert plan.ttft_p95_s is not None
    longest_wait_s = case.setup.max_wait_s
    return fewest_workers(
        run, plan.ttft_p95_s, guess=guess, most=plan.max_workers, longest_wait_s=longest_wait_s
    )


def _as_json(goal_s: float, cases: list[_Case], searches: list[Search]) -> dict[str, Any]:
    rows = [
        {
            "name": case.name,
            "traffic": case.traffic,
            "cpu_tier_tokens": case.setup.cpu_tier_tokens,
            "workers": search.workers,
            "runs": [{"workers": count, **msgspec.structs.asdict(run)} for count, run in search.runs.items()],
        }
        for case, search in zip(cases, searches, strict=True)
    ]
    return {
        "workers": searches[0].workers,
        "prefill_workers": cases[0].setup.prefill_workers,
        "goal_ttft_p95_s": goal_s,
        "simulated": True,
        "cases": rows,
    }


def _as_table(goal_s: float, cases: list[_Case], searches: list[Search]) -> str:
    rows = [("", "workers", "TTFT p95", "one fewer", "hit rate", "e2e mean")]
    for case, search in zip(cases, searches, strict=True):
        if not search.runs:
            rows.append(
                (case.name, f"at most {search.workers}" if search.workers else "none", "", "", "", "")
            )
            continue
        count = search.workers or max(search.runs)
        run, fewer = search.runs[count], search.runs.get(count - 1) if search.workers else None
        p95s = f"{run.ttft_p95_s:.2f} s", f"{fewer.ttft_p95_s:.2f} s" if fewer else ""
        rows.append(
            (
                case.name,
                str(search.workers or "none"),
                *p95s,
                f"{run.hit_rate:.1%}",
                f"{run.e2e_mean_s:.2f} s",
            )
        )
    setup = cases[0].setup
    notes = [
        f"The fewest workers for a p95 first token of {goal_s:g} s, simulated.",
        f"Each has a cache of {setup.cache_tokens:,} tokens, and its CPU tier "
        f"{max(case.setup.cpu_tier_tokens for case in cases):,}.",
    ]
    if setup.prefill_workers:
        notes.append(f"Prefill workers, besides: {setup.prefill_workers}.")
    lines = [f"{name:<28}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows]
    return "\n".join([*lines, *notes])


def _why_none(goal_s: float, search: Search, max_workers: int) -> str:
    count = max(search.runs)
    reason = "See --max-workers." if count == max_workers else "More do not help: its prompts take that long."
    p95_s = search.runs[count].ttft_p95_s
    return f"No fleet meets {goal_s:g} s. With {_workers(count)} the p95 is {p95_s:.2f} s. {reason}"


def _write_chart(path: Path, goal_s: float, policy: str, cases: list[_Case], searches: list[Search]) -> None:
    panels = [
        Panel(
            f"p95 first token: {case.name}",
            "simulated workers",
            list(search.runs),
            {policy: [run.ttft_p95_s for run in search.runs.values()], "goal": [goal_s] * len(search.runs)},
        )
        for case, search in zip(cases, searches, strict=True)
        if search.runs
    ]
    try:
        path.write_text(draw(panels, columns=2), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}") from None


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"
