"""The `warmroute replay` command."""

import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from tests.support.cluster import Cluster, free_port
from tests.support.models import tiny_model
from tests.workers.replay.test_traces import mooncake, turn, weka
from warmroute.errors import SetupError
from warmroute_workers.cli.replay import command
from warmroute_workers.replay.simulation import POLICIES, Setup, Simulation
from warmroute_workers.replay.workload import Conversation, Turn
from warmroute_workers.sim.step_times import StepTimes

SMALL = "shared-prefix", "--requests=100"


def replay(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def results(*arguments):
    outcome = replay(*arguments, "--json")
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tiny_model(tmp_path_factory.mktemp("model"))) as cluster:
        yield cluster


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(weka(*(turn(2, think_time=0.0) for _ in range(4))))
    return path


def test_json_has_every_policy_and_is_the_same_each_time():
    figures = results(*SMALL, "--workers", 2, "--policy", "all")
    assert list(figures) == list(POLICIES)
    for each in figures.values():
        assert 0 < each["hit_rate"] < 1
        assert 0 < each["ttft_mean_s"] < min(each["ttft_p99_s"], each["e2e_mean_s"])
        assert (each["requests"], each["simulated"]) == (100, True)
    assert results(*SMALL, "--workers", 2) == {"warmroute": figures["warmroute"]}


def test_the_table_has_a_row_for_each_policy_asked_for():
    lines = replay(*SMALL, "--policy", "lmetric, warmroute").stdout.splitlines()
    assert [line.split()[0] for line in lines[:-1]] == ["policy", "lmetric", "warmroute"]
    assert lines[-1] == "100 requests, simulated."


def test_speed_raises_latency_and_workers_lower_it():
    base, fast, wide = [
        results(*SMALL, *flags)["warmroute"] for flags in ([], ["--speed=4"], ["--speed=4", "--workers=16"])
    ]
    assert fast["duration_s"] < base["duration_s"]
    assert fast["e2e_mean_s"] > 1.5 * max(base["e2e_mean_s"], wide["e2e_mean_s"])


def test_a_cpu_tier_keeps_what_the_gpu_cannot_for_every_policy():
    flags = "agents", "--requests=150", "--workers=1", "--cache-tokens=100000", "--policy=warmroute,llmd_gate"
    plain, tiered = results(*flags), results(*flags, "--cpu-tier-tokens=1000000")
    for policy in plain:
        assert tiered[policy]["hit_rate"] > max(plain[policy]["hit_rate"], 0.9)
        assert tiered[policy]["ttft_p99_s"] <= tiered[policy]["ttft_max_s"] < plain[policy]["ttft_max_s"]


def test_pulls_halve_the_wait_of_subagents_unless_the_network_is_slow():
    flags = "fan-out", "--requests=170", "--cpu-tier-tokens=934000"
    without, fast, slow = [
        results(*flags, *more)["warmroute"] for more in ([], ["--peer-gbps=20"], ["--peer-gbps=0.5"])
    ]
    assert fast["ttft_p90_s"] < without["ttft_p90_s"] / 2
    assert without["pulls"] == 0 < slow["pulls"] < fast["pulls"] / 2


def test_auto_splits_some_prompts_and_is_as_fast_as_the_better_of_always_and_never():
    flags = "no-sharing", "--requests=200", "--workers=3", "--prefill-workers=1"
    auto, always, never = [
        results(*flags, f"--prefill-split={mode}")["warmroute"] for mode in ("auto", "always", "never")
    ]
    assert never["splits"] == 0 < auto["splits"] < always["splits"] == 200
    assert auto["e2e_mean_s"] < min(always["e2e_mean_s"], never["e2e_mean_s"])
    assert always["token_gap_p99_s"] < never["token_gap_p99_s"] / 5


def test_step_times_set_the_speed_of_the_workers(trace):
    figures = results(trace, "--step-times", '{"step_s": 1}')["warmroute"]
    assert figures["e2e_mean_s"] == pytest.approx(5, rel=0.01)


def test_a_gap_of_years_in_a_trace_is_skipped(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(f"{mooncake(0)}\n{mooncake(10**12)}")
    assert results(path)["warmroute"]["hit_rate"] == 1024 / 3000


def test_requests_beyond_the_context_are_left_out_with_a_notice():
    outcome = replay(*SMALL, "--context-tokens=18000", "--json")
    left_out = 100 - json.loads(outcome.stdout)["warmroute"]["requests"]
    assert outcome.stderr == f"Left out {left_out} requests of more than 18000 tokens.\n"


def test_the_chart_has_a_line_for_each_policy_and_figure(tmp_path):
    replay("hot-prefix", "--requests=40", "--policy=warmroute,sglang", "--chart", tmp_path / "chart.svg")
    lines = ElementTree.parse(tmp_path / "chart.svg").findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [5] * 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.jsonl"], "neither a file nor one of the workloads"),
        ([*SMALL, "--policy=best"], "no policy 'best'"),
        ([*SMALL, "--workers=0"], "workers"),
        ([*SMALL, "--speed=0"], "speed"),
        ([*SMALL, "--peer-gbps=0"], "peer.gbps"),
        ([*SMALL, "--cpu-tier-tokens=5"], "at least one block"),
        ([*SMALL, "--context-tokens=10"], "Every request is longer"),
        ([*SMALL, '--step-times={"step": 1}'], "Its keys are step_s"),
        ([*SMALL, "--url=http://127.0.0.1:1", "--policy=all"], "does its own routing"),
    ],
)
def test_bad_arguments_are_refused_with_the_reason(arguments, message):
    with pytest.raises(SetupError, match=message):
        replay(*arguments)


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_a_live_replay_measures_the_endpoint(cluster, trace, route):
    worker = cluster.add_worker()
    figures = results(trace, "--url", worker.url, "--route", route)["live"]
    assert (figures["requests"], figures["failures"], figures["simulated"]) == (4, 0, False)
    assert 0.55 < figures["hit_rate"] < 0.75
    assert worker.request_count() == 4


def test_a_rule_chooses_among_several_urls(cluster, trace):
    workers = cluster.add_workers(2)
    results(trace, *(f"--url={worker.url}" for worker in workers), "--policy=round_robin")
    assert [worker.request_count() for worker in workers] == [2, 2]


def test_an_endpoint_that_answers_nothing_is_reported(cluster, trace):
    with pytest.raises(SetupError, match="Cannot read a model's name"):
        replay(trace, f"--url=http://127.0.0.1:{free_port()}")
    with pytest.raises(SetupError, match=r"No request was answered.*HTTP 404"):
        replay(trace, "--url", cluster.add_worker().url, "--served-model-name=other")


def test_a_rival_gets_pulls_too():
    def run(peer_pull):
        setup = Setup(workers=[StepTimes()] * 2, cpu_tier_tokens=500_000, peer_pull=peer_pull)
        turns = [Turn(((tokens, 1),), 1, 1.0) for tokens in (51_200, 52_000)]
        return Simulation([Conversation(0, turns)], setup, "round_robin").run()

    alone, pulling = run(False), run(True)
    assert (alone.pulls, alone.hit_rate) == (0, 0)
    assert (pulling.pulls, pulling.hit_rate) == (1, 51_200 / 103_200)
    assert pulling.prefill_s == pytest.approx(alone.prefill_s / 2, rel=0.03)


@pytest.mark.parametrize("layout", ["full", "qwen"])
def test_a_cap_on_long_prefills_lets_a_short_prompt_pass(layout):
    def short_prompt_s(threshold):
        setup = Setup(workers=[StepTimes()], cache_layout=layout, long_prefill_token_threshold=threshold)
        traffic = [Conversation(0, [Turn(((tokens, tokens),), 1)]) for tokens in (60_000, 400)]
        simulation = Simulation(traffic, setup, "round_robin")
        assert simulation.run().requests == 2
        return min(each.ttft_s for each in simulation.timings)

    assert 4 * short_prompt_s(512) < short_prompt_s(0)
