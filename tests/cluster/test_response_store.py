import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmroute.api.openai.responses_history import StoredTurn
from warmroute.cluster.response_store import ResponseCache, ResponseStore
from warmroute.errors import RequestError


async def test_a_tenant_reads_and_deletes_only_its_own_responses():
    store = ResponseStore(ResponseCache(10_000, 60))
    await store.put("red", "resp_1", b"record")
    assert (await store.get("blue", "resp_1"), await store.delete("blue", "resp_1")) == (None, False)
    assert (await store.get("red", "resp_1"), await store.delete("red", "resp_1")) == (b"record", True)
    assert (await store.get("red", "resp_1"), await store.delete("red", "resp_1")) == (None, False)


def test_records_expire_and_give_their_room_back():
    cache = ResponseCache(10_000, 60)
    cache.add("old", b"record", 0)
    assert cache.find("old", 59).record == b"record"
    assert cache.find("old", 60) is None
    assert cache.add("new", b"record", 60) == ["old"]


def test_a_record_too_big_for_the_shelf_evicts_nothing_else():
    cache = ResponseCache(1000, 60)
    cache.add("small", b"record", 0)
    with pytest.raises(RequestError, match="too big"):
        cache.add("big", bytes(1000), 0)
    assert cache.keys() == ["small"]


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.integers(0, 3000))))
def test_the_shelf_stays_within_its_room_and_keeps_the_newest(additions):
    cache = ResponseCache(5000, 60)
    for key, size in additions:
        cache.add(key, bytes(size), 0)
        held = [cache.find(each, 0) for each in "abcdefgh"]
        assert sum(len(entry.record) for entry in held if entry) <= cache.used_bytes <= 5000
        assert cache.find(key, 0).record == bytes(size)
    for key in "abcdefgh":
        cache.discard(key)
    assert cache.used_bytes == 0


def chain_of(count, size=1000, stem="resp"):
    return [StoredTurn(f"{stem}_{number}", b"[%b]" % bytes(size)) for number in range(count)]


def test_the_tenant_that_holds_most_gives_way():
    cache = ResponseCache(100_000, 60)
    cache.add("red:hello", b"record", 0)
    for number in range(50):
        cache.add(f"blue:{number}", bytes(7000), 1)
    assert cache.add("green:big", bytes(99_500), 2)[-1] == "green:big"
    assert cache.find("red:hello", 2)


async def test_a_chain_with_forks_takes_linear_room_and_outlives_its_start():
    cache, turns = ResponseCache(10**9, 60), chain_of(200)
    store = ResponseStore(cache)
    for count, turn in enumerate(turns):
        await store.put("red", turn.response_id, b"record", turns[: count + 1])
        await store.put(
            "red", f"fork_{count}", b"record", [*turns[:count], StoredTurn(f"fork_{count}", turn.items)]
        )
    assert cache.used_bytes < 400 * 2000
    for count in range(199):
        assert await store.delete("red", f"resp_{count}")
    assert await store.get_with_turns("red", "resp_199") == (b"record", turns)
    assert await store.get_with_turns("red", "resp_0") is None
    cache.expire(float("inf"))
    assert cache.used_bytes == 0


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 30), st.integers(0, 3000), st.booleans())))
def test_each_record_on_a_full_shelf_has_its_whole_conversation(steps):
    cache, made = ResponseCache(12_000, 60), {"a": [[]], "b": [[]]}
    for number, (tenant, parent, size, deletes) in enumerate(steps):
        earlier = made[tenant][parent % len(made[tenant])]
        made[tenant].append([*earlier, StoredTurn(str(number), bytes(size))])
        cache.add(f"{tenant}:{number}", b"", 0, made[tenant][-1])
        if deletes and earlier:
            cache.discard(f"{tenant}:{earlier[-1].response_id}")
        held = [
            (turns, entry)
            for name in made
            for turns in made[name][1:]
            if (entry := cache.find(f"{name}:{turns[-1].response_id}", 0))
        ]
        assert all(entry.last_turn.conversation() == turns for turns, entry in held)
        needed = {turn for turns, _ in held for turn in turns}
        assert cache.used_bytes == sum(len(turn.items) + 300 for turn in needed) + 300 * len(held) <= 12_000
