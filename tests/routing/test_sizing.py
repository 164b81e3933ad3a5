"""How many workers are wanted, and which is cheapest to lose."""

import pytest

from tests.support.scheduling import Desk, Watched, prompt
from warmroute.routing.capabilities import Capabilities
from warmroute_workers.replay import generated
from warmroute_workers.replay.workload import Conversation, Turn


def wanted_at(simulation, time_s):
    answers = []
    [scheduler] = simulation.router.schedulers
    simulation.clock.at(time_s, lambda _: answers.append(scheduler.wanted_workers(time_s)))
    simulation.run()
    return answers[0], scheduler.wanted_workers(simulation.clock.now + 3600)


@pytest.mark.parametrize("workers", [3, 8])
def test_paused_conversations_need_memory_whatever_the_size_of_the_fleet(workers):
    """Ten conversations of 50,000 tokens fill 2.5 caches, though hardly one runs at a time."""
    traffic = [
        Conversation(0.0, [Turn(((50_000 + turn, stream),), 10, 8.0) for turn in range(25)])
        for stream in range(1, 11)
    ]
    assert wanted_at(Watched(traffic, workers, cache_tokens=200_000, concurrency=10), 150) == (4, 1)


def test_prompts_that_never_return_need_compute_and_no_memory():
    light, heavy = [
        wanted_at(Watched(generated.no_sharing(int(600 * speed), 0), 8, speed=speed), 100)[0]
        for speed in (0.2, 1)
    ]
    assert light == 1
    assert 3 <= heavy <= 4  # 5 prompts a second, of 0.3 s each, and their decoding


def test_a_queue_for_slots_asks_for_workers_at_once_and_ranks_count_as_one():
    desk = Desk(0)
    for rank in range(2):
        desk.scheduler.set_capabilities(desk.add(worker="a", rank=rank), Capabilities(max_sequences=4))
    for _ in range(40):
        desk.submit(prompt(10))
    assert desk.scheduler.wanted_workers(desk.now) == 5


def test_a_cache_in_use_costs_more_to_lose_than_a_stale_one_and_an_empty_one_nothing():
    desk = Desk(3)
    stale, live, _ = (frozenset([target.worker]) for target in desk.targets)
    desk.ask(prompt(100_000), allowed=stale)
    desk.now += 3600
    for turn in range(10):
        desk.ask(prompt((30_000 + 100 * turn, 1)), allowed=live)
        desk.now += 2
    costs_s = [desk.scheduler.loss_cost_s(target.worker, desk.now - 1) for target in desk.targets]
    assert costs_s[1] > 2 * costs_s[0] > costs_s[2] == 0
