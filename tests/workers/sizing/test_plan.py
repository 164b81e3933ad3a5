"""The fit of step times, the doubling of traffic, and the search for a fleet."""

import json
import random
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from warmroute.routing.cache.groups import CacheLayout
from warmroute_workers.__main__ import main
from warmroute_workers.replay.workload import Conversation, Turn, block_keys
from warmroute_workers.sim.engine import Engine
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.step_times import StepTimes
from warmroute_workers.sizing.fit import FITTED, Decode, Prefill, fit, held_out_errors
from warmroute_workers.sizing.growth import doubled
from warmroute_workers.sizing.search import fewest_workers

SLOW = StepTimes(step_s=0.02, early_token_s=4e-5, token_s=1e-4, context_token_s=2e-7, token_pair_s=3e-9)
SMALL = ["agents", "--requests=120", "--concurrency=8", "--block-tokens=2048", "--workers=2"]


def timings_of(times):
    """From the engine itself, so that the fit's own formula is checked too."""

    def steps_s(batch, tokens, output_tokens):
        engine, seconds = Engine(CacheLayout.plain(512), block_count=9999, times=times), []
        for _ in range(batch):
            engine.add(EngineRequest(tokens, output_tokens, []))
        while engine.busy:
            seconds.append(engine.step().duration_s)
        return seconds

    prefills = [Prefill(2**power, 0.004 + sum(steps_s(1, 2**power, 1))) for power in range(5, 17)]
    sizes = [(batch, tokens) for batch in (1, 16, 64) for tokens in (32, 8000 // batch)]
    return prefills + [Decode(batch, tokens + 1, steps_s(batch, tokens, 3)[1]) for batch, tokens in sizes]


@pytest.mark.parametrize("times", [StepTimes(), SLOW])
def test_the_fit_finds_the_times_behind_an_engine(times):
    found = fit(timings_of(times), 8192)
    assert [getattr(found.times, name) for name in FITTED] == pytest.approx(
        [getattr(times, name) for name in FITTED], rel=0.02
    )
    assert found.request_s == pytest.approx(0.004, rel=0.05)


def test_a_timing_that_does_not_fit_shows_in_full_and_hardly_moves_the_fit():
    timings = timings_of(SLOW)
    timings[5] = Prefill(timings[5].tokens, 2 * timings[5].seconds)
    assert held_out_errors(timings, 8192)[5] == pytest.approx(-0.5, abs=0.01)
    assert fit(timings, 8192).times.token_s == pytest.approx(SLOW.token_s, rel=0.03)


def test_twins_share_the_system_prompt_and_nothing_else():
    """The first conversation goes on in the system prompt's own stream, as in a capture."""
    pieces = [((90, 1),), *(((40, 1), (90, stream)) for stream in (2, 3, 4))]
    conversations = [Conversation(at, [Turn(each, 5)]) for at, each in enumerate(pieces)]
    keys = [block_keys(each.turns[0].pieces, 10) for each in doubled(conversations, 0)]
    assert [len(set(column)) for column in zip(*keys, strict=True)] == [1] * 4 + [8] * 5


@pytest.mark.parametrize("seed", range(20))
def test_the_search_ends_between_too_few_and_enough(seed):
    needed, guess = random.Random(seed).randint(1, 100), random.Random(-seed - 99).randint(1, 120)

    def run(workers):
        return SimpleNamespace(ttft_p95_s=min((needed / workers) ** 4, 120))

    search = fewest_workers(run, 1.0, guess=guess, most=100, longest_wait_s=120)
    assert search.workers == needed
    assert needed == 1 or needed - 1 in search.runs


@pytest.mark.parametrize("guess", [22, 27, 40, 50])
def test_a_search_on_a_usual_curve_takes_few_runs(guess):
    def run(workers):
        return SimpleNamespace(ttft_p95_s=(31.5 / workers) ** 4.5)

    search = fewest_workers(run, 1.0, guess=guess, most=100, longest_wait_s=120)
    assert search.workers == 32
    assert len(search.runs) <= 4


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_replay_confirms_the_plan(tmp_path):
    def p95_s(workers):
        return json.loads(invoke("replay", *SMALL, f"--workers={workers}", "--json").stdout)["warmroute"][
            "ttft_p95_s"
        ]

    goal_s = p95_s(2)
    done = invoke("plan", *SMALL, "--ttft-p95-s", goal_s, "--json", "--chart", tmp_path / "plan.svg")
    plan = json.loads(done.stdout)
    assert plan["workers"] == 2
    assert p95_s(1) > goal_s
    assert plan["cases"][2]["runs"][0]["requests"] == 240
    assert "as given, 1 worker: p95" in done.stderr
    assert len(ElementTree.parse(tmp_path / "plan.svg").findall(".//{*}polyline")) == 8


def test_a_goal_that_no_fleet_meets_is_said_so():
    done = invoke("plan", "no-sharing", "--requests=20", "--ttft-p95-s=0.001")
    assert done.exit_code == 1
    assert "none" in done.stdout and "More do not help" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "agents"], "--ttft-p95-s"),
        (["plan", "agents", "--ttft-p95-s=0"], "ttft"),
        (["plan", "agents", "--ttft-p95-s=1", "--policy=all"], "one --policy"),
        (["calibrate", "--worker=gpu1"], "takes a URL"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    done = invoke(*arguments)
    assert done.exit_code == 1
    assert message in done.stderr
