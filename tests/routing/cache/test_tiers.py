"""CPU and disk tiers in the index: against recordings of real vLLM, and beside the simulated engine."""

import json
from pathlib import Path

import pytest

from tests.routing.cache.test_index_against_engine import BLOCK, Agents
from tests.support.kv_events import CLEARED, MODEL, Rig, prefix_of, removed, stored, tell
from warmroute.routing.cache.claim import Hit
from warmroute.routing.cache.index import CacheIndex

TOKENS = list(range(1, 13))


def follow(recording, until=None):
    """Each worker's index, and each request's name, predicted hit, reported count and prompt."""
    indexes, requests = {}, {}
    for text in (Path(__file__).parent / "captures" / f"{recording}-0.32.0.jsonl").read_text().splitlines():
        line = json.loads(text)
        if until and line.get("name") == until:
            break
        index = indexes.setdefault(line["worker"], CacheIndex(MODEL, 32, 13, True))
        if line["kind"] == "reset":
            tell(index, CLEARED)  # vLLM sends it only with the next request
        elif line["kind"] == "pub":
            tell(index, *line["payload"][1])
        else:
            prefix = prefix_of(line["request"]["prompt"], salt=line["request"].get("cache_salt"))
            reported = line["usage"]["prompt_tokens_details"]["cached_tokens"]
            requests[line["name"]] = index.hit(prefix), reported, prefix
    return list(indexes.values()), requests


@pytest.mark.parametrize("recording", ["cpu-default-events", "cpu-disk-self-describing"])
def test_predictions_equal_what_real_vllm_reported(recording):
    [index], requests = follow(recording)
    del requests["B after external reset"]  # nothing tells this reset from the other before it runs
    assert [hit.tokens for hit, _, _ in requests.values()] == [count for _, count, _ in requests.values()]
    assert requests["A from CPU"][0] == Hit(0, 192, 0)
    assert requests["A after CPU eviction"][0] == Hit(0, 0, 192 if "disk" in recording else 0)
    assert index.cpu_tier_capacity_tokens == 24 * 32


@pytest.mark.parametrize("recording", ["cpu-default-events", "cpu-disk-self-describing"])
def test_the_first_request_after_a_reset_shows_that_the_tier_was_emptied(recording):
    [index], requests = follow(recording)
    assert index.hit(requests["C cold"][2]) == Hit(0, 0, 192 if "disk" in recording else 0)
    assert index.cpu_tier_tokens == index.pullable_tokens(requests["B cold"][2]) == 192


def test_a_pulled_prefix_is_filed_under_its_salt():
    indexes, requests = follow("peer-pull", until="B unsalted: source lacks it")
    salted = requests["B salted, pulled"][2]
    unsalted = prefix_of(memoryview(salted.tokens_from(0)).cast("I"))
    assert [indexes[1].pullable_tokens(prefix) for prefix in (salted, unsalted)] == [192, 0]


def test_a_guess_at_a_salted_block_does_not_cost_the_unsalted_one():
    index = CacheIndex(MODEL, 4, 100, True)
    tell(index, stored([1, 2, 3], TOKENS), stored([1, 2, 3], TOKENS, medium="CPU"))
    tell(index, stored([4, 5, 6], TOKENS, medium="CPU"))
    tell(index, stored([4, 5, 6], TOKENS, extra_keys=[["salt"], None, None]))
    assert [index.pullable_tokens(prefix_of(TOKENS, salt=salt)) for salt in (None, "salt", "b")] == [
        12,
        12,
        0,
    ]


@pytest.mark.parametrize(("prompt_tokens", "hit"), [(9, Hit(0, 8)), (13, Hit(0, 8)), (16, Hit(0, 16))])
def test_a_tier_hit_is_whole_chunks_and_may_be_the_whole_prompt(prompt_tokens, hit):
    index, tokens = CacheIndex(MODEL, 4, 100, True), list(range(16))
    tell(index, stored([1, 2, 3, 4], tokens), *(stored([last], [], medium="CPU") for last in (4, 2)), CLEARED)
    assert index.hit(prefix_of(tokens[:prompt_tokens])) == hit
    assert index.hit(prefix_of([*tokens, 0])).cpu_tokens == 16


def test_a_pull_stops_at_a_gap_and_never_reads_the_disk():
    index, prefix = CacheIndex(MODEL, 4, 100, True), prefix_of(TOKENS)
    offload = [stored([each], [], medium=medium) for medium in ("CPU", "STORAGE") for each in (1, 2, 3)]
    tell(index, stored([1, 2, 3], TOKENS), *offload, removed(2, medium="CPU"))
    assert [index.pullable_tokens(prefix, start) for start in (0, 4, 8)] == [4, 4, 12]


def errors(rig, agents, count, events="on time"):
    pairs = []
    for _ in range(count):
        prompt, reply = agents.turn()
        pairs.append((rig.predicted(prompt), rig.run(prompt, reply, events=events)))
    return sum(abs(predicted - actual) for predicted, actual in pairs) / sum(actual for _, actual in pairs)


@pytest.mark.parametrize("seed", range(3))
def test_every_sequential_prediction_is_exact_and_the_size_is_learnt(seed):
    rig = Rig(BLOCK, 60, max_step_tokens=32, tier_blocks=120)
    assert errors(rig, Agents(seed, count=8), 300) == 0
    assert rig.index.cpu_tier_capacity_tokens == 120 * BLOCK


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("events", ["on time", "never"])
def test_history_finds_a_silent_tier_and_its_size(seed, events):
    rig = Rig(BLOCK, 60, has_events=events != "never", tier_blocks=150)
    rig.has_tier_events = False
    agents = Agents(seed, count=8, echo_replies=False)
    errors(rig, agents, 300, events)
    assert errors(rig, agents, 200, events) < 0.05
    assert rig.index.cpu_tier_capacity_tokens == pytest.approx(150 * BLOCK, rel=0.15)


@pytest.mark.parametrize("events", ["on time", "never"])
def test_no_tier_is_imagined(events):
    rig, agents = Rig(BLOCK, 60, has_events=events != "never"), Agents(0, count=8)
    for _ in range(300):
        rig.run(*agents.turn(), events=events)
        assert not rig.index.has_cpu_tier


def test_a_late_router_learns_what_the_tier_held_before_it_listened():
    rig, agents = Rig(BLOCK, 80, tier_blocks=2000), Agents(0, max_tokens=250, system_tokens=60)
    errors(rig, agents, 30)
    rig.restart_router()
    for number in range(6):
        rig.run(*agents.turn(number))
    assert errors(rig, agents, 60) < 0.02


def test_a_size_in_tokens_outlasts_a_change_of_block_size():
    index = CacheIndex(MODEL, 16, 10_000, True, capacity_tokens=160_000)
    tell(index, stored([1], range(256)))
    assert index.capacity_blocks * index.block_tokens == 160_000


def test_an_engine_may_reserve_no_block():
    index, prefix = CacheIndex(MODEL, 4, 3, False, reserved_blocks=0), prefix_of(TOKENS)
    index.settled(index.dispatched(prefix, 0), 0, ran=True, cached_tokens=0)
    assert index.cached_tokens(prefix_of([*TOKENS, 0])) == 12
