"""Work done ahead, in the scheduler and in replay."""

import pytest

from tests.support.scheduling import Desk, Watched, prompt
from warmroute.routing.capabilities import Capabilities
from warmroute_workers.replay.thoughts import drop_thoughts
from warmroute_workers.replay.workload import Conversation, Turn

START, LOOP, REWRITTEN = (6400, 1), (32_000, 2), (32_001, 3)
REWRITTEN_TOKENS = 25_600
HYBRID = "3xstate,full,block=1088,unit=64"


def foreseen(**options):
    """A tool loop has ended, and its rewritten form is foreseen."""
    desk = Desk(options.pop("workers", 1), **options)
    target = desk.ask(prompt(START, LOOP))
    assert desk.scheduler.ahead.wants_forecast("agents")
    desk.scheduler.ahead.foresee("agents", prompt(START, REWRITTEN), target, None, desk.now)
    return desk, target


def work(desk, most=100):
    """Answers pieces until none is left. Returns the tokens that each computed."""
    sizes = []
    while len(sizes) < most and (pieces := desk.scheduler.next_pieces(desk.now)):
        [piece] = pieces
        assert not desk.scheduler.next_pieces(desk.now)
        desk.scheduler.ahead.end_piece(piece, desk.now, ran=True, cached_tokens=piece.claim.hit.tokens)
        sizes.append(piece.prefix.token_count - 1 - piece.claim.hit.tokens)
    return sizes


def counts(desk):
    return desk.scheduler.ahead.tokens["used"], desk.scheduler.ahead.tokens["wasted"]


@pytest.mark.parametrize("workers", [1, 16])
def test_the_real_turn_finds_what_small_pieces_computed(workers):
    desk, target = foreseen(workers=workers)
    sizes = work(desk)
    assert sum(sizes) == REWRITTEN_TOKENS
    assert max(sizes) < 4096
    assert sizes[-2] < sizes[0]  # a token costs more further in
    lease = desk.submit(prompt(START, REWRITTEN, 32_100))
    assert (lease.target, lease.predicted_cached_tokens) == (target, 32_000)
    desk.finish(lease, cached_tokens=32_000)
    assert counts(desk) == (lease.ahead_tokens, 0) == (REWRITTEN_TOKENS, 0)


def test_the_real_turn_ends_it():
    desk, _ = foreseen()
    [size] = work(desk, most=1)
    desk.ask(prompt(START, REWRITTEN, 32_100))
    assert (work(desk), counts(desk)) == ([], (size, 0))


def test_what_the_real_turn_misses_or_never_asks_for_is_wasted():
    desk, _ = foreseen()
    work(desk)
    desk.finish(desk.submit(prompt(START, REWRITTEN, 32_100)), cached_tokens=16_000)
    assert counts(desk) == (9600, 16_000)
    desk, _ = foreseen()
    work(desk)
    desk.now += 3601
    desk.ask(prompt(100))
    assert counts(desk) == (0, REWRITTEN_TOKENS)


def test_tokens_are_used_once_though_two_forecasts_had_them():
    desk, target = foreseen()
    work(desk)
    second = (20_000, 3), (40_001, 4)
    desk.scheduler.ahead.foresee("agents", prompt(START, *second), target, None, desk.now)
    work(desk)
    desk.finish(desk.submit(prompt(START, *second, 40_100)), cached_tokens=40_000)
    assert counts(desk) == (40_000 - 6400, 32_000 - 19_968)


def test_it_waits_for_clients_and_none_waits_for_it():
    desk, target = foreseen()
    desk.scheduler.set_capabilities(target, Capabilities(max_sequences=2))
    [piece] = desk.scheduler.next_pieces(desk.now)
    desk.scheduler.report_load(target, desk.now, running=1, waiting=0, kv_usage=0.02)
    assert (target.foreign_requests, target.foreign_tokens) == (0, 0)
    lease = desk.submit(prompt(9000))
    assert lease.costs[0].wait_s == 0
    desk.scheduler.ahead.end_piece(piece, desk.now, ran=True)
    assert not work(desk)  # a prompt is being computed
    desk.scheduler.first_token(lease, desk.now)
    assert not work(desk)  # it would take the last slot
    desk.scheduler.release(lease, desk.now, ran=True)
    assert work(desk)


def test_on_a_fleet_that_is_busy_with_prompts_it_stalls_no_reply():
    desk, _ = foreseen()
    for _ in range(3):
        desk.ask(prompt(80_000))
    lease = desk.submit(prompt(100))
    desk.scheduler.first_token(lease, desk.now)
    assert not work(desk)
    desk.scheduler.release(lease, desk.now, ran=True)
    assert work(desk)


def test_it_is_given_up_when_memory_is_short():
    desk, _ = foreseen(cache_tokens=44_000)
    lease = desk.submit(prompt(9000))
    desk.scheduler.first_token(lease, desk.now)
    assert not work(desk)
    assert not desk.scheduler.ahead.has_work


@pytest.mark.parametrize(("ran", "cached_tokens"), [(False, None), (True, 0)])
def test_it_is_given_up_if_a_piece_fails_or_the_worker_has_lost_its_start(ran, cached_tokens):
    desk, _ = foreseen()
    [piece] = desk.scheduler.next_pieces(desk.now)
    desk.scheduler.ahead.end_piece(piece, desk.now, ran=ran, cached_tokens=cached_tokens)
    assert not work(desk)


def test_it_is_given_up_with_its_target():
    desk, target = foreseen()
    desk.scheduler.remove_target(target)
    assert not work(desk)
    assert not desk.scheduler.ahead.has_work


def test_it_backs_off_for_one_kind_of_client_and_keeps_trying():
    ahead = Desk(1).scheduler.ahead
    assert sum(ahead.wants_forecast("batch") for _ in range(1000)) == 16 + 984 // 33
    assert ahead.wants_forecast("agents")


def loops(count, steps, pause_s=30.0, stream=7):
    turns = []
    for number in range(count * steps):
        tokens, reason = 20_000 + 1500 * number, "tool_calls" if (number + 1) % steps else "stop"
        pause = 0.5 if number % steps else pause_s
        turns.append(Turn(((tokens, stream),), 100, pause, reason, echoed=((tokens + 100, stream),)))
    return drop_thoughts([Conversation(0.0, turns)])


def test_replay_shows_the_gain_and_gives_the_hit_rate_no_credit():
    ahead, plain = (Watched(loops(20, 3), 2, prefill_ahead=is_on) for is_on in (True, False))
    assert ahead.run().hit_rate == pytest.approx(plain.run().hit_rate, abs=0.002)
    for turn in range(3, 60, 3):  # more turns than the first credit covers
        assert ahead.timings[turn].ttft_s < 0.45 * plain.timings[turn].ttft_s


def test_a_checkpoint_outlasts_the_loop_that_a_user_turn_will_part_from():
    def hit_tokens(prefill_ahead):
        # Other prompts keep the cache full, so that the states which the loop has left behind are evicted.
        others = [Conversation(1.0 * number, [Turn(((4000, 100 + number),), 1)]) for number in range(100)]
        late = [Conversation(40.0, each.turns) for each in loops(2, 8, pause_s=10.0)]
        fields = {"cache_layout": "qwen", "cache_tokens": 300_000, "prefill_ahead": prefill_ahead}
        simulation = Watched([*others, *late], 1, **fields)
        simulation.run()
        [user_turn] = [each for each in simulation.timings if each.prompt_tokens == 32_000]
        return user_turn.cached_tokens

    assert hit_tokens(False) == 0
    assert hit_tokens(True) > 19_000


@pytest.mark.parametrize("layout", [HYBRID, "qwen", "gpt-oss"])
def test_a_new_prefix_that_waiting_requests_share_is_computed_once(layout):
    def prefill_s(cache_layout, prefill_ahead=True):
        turns = [Turn(((9000, 1),), 1)] + [Turn(((22_500, 2), (23_500, own)), 1) for own in range(3, 7)]
        burst = [Conversation(0.0, [turn]) for turn in turns]
        return Watched(burst, 1, cache_layout=cache_layout, prefill_ahead=prefill_ahead).run().prefill_s

    assert prefill_s(layout) < 1.15 * prefill_s("full") < 0.75 * prefill_s(layout, prefill_ahead=False)
