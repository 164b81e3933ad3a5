"""The engine model: batching, chunked prefill, eviction order and preemption."""

from random import Random

import pytest

from warmroute_workers.replay.virtual import Clock, VirtualWorker
from warmroute_workers.sim.block_pool import Cleared, Removed
from warmroute_workers.sim.engine import Engine, EngineRequest
from warmroute_workers.sim.step_times import StepTimes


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
    engine = Engine(block_tokens=4, block_count=100, max_step_tokens=10)
    short, long = request(4, 10), request(33, 1, first_hash=100)
    steps = run(engine, short, long)
    assert [step.started for step in steps[:4]] == [[short], [], [], [long]]
    assert (len(steps), steps[-1].finished) == (10, [short])


def test_the_last_token_of_a_prompt_is_always_computed():
    engine, again, longer = Engine(block_tokens=4, block_count=100), request(16), request(17)
    for each in request(16), again, longer:
        run(engine, each)
    assert (again.cached_tokens, longer.cached_tokens) == (12, 16)


def test_blocks_are_evicted_by_last_use_and_tail_first():
    engine = Engine(block_tokens=4, block_count=9)
    for each in request(12), request(12, first_hash=10), request(13):
        run(engine, each)
    [step] = run(engine, request(28, first_hash=20))
    assert [event.hashes for event in step.events if isinstance(event, Removed)] == [[12, 11, 10, 2, 1]]


def test_a_prompt_waits_until_all_of_it_fits():
    engine, first, second = Engine(block_tokens=4, block_count=11), request(24, 3), request(24, 1, 100)
    steps = run(engine, first, second)
    assert [step.started for step in steps] == [[first], [], [], [second]]


def test_the_newest_request_is_preempted_and_starts_only_once():
    engine, old, new = Engine(block_tokens=4, block_count=9), request(12, 12), request(12, 12, 100)
    steps = run(engine, old, new)
    assert engine.preemptions == 1
    assert [each for step in steps for each in step.started] == [old, new]
    assert [each for step in steps for each in step.finished] == [old, new]
    assert engine.kv_usage == 0


def test_an_abort_frees_the_blocks_and_a_reset_waits_for_it():
    engine, running = Engine(block_tokens=4, block_count=9), request(12, 12)
    engine.add(running)
    engine.step()
    assert not engine.reset_cache()
    engine.abort(running)
    assert engine.reset_cache()
    assert (engine.busy, engine.pool.take_events()) == (False, [Cleared()])


@pytest.mark.parametrize("sizes", [(0, 1), (1, 0), (30, 3)])
def test_an_impossible_request_is_refused(sizes):
    with pytest.raises(ValueError, match="A request"):
        Engine(block_tokens=4, block_count=9).add(request(*sizes))


@pytest.mark.parametrize("seed", range(5))
def test_skipping_through_decode_steps_changes_no_time(seed):
    class Plodding(Engine):
        def quiet_steps(self):
            return 0

    def finish_times(kind):
        chance, clock, times = Random(seed), Clock(), {}

        def on_step(_, step):
            times.update((each.owner, clock.now) for each in step.finished)

        worker = VirtualWorker(0, kind(block_tokens=4, block_count=400, max_step_tokens=64), clock, on_step)
        for number in range(30):
            each = request(chance.randint(1, 100), chance.randint(1, 60), 1000 * number)
            each.owner = number
            clock.at(chance.uniform(0, 3), worker.add, each)
        clock.run()
        return times

    assert finish_times(Engine) == pytest.approx(finish_times(Plodding))


@pytest.mark.parametrize(("prompt_tokens", "tokens_per_s"), [(8192, 42_000), (120_000, 15_000)])
def test_default_prefill_speeds_are_those_of_the_calibration(prompt_tokens, tokens_per_s):
    engine = Engine(block_tokens=512, block_count=900, times=StepTimes())
    steps = run(engine, EngineRequest(prompt_tokens, 1, []))
    assert prompt_tokens / sum(step.duration_s for step in steps) == pytest.approx(tokens_per_s, rel=0.05)
