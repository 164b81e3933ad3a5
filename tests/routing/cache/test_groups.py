"""The index on hybrid models: against recordings of real vLLM, and in cases that none of them has."""

import json
import lzma
from pathlib import Path

import msgspec
import pytest

from tests.support.kv_events import MODEL, prefix_of, removed, stored, tell
from tests.support.shared import shared_path
from warmroute.fleet.engines.vllm.events import decode_batch_lazily
from warmroute.routing.cache.claim import Hit
from warmroute.routing.cache.groups import CacheGroup, CacheLayout
from warmroute.routing.cache.index import CacheIndex
from warmroute.routing.job import Job
from warmroute.routing.misses import MissAnalyst
from warmroute.routing.scheduler import Scheduler

TOKENS = list(range(100, 132))
FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}


def state(handle, block_size=4, tokens=(0,), **fields):
    return stored([handle], tokens, block_size=block_size, group_idx=0, kv_cache_spec_kind="mamba", **fields)


def window(handles, block_size, window_tokens):
    fields = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": window_tokens}
    return stored(handles, [0], block_size=block_size, group_idx=0, **fields)


def prompt(length):
    return prefix_of([*TOKENS[:length], 0])


def run(index, prefix, *events, cached_tokens=None):
    claim = index.dispatched(prefix, 0)
    tell(index, *events)
    index.settled(claim, 0, ran=True, cached_tokens=cached_tokens, output_tokens=1)
    return claim.hit.tokens


@pytest.fixture
def index():
    return CacheIndex(MODEL, 4, 100, True)


@pytest.mark.parametrize("name", ["qwen35-mtp-unit64", "qwen35-cpu-tier-unit64", "gptoss"])
def test_hits_recorded_on_an_h100_are_predicted(name):
    path = Path(__file__).with_name("captures") / f"{name}-h100-0.36.0.jsonl.xz"
    assert_predicted(lzma.decompress(path.read_bytes()))


@pytest.mark.parametrize(
    "name",
    ["eagle-0.32.0", "eagle-0.36.0", "state-0.32.0", "state-0.36.0", "state-partial-0.32.0", "window-0.32.0"],
)
def test_hits_recorded_on_a_cpu_are_predicted(name):
    path = shared_path(f"vllm/captures/hybrid/{name}.jsonl")
    assert_predicted(path.read_bytes(), drops_last_block=name == "eagle-0.32.0")


def assert_predicted(recording, drops_last_block=False):
    meta, *lines = map(json.loads, recording.splitlines())
    size, unit = (meta["cache_config_info"][label] for label in ("block_size", "prefix_match_unit"))
    told = CacheLayout(
        (CacheGroup("full", int(size)),),
        int(unit) if unit.isdecimal() else 0,
        drops_last_block=drops_last_block,
    )
    index, claims = (
        CacheIndex(MODEL, int(size), int(meta["cache_config_info"]["num_gpu_blocks"]), True, layout=told),
        [],
    )
    for line in lines:
        if line["kind"] == "request":
            for claim, last in claims[-1:]:
                output = {"cached_tokens": last["cached_tokens"], "output_tokens": len(last["output"])}
                index.settled(claim, 0, ran=True, **output)
            claims.append((index.dispatched(prefix_of(line["prompt"]), 0), line))
        elif line["kind"] == "pub":
            index.apply(decode_batch_lazily(msgspec.msgpack.encode(line["payload"])).events, 0)
    reported = [line["cached_tokens"] for _, line in claims]
    assert [claim.hit.tokens for claim, _ in claims] == reported and any(reported)


def test_a_later_state_cannot_stand_in_for_an_earlier_one(index):
    tell(index, state(2), state(8), stored(range(1, 9), TOKENS, **FULL))
    assert [index.hit(prompt(length)) for length in (32, 20, 7)] == [
        Hit(32),
        Hit(8, 0, 0, 12),
        Hit(0, 0, 0, 4),
    ]
    tell(index, state(8), removed(8, group_idx=0))
    assert index.cached_tokens(prompt(32)) == 32  # it had two copies
    tell(index, removed(8, group_idx=0))
    assert index.cached_tokens(prompt(32)) == 8


def test_a_window_with_smaller_blocks_needs_each_of_them():
    index = CacheIndex(MODEL, 8, 100, True)
    tell(index, window([41, 42, 4], 2, 7), stored(range(1, 5), TOKENS, **FULL))
    assert index.cached_tokens(prompt(32)) == 32
    tell(index, removed(41, group_idx=0))
    assert index.cached_tokens(prompt(32)) == 0


def test_a_window_with_larger_blocks_makes_hits_coarser(index):
    tell(index, window([2, 4, 6], 8, 9), stored(range(1, 8), TOKENS[:28], **FULL))
    assert [index.cached_tokens(prompt(length)) for length in (28, 23)] == [24, 16]


def test_a_second_full_group_must_have_the_prefix_too(index):
    tell(index, stored(range(1, 9), TOKENS, group_idx=0), stored(range(1, 9), TOKENS, **FULL))
    tell(index, removed(8, group_idx=1))
    assert (index.cached_tokens(prompt(32)), index.gpu_capacity_tokens) == (28, 99 * 2)


def test_another_routers_partial_block_is_known_by_its_last_tokens():
    index = CacheIndex(MODEL, 8, 100, True)
    tail = TOKENS[10:12]
    tell(index, stored([1], TOKENS[:8], **FULL), state(9, 2, tail), stored([9], tail, 77, **FULL))
    assert [index.cached_tokens(prompt(length)) for length in (20, 11)] == [12, 0]


def test_a_partial_block_is_not_guessed_for_a_conversation_that_this_router_knows():
    index, tail = CacheIndex(MODEL, 8, 100, True), TOKENS[10:12]
    tell(
        index, state(9, 2, tail), stored([9], tail, 77, **FULL), stored([5], range(8), **FULL)
    )  # another salt's
    run(index, prompt(8), state(1, 8), stored([1], TOKENS[:8], **FULL))
    assert index.cached_tokens(prompt(20)) == 8


def test_a_running_prompt_promises_its_own_checkpoint_and_the_junction(index):
    tell(index, state(8), stored(range(1, 9), TOKENS, **FULL))
    fork = [*TOKENS[:16], *range(8)]
    claim = index.dispatched(prefix_of([*fork, 0]), 0)
    assert [index.cached_tokens(each) for each in (prefix_of([*fork, 1]), prompt(18), prompt(14))] == [
        24,
        16,
        0,
    ]
    index.settled(claim, 0, ran=False, cached_tokens=None)
    assert index.cached_tokens(prompt(18)) == 0


def test_checkpoints_older_than_the_router_are_learnt_from_replies(index):
    tell(index, state(900), stored([900], range(4), **FULL))
    assert run(index, prompt(20), cached_tokens=16) == 0
    assert [index.cached_tokens(prompt(length)) for length in (22, 18, 14)] == [20, 16, 0]


def test_a_tier_and_a_pull_need_the_checkpoint_too(index):
    tell(index, state(6), stored(range(1, 9), TOKENS, **FULL))
    in_tier = [stored([handle], [], medium="CPU", group_idx=1) for handle in range(1, 9)]
    tell(index, stored([6], [], medium="CPU", group_idx=0), *in_tier)
    tell(index, removed(6, group_idx=0), *(removed(handle, group_idx=1) for handle in range(8, 2, -1)))
    assert index.hit(prompt(32)) == Hit(0, 24, 0, 8)
    assert [index.pullable_tokens(prompt(length)) for length in (32, 20)] == [24, 0]
    tell(index, removed(6, group_idx=0, medium="CPU"))
    assert index.hit(prompt(32)).tokens == 0


def test_replies_show_whether_a_drafter_drops_the_last_block(index):
    tell(index, stored(range(1, 9), TOKENS))
    assert [run(index, prompt(32), cached_tokens=28) for _ in range(3)] == [32, 32, 28]
    assert [run(index, prompt(32), cached_tokens=32) for _ in range(2)] == [28, 32]


@pytest.mark.parametrize("goes_home", [True, False])
def test_a_missing_checkpoint_is_its_own_cause(goes_home):
    scheduler, analyst = Scheduler(seed=0), MissAnalyst()
    home, other = (scheduler.add_target(name, None, CacheIndex(MODEL, 4, 12, True)) for name in "ab")

    def miss(length, excluded, *events):
        lease = scheduler.submit(Job(prompt(length), excluded={excluded.worker}), 0)
        sighting = analyst.observe(lease)
        sighting.note_placement(lease)
        tell(lease.target.index, *events)
        scheduler.release(lease, 0, ran=True, cached_tokens=0, output_tokens=1)
        return sighting.explain(lease, length + 1, 0, []).tokens

    assert miss(32, other, state(8), stored(range(1, 9), TOKENS, **FULL)) == {"new": 33}
    assert miss(21, other if goes_home else home) == {"checkpoint": 20, "new": 2}


def test_checkpoints_count_as_memory():
    scheduler = Scheduler(seed=0)
    layout = CacheLayout((*[CacheGroup("state", 4)] * 3, CacheGroup("full", 4)))
    target = scheduler.add_target("a", None, CacheIndex(MODEL, 4, 100, True, layout=layout))
    lease = scheduler.submit(Job(prompt(32), max_tokens=1), 0)
    scheduler.release(lease, 0, ran=True, cached_tokens=0, output_tokens=1)
    assert (target.memory.held_tokens, target.memory.idle_tokens) == (0, 32 + 3 * 4)
