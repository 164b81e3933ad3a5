"""Plans: a pull from a peer, and a prompt that another worker computes."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.routing.test_scheduler_properties import assert_at_rest
from tests.support.scheduling import Desk, prompt
from warmroute.errors import RequestError
from warmroute.routing.capabilities import Capabilities

PULLS = Capabilities(peer_pull=True)
NEXT_TURN = (64_500, 1)


def offload(target, prefix):
    keys = prefix.keys(target.index.block_tokens)
    target.index.store_in_tier(keys, keys)


def drained(tier_tokens=64_000):
    """A conversation whose home is draining, and one other worker."""
    desk = Desk(2)
    for target in desk.targets:
        desk.scheduler.set_capabilities(target, PULLS)
    home = desk.ask(prompt((64_000, 1)))
    offload(home, prompt((tier_tokens, 1)))
    desk.scheduler.set_available(home, False)
    desk.scheduler.set_draining(home, True)
    return desk, home


def apart(decoders=2, **options):
    desk = Desk(decoders + 1, **options)
    for target in desk.targets:
        desk.scheduler.set_capabilities(
            target, Capabilities(role="prefill" if target is desk.targets[-1] else "decode")
        )
    return desk, desk.targets[-1]


def test_a_draining_worker_hands_a_conversation_over():
    desk, home = drained()
    lease = desk.submit(prompt(NEXT_TURN))
    assert (lease.plan.source, lease.plan.prefill, lease.predicted_cached_tokens) == (home, None, 64_000)
    assert home.lent == 1
    desk.scheduler.first_token(lease, desk.now + 0.5)
    assert home.lent == 0


def test_only_what_the_cpu_tier_holds_is_pulled():
    desk, _ = drained(tier_tokens=32_000)
    assert desk.submit(prompt(NEXT_TURN)).predicted_cached_tokens == 32_000


@pytest.mark.parametrize(
    "spoil",
    [
        lambda scheduler, home: scheduler.set_doubted(home, True),
        lambda scheduler, home: scheduler.set_draining(home, False),
        lambda scheduler, home: scheduler.remove_target(home),
        lambda scheduler, home: scheduler.set_capabilities(home, Capabilities()),
        lambda scheduler, home: scheduler.set_capabilities(home, replace(PULLS, kv_format="fp8")),
    ],
)
def test_a_source_in_doubt_or_of_another_kind_is_never_named(spoil):
    desk, home = drained()
    spoil(desk.scheduler, home)
    lease = desk.submit(prompt(NEXT_TURN))
    assert (lease.plan, lease.predicted_cached_tokens) == (None, 0)


@pytest.mark.parametrize("fields", [{"may_move": False}, {"choice_count": 2}, {"excluded": {"dead"}}, {}])
def test_some_jobs_never_move(fields):
    prefix = prompt(NEXT_TURN)
    if not fields:
        prefix = SimpleNamespace(token_count=prefix.token_count, keys=prefix.keys, exact=False)
    for desk, _ in drained(), apart(prefill_split="always"):
        assert desk.submit(prefix, **fields).plan is None


def test_a_source_must_have_the_adapter():
    for desk, source in drained(), apart(prefill_split="always"):
        others = frozenset(target.worker for target in desk.targets if target is not source)
        assert desk.submit(prompt(NEXT_TURN), allowed=others).plan is None


def test_a_conversation_stays_at_an_idle_home_and_is_pulled_from_a_swamped_one():
    desk, home = drained()
    desk.scheduler.set_draining(home, False)
    desk.scheduler.set_available(home, True)
    assert desk.ask(prompt(NEXT_TURN)) is home
    desk.submit(prompt(60_000), allowed=frozenset([home.worker]))
    assert desk.submit(prompt((65_000, 1))).plan.source is home


def test_a_conversation_waits_for_its_home_rather_than_being_pulled_to_a_full_worker():
    desk, home = drained()
    for _ in range(8):
        desk.scheduler.first_token(desk.submit(prompt(100)), desk.now + 0.01)
    desk.scheduler.set_draining(home, False)
    desk.scheduler.set_available(home, True)
    ahead = desk.submit(prompt(60_000), allowed=frozenset([home.worker]))
    assert desk.submit(prompt(NEXT_TURN)) is None
    desk.finish(ahead)
    [(_, lease)] = desk.scheduler.poll(desk.now)
    assert (lease.target, lease.plan) == (home, None)


def test_a_sibling_waits_for_the_pull_that_it_counts_on():
    desk, _ = drained()
    first = desk.submit(prompt((64_000, 1), 64_100))
    assert desk.submit(prompt((64_000, 1), 64_100)) is None
    desk.scheduler.first_token(first, desk.now)
    [(_, second)] = desk.scheduler.poll(desk.now)
    assert (second.plan, second.predicted_cached_tokens) == (None, 64_000)


@pytest.mark.parametrize(
    ("took_s", "cached_tokens", "trusted"), [(0.5, 64_000, True), (0.5, 0, False), (30, None, False)]
)
def test_a_source_whose_pull_fails_or_hangs_is_shunned_for_a_while(took_s, cached_tokens, trusted):
    desk, home = drained()
    lease = desk.submit(prompt(NEXT_TURN))
    desk.now += took_s
    desk.finish(lease, cached_tokens)
    assert home.is_trusted(desk.now) == trusted
    assert home.is_trusted(desk.now + 31)


def test_a_network_slower_than_computing_is_learnt_and_later_tried_again():
    desk, home = drained()

    def pulls(stream):
        offload(home, prompt((64_000, stream)))
        lease = desk.submit(prompt((64_500, stream)))
        desk.now += 6 if lease.plan else 0
        desk.finish(lease)
        return lease.plan is not None

    assert [pulls(stream) for stream in (2, 3)] == [True, False]
    desk.now += 3600
    assert pulls(4)


def test_a_tier_hit_counts_as_cached_and_teaches_no_prefill_speed():
    desk = Desk(2)
    desk.ask(prompt(10_000))
    speed = desk.targets[0].learnt_prefill_tokens_per_s
    offload(desk.targets[1], prompt((64_000, 1)))
    lease = desk.submit(prompt(NEXT_TURN))
    assert (lease.target, lease.predicted_cached_tokens) == (desk.targets[1], 64_000)
    desk.now += 0.4
    desk.finish(lease)
    assert desk.targets[0].learnt_prefill_tokens_per_s == speed


def test_a_long_cold_prompt_is_split_and_its_next_turn_stays_at_home():
    desk, prefiller = apart()
    assert desk.ask(prompt(200)) is not prefiller
    lease = desk.submit(prompt((20_000, 1)))
    assert lease.plan.prefill.target is lease.plan.source is prefiller
    assert (prefiller.inflight, lease.target.sequences, lease.target.prefilling) == (1, 1, 0)
    desk.now += 0.6
    desk.scheduler.prefilled(lease, desk.now, cached_tokens=0)
    assert_at_rest(prefiller)
    desk.now += 0.13
    home = desk.finish(lease, cached_tokens=0)

    following = desk.submit(prompt((23_000, 1)))
    assert (following.target, following.plan, following.predicted_cached_tokens) == (home, None, 19_968)


@pytest.mark.parametrize(
    ("mode", "tokens", "splits"), [("always", 10, True), ("never", 50_000, False), ("auto", 500, False)]
)
def test_the_mode_decides(mode, tokens, splits):
    desk, _ = apart(prefill_split=mode)
    assert (desk.submit(prompt(tokens)).plan is not None) == splits


def test_auto_computes_locally_when_the_prefill_worker_is_far_behind():
    desk, _ = apart()
    assert desk.submit(prompt(120_000)).plan
    assert desk.submit(prompt(5000)).plan is None


def test_a_prefill_worker_serves_no_reply_and_is_not_missed():
    desk, prefiller = apart(1, prefill_split="always")
    desk.scheduler.set_doubted(prefiller, True)
    assert desk.submit(prompt(100)).plan is None
    desk.scheduler.set_available(desk.targets[0], False)
    with pytest.raises(RequestError):
        desk.submit(prompt(100))


@pytest.mark.parametrize(
    "steps", ["", "prefilled", "drop_move", "prefilled drop_move", "drop_move drop_move prefilled"]
)
def test_both_legs_are_released_wherever_a_split_ends(steps):
    desk, _ = apart(prefill_split="always")
    lease = desk.submit(prompt(20_000))
    for step in steps.split():
        getattr(desk.scheduler, step)(lease, desk.now)
    assert lease.target.prefill_backlog_tokens == (20_000 if "drop" in steps else 0)
    desk.scheduler.release(lease, desk.now, ran=False)
    for target in desk.targets:
        assert_at_rest(target)


def test_after_a_failed_first_leg_others_compute_their_own_prompts_for_a_while():
    desk, _ = apart(prefill_split="always")
    desk.scheduler.drop_move(desk.submit(prompt(100)), desk.now, failed=True)
    assert desk.submit(prompt(100)).plan is None
    desk.now += 6
    assert desk.submit(prompt(100)).plan
