"""Each rival follows its published rule. Blocks here have 10 tokens."""

from types import SimpleNamespace

import pytest

from warmroute_workers.replay.rivals import RIVALS, FleetFacts, Placement
from warmroute_workers.sim.block_pool import Removed, Stored, TierRemoved, TierStored


def rival(name, workers=2, *, gauges=(), capacity_blocks=1000):
    return RIVALS[name](FleetFacts(workers, 10, capacity_blocks, 100.0, gauges), seed=0)


def keys(stream, blocks, shared=0):
    return [*range(shared), *range(1000 * stream + shared, 1000 * stream + blocks)]


def place(rule, block_keys):
    return rule.place(block_keys, 10 * len(block_keys))


def serve(rule, block_keys):
    placement = place(rule, block_keys)
    rule.first_token(placement)
    rule.finish(placement)
    return placement.worker


def test_round_robin_takes_turns():
    rule = rival("round_robin", 3)
    assert [place(rule, keys(1, 5)).worker for _ in range(5)] == [0, 1, 2, 0, 1]


def test_least_loaded_counts_open_requests():
    rule = rival("least_loaded", 3)
    placements = [place(rule, keys(1, 5)) for _ in range(3)]
    assert {each.worker for each in placements} == {0, 1, 2}
    rule.finish(placements[1])
    assert place(rule, keys(1, 5)).worker == placements[1].worker


@pytest.mark.parametrize(("shared", "sticks"), [(4, True), (3, False)])
def test_sglang_follows_a_match_of_over_30_percent(shared, sticks):
    rule = rival("sglang")
    home = place(rule, keys(0, 10)).worker
    assert (place(rule, keys(1, 10, shared)).worker == home) == sticks


def test_sglang_gives_up_affinity_at_a_gap_of_over_64_requests():
    rule = rival("sglang")
    workers = [place(rule, keys(0, 10)).worker for _ in range(66)]
    assert workers.count(workers[0]) == 65


@pytest.mark.parametrize(("cached_blocks", "worker"), [(8, 0), (6, 1)])
def test_lmetric_multiplies_tokens_by_batch(cached_blocks, worker):
    rule = rival("lmetric")
    rule.note_events(0, [Stored(None, 0, keys(0, cached_blocks))])
    for _ in range(2):
        rule.first_token(place(rule, keys(0, cached_blocks)))
    assert place(rule, keys(0, 10)).worker == worker  # 20 * 3 or 40 * 3, against 100 * 1


@pytest.mark.parametrize(("active_blocks", "worker"), [(9, 0), (11, 1)])
def test_dynamo_prices_a_held_block_like_a_computed_one(active_blocks, worker):
    rule = rival("dynamo")
    rule.note_events(0, [Stored(None, 0, keys(0, 10)), Stored(None, 0, keys(1, active_blocks))])
    rule.first_token(place(rule, keys(1, active_blocks)))
    assert place(rule, keys(0, 10)).worker == worker


@pytest.mark.parametrize("name", ["dynamo", "lmetric"])
def test_event_fed_rules_see_evictions(name):
    rule = rival(name)
    rule.note_events(0, [Stored(None, 0, keys(0, 10)), Removed(keys(0, 10)[2:])])
    rule.note_events(1, [Stored(None, 0, keys(0, 5))])
    assert place(rule, keys(0, 10)) == Placement(1, keys(0, 10), 50)


@pytest.mark.parametrize(("waiting", "kv_usage", "worker"), [(1, 0.4, 0), (1, 0.6, 1), (0, 1.0, 0)])
def test_the_blend_weighs_prefix_queue_and_memory_as_3_2_2(waiting, kv_usage, worker):
    gauges = [
        SimpleNamespace(waiting=[0] * waiting, kv_usage=kv_usage),
        SimpleNamespace(waiting=[], kv_usage=0),
    ]
    rule = rival("llmd_blend", gauges=gauges)
    rule.note_events(0, [Stored(None, 0, keys(0, 10))])
    assert serve(rule, keys(0, 10)) == worker


def test_dynamo_credits_a_block_in_the_cpu_tier_with_three_quarters():
    rule = rival("dynamo", 1)
    rule.note_events(0, [TierStored(None, 0, keys(0, 10)), TierRemoved(keys(0, 10)[8:])])
    assert place(rule, keys(0, 10)).new_tokens == 40


def test_the_blend_takes_turns_at_cold_prompts():
    rule = rival("llmd_blend", 3, gauges=[SimpleNamespace(waiting=[], kv_usage=0)] * 3)
    assert [serve(rule, keys(stream, 10)) for stream in range(4)] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("shared", "backlog_blocks", "sticks"), [(8, 179, True), (8, 181, False), (7, 20, False)]
)
def test_the_gate_keeps_an_80_percent_match_until_18_seconds_behind(shared, backlog_blocks, sticks):
    rule = rival("llmd_gate")
    home = serve(rule, keys(0, 10))
    assert place(rule, keys(0, 10 + backlog_blocks)).worker == home
    assert (place(rule, keys(1, 10, shared)).worker == home) == sticks


def test_the_gate_remembers_only_as_much_as_a_cache_holds():
    rule = rival("llmd_gate", 1, capacity_blocks=15)
    for stream in 0, 1:
        serve(rule, keys(stream, 10))
    assert place(rule, keys(0, 10)).new_tokens == 50
