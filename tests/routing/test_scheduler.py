"""Placement: where a request goes."""

from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.kv_events import prefix_of, stored, tell
from tests.support.scheduling import Desk, Watched, prompt
from warmroute.errors import Fault, RequestError
from warmroute_workers.replay import generated
from warmroute_workers.sim.step_times import StepTimes

SYSTEM = (20_000, 1)


def scaled(factor):
    return StepTimes(**{name: factor * s for name, s in msgspec.structs.asdict(StepTimes()).items()})


@pytest.mark.parametrize("earlier_requests", [0, 200])
@pytest.mark.parametrize("workers", [2, 4, 16])
def test_a_shared_system_prompt_attracts_nobody_and_conversations_stay(workers, earlier_requests):
    desk, conversations = Desk(workers), range(2, 2 + 10 * workers)
    for _ in range(earlier_requests):
        desk.ask(prompt(300))
    homes = [desk.ask(prompt(SYSTEM, (22_000, each))) for each in conversations]
    counts = Counter(homes)
    assert len(counts) == workers
    assert max(counts.values()) <= 16

    for tokens in 22_500, 23_000:
        assert [desk.ask(prompt(SYSTEM, (tokens, each))) for each in conversations] == homes


def test_unrelated_prompts_spread_though_they_come_one_at_a_time():
    desk = Desk(4)
    counts = Counter(desk.ask(prompt(300)) for _ in range(40))
    assert all(8 <= counts[target] <= 12 for target in desk.targets)


def test_a_new_worker_gets_new_conversations_without_a_flood():
    desk = Desk(4)
    homes = [desk.ask(prompt(SYSTEM, (22_000, each))) for each in range(2, 42)]
    newcomer = desk.add()

    chosen = [desk.ask(prompt(SYSTEM, 22_000)) for _ in range(20)]
    assert 3 <= chosen.count(newcomer) <= 10
    assert [desk.ask(prompt(SYSTEM, (23_000, each))) for each in range(2, 42)] == homes


def test_a_burst_does_not_all_go_to_the_new_worker():
    desk = Desk(4)
    for _ in range(40):
        desk.ask(prompt(SYSTEM, 22_000))
    newcomer = desk.add()
    for _ in range(20):
        desk.submit(prompt(SYSTEM, 20_500))
    assert desk.scheduler.queue_length == 0
    assert newcomer.inflight <= 4


def test_a_conversation_stays_with_a_busy_worker_but_leaves_a_swamped_one():
    desk = Desk(2)
    home = desk.ask(prompt((8000, 1)))
    only_home = frozenset([home.worker])
    desk.scheduler.first_token(desk.submit(prompt(500), allowed=only_home), desk.now)
    assert desk.ask(prompt((8200, 1))) is home

    desk.submit(prompt(120_000), allowed=only_home)
    lease = desk.submit(prompt((8400, 1)))
    assert lease.target is not home
    assert lease.best_cached_tokens == 8192


def test_a_conversation_does_not_move_to_gain_milliseconds():
    desk = Desk(2)
    home = desk.ask(prompt((256, 1)))
    desk.submit(prompt(500), allowed=frozenset([home.worker]))
    assert desk.submit(prompt((500, 1))).target is home


def test_siblings_share_one_prefill_before_any_event_arrives():
    desk = Desk(0)
    for _ in range(4):
        desk.add(has_events=True)
    first = desk.submit(prompt((30_000, 1), 30_100))
    leases = [desk.submit(prompt((30_000, 1), 30_100)) for _ in range(7)]
    desk.now += 1
    desk.scheduler.first_token(first, desk.now)
    leases += [lease for _, lease in desk.wait(0.2)]
    assert sum(lease.predicted_cached_tokens > 29_000 for lease in leases if lease) >= 6


def test_a_large_max_tokens_is_not_charged():
    desk = Desk(1, cache_tokens=40_000)
    assert all(desk.submit(prompt(100), max_tokens=32_000) for _ in range(10))


def test_ranks_are_separate_targets_and_are_excluded_together():
    desk = Desk(0)
    ranks = [desk.add(worker="a", rank=rank) for rank in range(2)]
    homes = [desk.ask(prompt((4000, each))) for each in (1, 2)]
    assert set(homes) == set(ranks)
    assert [desk.ask(prompt((4500, each))) for each in (2, 1)] == homes[::-1]

    other = desk.add(worker="b")
    assert desk.ask(prompt((5000, 1)), excluded={"a"}) is other


def test_a_hit_in_the_cpu_tier_is_worth_less_than_on_the_gpu_and_more_than_none():
    desk, tokens = Desk(0), range(6400)
    cold, offloaded, warm = [desk.add(has_events=True) for _ in range(3)]
    tell(offloaded.index, stored(range(100), tokens, medium="CPU"))
    tell(warm.index, stored(range(100), tokens))

    lease = desk.submit(prefix_of([*tokens, 0]), excluded={warm.worker})
    assert lease.target is offloaded
    desk.scheduler.release(lease, desk.now, ran=False)
    lease = desk.submit(prefix_of([*tokens, 0]))
    prefill_s = {cost.target: cost.prefill_s for cost in lease.costs}
    assert lease.target is warm
    assert prefill_s[warm] < prefill_s[offloaded] < prefill_s[cold]


def test_a_hybrid_cache_counts_only_up_to_a_checkpoint():
    desk, tokens = Desk(0), range(6400)
    hybrid, plain = desk.add(has_events=True), desk.add(has_events=True)
    state = stored([99], tokens, block_size=64, group_idx=1, kv_cache_spec_kind="mamba")
    tell(hybrid.index, stored(range(100), tokens, group_idx=0, kv_cache_spec_kind="full_attention"), state)
    tell(plain.index, stored(range(50), tokens[:3200]))

    lease = desk.submit(prefix_of([*tokens[:6000], 0]))
    assert (lease.target, lease.predicted_cached_tokens) == (plain, 3200)
    desk.finish(lease)
    lease = desk.submit(prefix_of([*tokens, 0]), excluded={plain.worker})
    assert (lease.target, lease.predicted_cached_tokens) == (hybrid, 6400)


def test_workers_of_different_block_sizes_each_keep_their_conversations():
    desk = Desk(0)
    targets = [desk.add(block_tokens=size) for size in (16, 528)]
    homes = [desk.ask(prompt((3000, each))) for each in (1, 2)]
    leases = [desk.submit(prompt((3100, each))) for each in (1, 2)]
    assert [lease.target for lease in leases] == homes
    predicted = {lease.target: lease.predicted_cached_tokens for lease in leases}
    assert predicted == dict(zip(targets, (2992, 2640), strict=True))


def test_load_that_others_sent_repels_until_its_report_is_stale():
    desk = Desk(2)
    busy, idle = desk.targets
    desk.scheduler.report_load(busy, desk.now, running=30, waiting=5, kv_usage=0.8)
    assert {desk.ask(prompt(1000)) for _ in range(10)} == {idle}
    desk.now += 10
    assert busy in {desk.ask(prompt(1000)) for _ in range(4)}


def test_our_own_requests_in_a_late_report_are_not_foreign():
    desk = Desk(1)
    for lease in [desk.submit(prompt(1000)) for _ in range(3)]:
        desk.finish(lease)
    [target] = desk.targets
    desk.scheduler.report_load(target, desk.now, running=3, waiting=0, kv_usage=3000 / 400_000)
    assert (target.foreign_requests, target.foreign_tokens) == (0, 0)


def test_a_large_fleet_finds_a_prompt_that_was_cached_before_the_router_started():
    desk, tokens = Desk(0), range(6400)
    targets = [desk.add(has_events=True) for _ in range(32)]
    tell(targets[29].index, stored(range(100), tokens))
    lease = desk.submit(prefix_of([*tokens, 0]))
    assert lease.target is targets[29]
    assert len(lease.costs) < 12


def test_only_available_and_allowed_workers_are_chosen():
    desk = Desk(3)
    home = desk.ask(prompt((4000, 1)))
    desk.scheduler.set_available(home, False)
    assert desk.ask(prompt((4100, 1))) is not home
    with pytest.raises(RequestError) as refusal:
        desk.submit(prompt(100), allowed=frozenset([home.worker]))
    assert refusal.value.fault is Fault.UNAVAILABLE


def test_round_robin_takes_turns_whatever_is_cached():
    desk = Desk(3, policy="round_robin")
    assert [desk.ask(prompt((4000, 1))) for _ in range(6)] == desk.targets * 2


def test_a_worker_a_hundred_times_slower_is_soon_left_alone():
    simulation = Watched(generated.no_sharing(400, 0), [scaled(100), *[scaled(1)] * 3], speed=0.5)
    simulation.run()
    assert sum(worker == 0 for _, worker, _ in simulation.sent) <= 4


def test_a_worker_half_as_fast_gets_a_smaller_share():
    simulation = Watched(generated.no_sharing(400, 0), [scaled(2), scaled(1)], speed=0.5)
    ours = simulation.run()
    slow, fast = simulation.router.schedulers[0].targets
    assert 0.15 < sum(worker == 0 for _, worker, _ in simulation.sent) / 400 < 0.4
    # Each is taken as up to 25% nearer the average than it measures.
    assert fast.learnt_prefill_tokens_per_s > 1.2 * slow.learnt_prefill_tokens_per_s
    blind = Watched(generated.no_sharing(400, 0), [scaled(2), scaled(1)], "round_robin", speed=0.5).run()
    assert ours.e2e_mean_s < 0.8 * blind.e2e_mean_s


def test_a_whole_fleet_a_hundred_times_slower_needs_no_tuning():
    traffic = generated.shared_prefix(300, 0, groups=20)
    fast = Watched(traffic).run()
    slow = Watched(traffic, [scaled(100)] * 4, speed=0.01).run()
    assert slow.hit_rate == pytest.approx(fast.hit_rate, abs=0.03)
    assert slow.e2e_mean_s == pytest.approx(100 * fast.e2e_mean_s, rel=0.1)


def test_a_replica_mirrors_prompts_that_the_worker_renders_as_their_sender_does():
    sender, peer = desks = [Desk(0, cache_tokens=64_000) for _ in range(2)]
    indexes = [desk.add(has_events=True).index for desk in desks]
    sender.scheduler.export(sender.now)
    prefix = prompt(50_000)
    prefix = SimpleNamespace(token_count=prefix.token_count, keys=prefix.keys, exact=False)
    sender.ask(prefix)
    peer.scheduler.absorb("sender", sender.scheduler.export(sender.now), sender.now)
    for index in indexes:
        tell(index, stored(range(780), range(780 * 64)))  # the same prompt, in the worker's own tokens
    assert [index.cached_tokens(prefix) for index in indexes] == [49_984] * 2
