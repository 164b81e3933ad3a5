"""Replay of models with several cache groups."""

import itertools

import pytest
from msgspec.structs import replace

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.workers.replay.test_replay import replay, results
from tests.workers.sim.test_cache_groups import agent_traffic
from warmroute.errors import SetupError
from warmroute_workers.cli.replay import build_setup, load_settings, load_traffic
from warmroute_workers.replay import generated
from warmroute_workers.replay.simulation import Setup, Simulation
from warmroute_workers.replay.workload import Conversation, reshape
from warmroute_workers.sim.step_times import StepTimes

LAYOUTS = ["qwen", "kimi-k3", "qwen,unit=64,drafter", "gpt-oss", "llama4", "window=256@64,full@256"]


@pytest.mark.parametrize("tier_tokens", [0, 600_000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_scheduler_knows_each_hit_of_sequential_requests(layout, tier_tokens):
    """Conversations take turns on one worker, whose cache is too small for them."""
    agents = reshape(generated.GENERATORS["agents"](150, 0), context_tokens=50_000, max_pause_s=1.0)[0]
    turns = [turn for row in itertools.zip_longest(*(each.turns for each in agents)) for turn in row if turn]
    traffic = [Conversation(0.0, [replace(turn, pause_s=1.0, subagents=()) for turn in turns])]
    setup = Setup(
        workers=[StepTimes()], cache_layout=layout, cache_tokens=300_000, cpu_tier_tokens=tier_tokens
    )
    simulation, expected = Simulation(traffic, setup, "warmroute"), []
    [target], submit = simulation.router.schedulers[0].targets, simulation.router.submit

    def predict_and_submit(flight):
        expected.append(target.index.hit(flight.prefix).tokens)
        submit(flight)

    simulation.router.submit = predict_and_submit
    simulation.run()
    assert expected == [timing.cached_tokens for timing in simulation.timings]
    assert sum(map(bool, expected)) > len(expected) / 2


def test_every_policy_runs_and_checkpoints_cost_hits():
    flags = "agents", "--requests=150", "--workers=2", "--cache-tokens=200000", "--cpu-tier-tokens=200000"
    plain, hybrid = (
        results(*flags, "--policy=all", f"--cache-layout={text}") for text in ("full", "kimi-k3")
    )
    assert all(0 < hybrid[name]["hit_rate"] < 1 for name in plain)
    assert hybrid["warmroute"]["hit_rate"] < plain["warmroute"]["hit_rate"]


@pytest.mark.parametrize("layout", ["qwen", "kimi-k3", "gpt-oss"])
@pytest.mark.parametrize("move", ["pulls", "splits"])
def test_kv_moves_between_workers(layout, move):
    flags = {
        "pulls": ["--peer-gbps=100", "--speed=4"],
        "splits": ["--prefill-workers=1", "--prefill-split=always"],
    }
    figures = results("agents", "--requests=200", f"--cache-layout={layout}", *flags[move])["warmroute"]
    assert figures[move] > 0
    assert figures["failures"] == 0


@pytest.mark.parametrize(
    ("layout", "block_count"), [("3xstate,full,block=64,unit=16", 100), ("3xwindow=64,full,block=32", 300)]
)
def test_a_capture_replays_the_hits_that_its_worker_had(tmp_path, layout, block_count):
    """The router learns the layout from events, and `replay` is told nothing."""
    path, cached = tmp_path / "traffic.jsonl", []
    prompts = {len(prompt): prompt for prompt, _ in agent_traffic(0, 64, 80)}  # known again by their lengths
    with Cluster(tiny_model(tmp_path / "model")) as cluster:
        worker = cluster.add_worker(cache_layout=layout, block_count=block_count)
        router = cluster.add_router("--capture", str(path))
        # A request that is captured before the first events is hashed in whole blocks, not in match units.
        assert worker.post("/v1/completions", {"prompt": [7] * 150, "max_tokens": 1}).status == 200
        router.process.wait_until(lambda: router.workers()[worker.url]["ranks"][0]["indexed_blocks"] > 3, 10)
        assert worker.post("/reset_prefix_cache").json() == {"success": True}
        for prompt in prompts.values():
            usage = router.post("/v1/completions", {"prompt": prompt, "max_tokens": 1}).json()["usage"]
            cached.append(usage["prompt_tokens_details"]["cached_tokens"])
        router.process.wait_until(lambda: path.read_text().count('"kind":"request"') == len(prompts), 10)
    settings = load_settings(str(path), {})
    turns = {turn.prompt_tokens: turn for each in load_traffic(str(path), settings) for turn in each.turns}
    in_order = [Conversation(10.0 * number, [turns[length]]) for number, length in enumerate(prompts)]
    simulation = Simulation(in_order, build_setup(settings), "warmroute")
    simulation.run()
    assert [timing.cached_tokens for timing in simulation.timings] == cached
    assert sum(map(bool, cached)) > 20


def test_an_unknown_layout_names_the_known_ones():
    with pytest.raises(SetupError, match="kimi-k3"):
        replay("agents", "--cache-layout=k3")
