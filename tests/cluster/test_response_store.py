from hypothesis import given
from hypothesis import strategies as st

from warmroute.cluster.response_store import LocalResponseStore, RecordShelf


async def test_a_tenant_reads_and_deletes_only_its_own_responses():
    store = LocalResponseStore(RecordShelf(10_000, 60))
    await store.put("red", "resp_1", b"record")
    assert (await store.get("blue", "resp_1"), await store.delete("blue", "resp_1")) == (None, False)
    assert (await store.get("red", "resp_1"), await store.delete("red", "resp_1")) == (b"record", True)
    assert (await store.get("red", "resp_1"), await store.delete("red", "resp_1")) == (None, False)


def test_records_expire_and_give_their_room_back():
    shelf = RecordShelf(10_000, 60)
    shelf.add("old", b"record", 0)
    assert shelf.find("old", 59).record == b"record"
    assert shelf.find("old", 60) is None
    assert shelf.add("new", b"record", 60) == ["old"]


def test_a_record_too_big_for_the_shelf_evicts_nothing_else():
    shelf = RecordShelf(1000, 60)
    shelf.add("small", b"record", 0)
    assert shelf.add("big", bytes(1000), 0) == ["big"]
    assert shelf.keys() == ["small"]


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.integers(0, 3000))))
def test_the_shelf_stays_within_its_room_and_keeps_the_newest(additions):
    shelf = RecordShelf(5000, 60)
    for key, size in additions:
        shelf.add(key, bytes(size), 0)
        held = [shelf.find(each, 0) for each in "abcdefgh"]
        assert sum(len(entry.record) for entry in held if entry) <= shelf.used_bytes <= 5000
        assert shelf.find(key, 0).record == bytes(size)
    for key in "abcdefgh":
        shelf.discard(key)
    assert shelf.used_bytes == 0
