"""The engine model: batching, chunked prefill, eviction order and preemption."""

from random import Random

import pytest

from warmroute.routing.cache.groups import CacheLayout
from warmroute_workers.replay.virtual import Clock, VirtualWorker
from warmroute_workers.sim.block_pool import Cleared, Removed
from warmroute_workers.sim.engine import Engine
from warmroute_workers.sim.engine_request import EngineRequest
from warmroute_workers.sim.layouts import parse_layout
from warmroute_workers.sim.step_times import StepTimes

PLAIN = CacheLayout.plain(4)
LAYOUTS = [
    "full",
    "full,drafter",
    "2xstate,full",
    "state,full,block=8,unit=4",
    "state,full,block=8,unit=4,drafter",
    "window=6,full",
    "window=6@4,full@8",
    "chunked=8,full",
]


def request(prompt_tokens, output_tokens=1, first_hash=0):
    hashes = range(first_hash, first_hash + (prompt_tokens + output_tokens) // 4)
    return EngineRequest(prompt_tokens, output_tokens, hashes)


def run(engine, *requests):
    for each in requests:
        engine.add(each)
    steps = []
    while engine.busy:
        steps.append(engine.step())
    return steps


def test_a_long_prompt_is_chunked_while_others_decode():
    engine = Engine(PLAIN, block_count=100, max_step_tokens=10)
    short, long = request(4, 10), request(33, 1, first_hash=100)
    steps = run(engine, short, long)
    assert [step.started for step in steps[:4]] == [[short], [], [], [long]]
    assert (len(steps), steps[-1].finished) == (10, [short])


def test_the_last_token_of_a_prompt_is_always_computed():
    engine, again, longer = Engine(PLAIN, block_count=100), request(16), request(17)
    for each in request(16), again, longer:
        run(engine, each)
    assert (again.cached_tokens, longer.cached_tokens) == (12, 16)


def test_blocks_are_evicted_by_last_use_and_tail_first():
    engine = Engine(PLAIN, block_count=9)
    for each in request(12), request(12, first_hash=10), request(13):
        run(engine, each)
    [step] = run(engine, request(28, first_hash=20))
    assert [event.hashes for event in step.events if isinstance(event, Removed)] == [[12, 11, 10, 2, 1]]


def test_a_prompt_waits_until_all_of_it_fits():
    engine, first, second = Engine(PLAIN, block_count=11), request(24, 3), request(24, 1, 100)
    steps = run(engine, first, second)
    assert [step.started for step in steps] == [[first], [], [], [second]]


def test_the_newest_request_is_preempted_and_starts_only_once():
    engine, old, new = Engine(PLAIN, block_count=9), request(12, 12), request(12, 12, 100)
    steps = run(engine, old, new)
    assert engine.preemptions == 1
    assert [each for step in steps for each in step.started] == [old, new]
    assert [each for step in steps for each in step.finished] == [old, new]
    assert engine.kv_usage == 0


def test_an_abort_frees_the_blocks_and_a_reset_waits_for_it():
    engine, running = Engine(PLAIN, block_count=9), request(12, 12)
    engine.add(running)
    engine.step()
    assert not engine.reset_cache()
    engine.abort(running)
    assert engine.reset_cache()
    assert (engine.busy, engine.pool.take_events()) == (False, [Cleared()])


@pytest.mark.parametrize("sizes", [(0, 1), (1, 0), (30, 3)])
def test_an_impossible_request_is_refused(sizes):
    with pytest.raises(ValueError, match="A request"):
        Engine(PLAIN, block_count=9).add(request(*sizes))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_skipping_through_decode_steps_changes_no_time(seed, layout):
    class Plodding(Engine):
        def quiet_steps(self):
            return 0

    def finish_times(kind):
        chance, clock, times = Random(seed), Clock(), {}

        def on_step(_, step):
            times.update((each.owner, clock.now) for each in step.finished)

        engine = kind(parse_layout(layout, 4), block_count=400, max_step_tokens=64)
        worker = VirtualWorker(0, engine, clock, on_step)
        for number in range(30):
            each = request(chance.randint(1, 100), chance.randint(1, 60), 1000 * number)
            each.owner = number
            clock.at(chance.uniform(0, 3), worker.add, each)
        clock.run()
        return times

    assert finish_times(Engine) == pytest.approx(finish_times(Plodding))


@pytest.mark.parametrize(("prompt_tokens", "tokens_per_s"), [(8192, 36_000), (120_000, 13_000)])
def test_default_prefill_speeds_are_those_of_the_calibration(prompt_tokens, tokens_per_s):
    engine = Engine(CacheLayout.plain(512), block_count=900, times=StepTimes())
    steps = run(engine, EngineRequest(prompt_tokens, 1, []))
    assert prompt_tokens / sum(step.duration_s for step in steps) == pytest.approx(tokens_per_s, rel=0.05)


def run_in_time(engines, *arrivals):
    """Each arrival is a time, a worker's number, a request and a function that gives options for `add`."""
    clock, first_tokens = Clock(), {}

    def on_step(_, step):
        first_tokens.update(dict.fromkeys(step.started, clock.now))

    workers = [VirtualWorker(number, engine, clock, on_step) for number, engine in enumerate(engines)]
    for time, number, each, *options in arrivals:
        keywords = options[0](workers) if options else {}
        clock.at(time, lambda each, add=workers[number].add, keywords=keywords: add(each, **keywords), each)
    clock.run()
    return first_tokens


@pytest.mark.parametrize(("policy", "order"), [(True, [2, 0, 1]), (False, [0, 1, 2])])
def test_priority_orders_the_line_only_under_its_policy(policy, order):
    engine = Engine(PLAIN, block_count=99, max_running=1, priority_policy=policy)
    requests = [request(8, 2, 100 * number) for number in range(3)]
    requests[2].priority = -1
    started = [each for step in run(engine, *requests) for each in step.started]
    assert started == [requests[number] for number in order]


def test_the_lowest_priority_is_preempted_however_old():
    engine = Engine(PLAIN, block_count=9, priority_policy=True)
    old, new = request(12, 12), request(12, 12, 100)
    old.priority = 1
    engine.add(old)
    engine.step()
    assert [each for step in run(engine, new) for each in step.finished] == [new, old]


def test_a_tier_hit_is_loaded_while_others_pass_and_can_cover_the_whole_prompt():
    engine = Engine(PLAIN, block_count=12, tier_blocks=30, times=StepTimes(tier_token_s=0.1))
    again, twin, other = request(16), request(17), request(4, 1, 500)
    evicting = request(40, 1, 100)
    times = run_in_time(
        [engine], (0, 0, request(16)), (1, 0, evicting), *[(2, 0, r) for r in (again, twin, other)]
    )
    assert (again.cached_tokens, twin.cached_tokens, twin.loaded_tokens) == (16, 16, 0)
    assert times[other] < 2.1 < times[again] == pytest.approx(2 + 0.1 * again.loaded_tokens, abs=0.05)
    assert engine.kv_usage == engine.loading_count == 0


def test_the_tier_takes_prompts_only_and_evicts_tails_first():
    engine = Engine(PLAIN, block_count=99, tier_blocks=5)
    run(engine, request(13, 20))
    run(engine, request(13, 20, 100))
    assert [engine.tier.count([block]) == 1 for block in (0, 1, 2, 100, 102, 103)] == [
        True,
        True,
        False,
        True,
        True,
        False,
    ]


def test_children_of_one_parent_pull_it_once():
    times = StepTimes(peer_token_s=0.1)
    engines = [Engine(PLAIN, block_count=99, tier_blocks=30, times=times) for _ in range(2)]
    children = [request(22), request(23)]
    pulls = [(1, 1, child, lambda workers: {"pull_from": workers[0]}) for child in children]
    first_tokens = run_in_time(engines, (0, 0, request(17)), *pulls)
    assert [(child.cached_tokens, child.pulled_tokens) for child in children] == [(16, 16), (20, 0)]
    assert first_tokens[children[1]] == pytest.approx(2.6, abs=0.05)


def test_a_prefill_leg_holds_its_blocks_until_the_decoder_has_copied_them():
    engines = [Engine(PLAIN, block_count=9, times=StepTimes(peer_token_s=0.1)) for _ in range(2)]
    prefill, decode, crowded_out = request(22), request(22, 5), request(22, 1, 100)
    prefill.keeps_blocks = True
    second_leg = (1, 1, decode, lambda workers: {"hand_over": (workers[0], prefill)})
    first_tokens = run_in_time(engines, (0, 0, prefill), (0.5, 0, crowded_out), second_leg)
    assert [first_tokens[decode], first_tokens[crowded_out]] == pytest.approx([3.2, 3.2], abs=0.05)
    assert [engine.kv_usage for engine in engines] == [0, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_loads_priorities_and_aborts_ends_with_every_block_free(seed, layout):
    chance = Random(seed)
    engine = Engine(
        parse_layout(layout, 4), block_count=30, max_step_tokens=16, priority_policy=True, tier_blocks=50
    )
    unfinished, load = [], None
    for turn in range(5000):
        if turn < 300 and chance.random() < 0.2:
            each = request(chance.randint(1, 50), chance.randint(1, 30), 100 * chance.randrange(6))
            each.priority, each.handed_over = chance.randrange(3), chance.random() < 0.2
            engine.add(each)
            unfinished.append(each)
        if unfinished and chance.random() < 0.03:
            engine.abort(unfinished.pop(chance.randrange(len(unfinished))))
        if load and chance.random() < 0.3:
            engine.finish_load(load)
        step = engine.step()
        load = step.load or load
        for each in step.finished:
            unfinished.remove(each)
        if turn > 300 and not unfinished:
            break
    assert (unfinished, engine.kv_usage, engine.loading_count, engine.busy) == ([], 0, 0, False)
