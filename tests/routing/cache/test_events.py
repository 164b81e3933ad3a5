"""The wire format, and what the index makes of each kind of event."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.kv_events import CLEARED, MODEL, capture, payload_of, prefix_of, removed, stored, tell
from warmroute.fleet.engines.vllm.events import decode_batch
from warmroute.routing.cache.index import CacheIndex

TOKENS = list(range(1, 13))
PROMPT = prefix_of([*TOKENS, 0])


@pytest.fixture
def index():
    return CacheIndex(MODEL, 4, 100, True)


@pytest.mark.parametrize(
    "path",
    [
        "workers/captures/kv-events-0.35.0.jsonl",
        "routing/cache/captures/kv-events-0.32.0.jsonl",
        "routing/cache/captures/kv-events-0.32.0-restart.jsonl",
    ],
)
def test_predictions_equal_what_real_vllm_reported(path):
    index, is_skipped, compared = CacheIndex(MODEL, 32, 13, True), False, 0
    for line in capture(path):
        if line["kind"] in ("reset", "restart"):
            index.clear()  # vLLM announces neither before the next request
        elif line["kind"] == "request":
            # The gateway lets no client ask for the first, and knows that the second skips the cache.
            is_skipped = line["name"] in ("report_full", "prompt_logprobs_skips_cache")
            prefix = prefix_of(line["request"]["prompt"], salt=line["request"].get("cache_salt"))
            if not is_skipped:
                assert index.cached_tokens(prefix) == line["cached_tokens"], line["name"]
                compared += 1
                claim, output_tokens = index.dispatched(prefix, 0), len(line["output_token_ids"])
                index.settled(
                    claim, 0, ran=True, cached_tokens=line["cached_tokens"], output_tokens=output_tokens
                )
        elif line["kind"] == "pub" and not is_skipped:
            index.apply(decode_batch(line["frames"][-1]).events, 0)
    assert compared >= 3


def test_real_events_alone_give_the_routers_own_keys():
    index = CacheIndex(MODEL, 32, 13, True)
    for line in capture("routing/cache/captures/kv-events-0.32.0.jsonl"):
        if line["kind"] == "pub" and line["frames"][1][-1] == 3:
            index.apply(decode_batch(line["frames"][-1]).events, 0)
    assert index.cached_tokens(prefix_of(range(1000, 1070), salt="tenant-a")) == 64
    assert index.cached_tokens(prefix_of(range(1000, 1070))) == 0


@pytest.mark.parametrize("handles", [[1, 2**63 + 5, -3], [b"a" * 32, b"b" * 32, b"c" * 32]])
@pytest.mark.parametrize(
    "encode",
    [
        lambda event: event,
        lambda event: event | {"next_year": {"a": [1]}},
        lambda event: list(event.values()),
        lambda event: [*event.values(), *[None] * 9, "next year"],
        lambda event: [value for name, value in event.items() if name != "medium"],
    ],
    ids=["map", "map with more", "array", "array with more", "oldest array"],
)
def test_every_encoding_means_the_same(index, encode, handles):
    unknown = {"type": "BlockMoved", "to": 1}
    tell(index, *map(encode, [stored(handles[:1], TOKENS[:4]), unknown]))
    tell(index, encode(stored(handles[1:], TOKENS[4:], handles[0])))
    assert index.cached_tokens(PROMPT) == 12
    tell(index, encode(removed(handles[2])))
    assert index.cached_tokens(PROMPT) == 8
    tell(index, encode(CLEARED))
    assert index.block_count == 0


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xc1",
        b"\x91" * 100_000,
        payload_of(stored([1], TOKENS))[:-9],
        payload_of(stored([1], [-1])),
        payload_of(stored([1], [2**32])),
        payload_of(stored([[1]], [1])),
        payload_of({"type": ["BlockStored"]}),
        msgspec.msgpack.encode({"events": []}),
    ],
    ids=range(9),
)
def test_a_garbled_payload_is_no_batch(payload):
    assert decode_batch(payload) is None


def test_copies_are_counted_and_unknown_removals_do_nothing(index):
    tell(index, stored([1, 2, 3], TOKENS), stored([3], TOKENS[8:], 2), removed(3), removed(99))
    assert (index.cached_tokens(PROMPT), index.block_count) == (12, 3)
    tell(index, removed(3), removed(3))
    assert (index.cached_tokens(PROMPT), index.block_count) == (8, 2)


@pytest.mark.parametrize("hole", [0, 1])
def test_a_match_stops_at_a_hole_until_it_is_filled(index, hole):
    tell(index, stored([1, 2, 3], TOKENS), removed(hole + 1))
    assert index.cached_tokens(PROMPT) == 4 * hole
    tell(index, stored([hole + 1], TOKENS[4 * hole : 4 * hole + 4], hole or None))
    assert index.cached_tokens(PROMPT) == 12


def test_the_last_token_is_always_computed(index):
    tell(index, stored([1, 2, 3], TOKENS))
    assert [index.cached_tokens(prefix_of(TOKENS[:count])) for count in (0, 1, 4, 5, 12)] == [0, 0, 0, 4, 8]


@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_slower_tier_keeps_what_the_device_has_evicted(index, has_tokens):
    offloads = [
        stored([at + 1], TOKENS[4 * at : 4 * at + 4] if has_tokens else [], at or None, medium=medium)
        for medium in ("CPU", "STORAGE")
        for at in range(3)
    ]
    tell(index, stored([1, 2, 3], TOKENS), *offloads, removed(3), removed(2))
    assert on_gpu_and_in_tiers(index) == (4, 8)
    tell(index, removed(3, medium="CPU"), removed(2, medium="CPU"), removed(3, medium="STORAGE"))
    assert on_gpu_and_in_tiers(index) == (4, 4)


def test_a_slower_tier_can_announce_blocks_that_the_device_never_had(index):
    tell(index, stored([1], TOKENS[:4], medium="CPU"), stored([2, 3], TOKENS[4:], 1, medium="CPU"))
    tell(index, stored([8], [], medium="CPU"))
    assert on_gpu_and_in_tiers(index) == (0, 12)
    assert index.offloaded_block_count == 3


def on_gpu_and_in_tiers(index):
    hit = index.hit(PROMPT)
    return hit.gpu_tokens, hit.cpu_tokens + hit.disk_tokens


def test_a_model_with_only_sliding_windows_is_followed_by_history():
    index = CacheIndex(MODEL, 4, 6, True)
    tell(index, stored([3], TOKENS, block_size=4, kv_cache_spec_kind="sliding_window"))
    for prefix, cached_tokens in (PROMPT, 12), (prefix_of([7] * 9), 0):
        index.settled(index.dispatched(prefix, 0), 0, ran=True, cached_tokens=0)
        assert index.cached_tokens(PROMPT) == cached_tokens  # the window is evicted with the prompt's end


@pytest.mark.parametrize("block_tokens", [4, 1056])
def test_the_block_size_is_learnt_from_events_but_not_from_a_partial_block(block_tokens):
    index, prefix = CacheIndex(MODEL, 16, 100, True), prefix_of(range(2 * block_tokens + 3))
    claim = index.dispatched(prefix, 0)
    tell(index, stored([1, 2], range(2 * block_tokens)), stored([3], [0, 0], 2))
    index.settled(claim, 0, ran=True, cached_tokens=0)
    assert (index.block_tokens, index.cached_tokens(prefix)) == (block_tokens, 2 * block_tokens)


def test_adapters_salts_and_media_each_have_their_own_entries():
    variants = {
        (None, None): {},
        ("blue", None): {"lora_name": "blue", "extra_keys": [["blue"]] * 3},
        (None, "blue"): {"extra_keys": [["blue"], None, None]},
        (None, "red"): {"extra_keys": [["red"], None, None]},
        ("blue", "blue"): {"lora_name": "blue", "extra_keys": [["blue", "blue"], ["blue"], ["blue"]]},
        "image": {"extra_keys": [[["hash", 0]], None, None]},
        "unnamed adapter": {"lora_id": 7},
    }
    prefixes = {
        key: prefix_of([*TOKENS, 0], adapter=key[0], salt=key[1]) for key in variants if len(key) == 2
    }
    for announced, fields in variants.items():
        index = CacheIndex(MODEL, 4, 100, True)
        tell(index, stored([1, 2, 3], TOKENS, **fields))
        cached = {key: index.cached_tokens(prefix) for key, prefix in prefixes.items()}
        assert cached == {key: 12 * (key == announced) for key in prefixes}


def test_a_dispatch_counts_at_once_and_is_taken_back_if_it_never_ran(index):
    tell(index, stored([1], TOKENS[:4]))
    claim = index.dispatched(PROMPT, 0)
    assert index.cached_tokens(PROMPT) == 12
    tell(index, stored([2], TOKENS[4:8], 1))
    index.settled(claim, 0, ran=False, cached_tokens=None)
    assert (index.cached_tokens(PROMPT), index.block_count) == (8, 2)


def test_a_worker_that_never_removes_cannot_fill_the_routers_memory():
    index = CacheIndex(MODEL, 4, 10, True)
    for number in range(1, 1000):
        tell(index, stored([number], [number] * 4), stored([number], [number] * 4, medium="CPU"))
    prefixes = [prefix_of([number] * 5) for number in range(1, 1000)]
    assert 10 <= sum(index.cached_tokens(prefix) > 0 for prefix in prefixes) <= 30
    assert index.cached_tokens(prefixes[-1]) == 4
    assert index.offloaded_block_count == 320


_HANDLE = st.integers(1, 6)
_FIELDS = st.fixed_dictionaries(
    {},
    optional={
        "medium": st.sampled_from([None, "CPU", "tape"]),
        "block_size": st.integers(-1, 4),
        "group_idx": st.integers(0, 1),
        "kv_cache_spec_kind": st.just("mamba"),
        "extra_keys": st.sampled_from([[], [None], [["salt"]], [[b"x"], [[1]], [{}], [2.5]]]),
    },
)
_BLOCKS = st.lists(st.tuples(_HANDLE, st.integers(0, 1)), min_size=1, max_size=4)
_NONSENSE = st.one_of(
    st.tuples(st.just("store"), _BLOCKS, st.none() | _HANDLE, st.just({}) | _FIELDS),
    st.tuples(st.just("remove"), _HANDLE),
    st.tuples(st.just("send"), st.lists(st.integers(0, 1), max_size=9), st.booleans()),
    st.tuples(st.just("settle"), st.booleans(), st.none() | st.integers(-4, 20), st.integers(-1, 9)),
)


@settings(max_examples=100)
@given(st.lists(_NONSENSE, min_size=15, max_size=50))
def test_contradictory_events_and_replies_leave_a_working_index(actions):
    index, claims = CacheIndex(MODEL, 2, 8, True), []
    for now, (kind, *arguments) in enumerate(actions):
        if kind == "store":
            blocks, parent, fields = arguments
            tokens = [token for _, token in blocks for _ in range(2)]
            tell(index, stored([handle for handle, _ in blocks], tokens, parent) | fields, now=now)
        elif kind == "remove":
            tell(index, removed(arguments[0]), now=now)
        elif kind == "send":
            claims.append(index.dispatched(prefix_of(arguments[0], exact=arguments[1]), now))
        elif claims:
            ran, cached_tokens, output_tokens = arguments
            index.settled(
                claims.pop(0), now, ran=ran, cached_tokens=cached_tokens, output_tokens=output_tokens
            )
        for probe in (prefix_of([0] * 7), prefix_of([1, 1, 0, 0, 1])):
            cached_tokens = index.cached_tokens(probe)
            assert 0 <= cached_tokens < probe.token_count
            assert cached_tokens <= index.hit(probe).tokens <= probe.token_count
        assert 0 <= index.block_count <= index.capacity_blocks
