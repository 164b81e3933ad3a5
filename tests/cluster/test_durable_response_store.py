"""Stored responses on real SQLite and PostgreSQL. Each store stands for one router."""

import asyncio
from functools import partial

import pytest

from tests.support.fleets import until
from warmroute.api.openai.responses_history import StoredTurn
from warmroute.cluster.durable_response_store import DurableResponseStore
from warmroute.cluster.response_store import ResponseCache, ResponseStore
from warmroute.errors import Fault, RequestError
from warmroute.storage.database import Database, migrate


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    is_file = request.param == "sqlite"
    made = Database(str(tmp_path / "db") if is_file else request.getfixturevalue("postgres").new_database())
    with made.engine.begin() as connection:
        migrate(connection)
    yield made
    made.close()


def new_store(database, ttl_s=600, interim=None):
    return DurableResponseStore(database, interim or ResponseStore(ResponseCache(10_000, ttl_s)))


def execute(database, statement):
    with database.engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return set(result.scalars()) if result.returns_rows else None


def chain(names):
    return [StoredTurn(name, b"[%b\xff]" % name.encode()) for name in names]


async def test_a_turn_is_stored_once_and_stays_while_a_response_needs_it(database):
    one, other = new_store(database), new_store(database)
    kept_turns = partial(execute, database, "SELECT id FROM response_turns")
    for names in ("a", "ab", "abc", "abd"):
        await one.put("red", names[-1], b"r" * 20_000, chain(names))
    assert await other.get_with_turns("red", "c") == (b"r" * 20_000, chain("abc"))
    assert (await other.get("blue", "c"), await other.delete("blue", "c")) == (None, False)
    assert await other.get("red", "\0") is await other.get("red", "\udcff") is None
    for name in "abc":
        assert await other.delete("red", name)
        assert (await one.get_with_turns("red", name), await one.delete("red", name)) == (None, False)
    assert (kept_turns(), (await one.get_with_turns("red", "d"))[1]) == (set("abd"), chain("abd"))
    assert await one.delete("red", "d") and not kept_turns()


async def test_a_response_that_is_deleted_while_it_is_continued_leaves_the_new_one_whole(database):
    one, other = new_store(database), new_store(database)
    for number in range(40):
        turns = chain([f"{name}{number}" for name in "abc"])
        await one.put("red", f"b{number}", b"record", turns[:2])
        await asyncio.gather(one.delete("red", f"b{number}"), other.put("red", f"c{number}", b"r", turns))
        assert await one.get_with_turns("red", f"c{number}") == (b"r", turns)


async def test_expired_responses_are_deleted_with_their_turns(database):
    brief, lasting = new_store(database, ttl_s=1e-6), new_store(database)
    for names in ("a", "ax", "y"):
        await brief.put("red", names[-1], b"record", chain(names))
    await lasting.put("red", "b", b"record", chain("ab"))
    assert await lasting.get("red", "a") is None
    await lasting.delete_expired()
    assert execute(database, "SELECT id FROM responses") == {"b"}
    assert execute(database, "SELECT id FROM response_turns") == {"a", "b"}


async def test_responses_wait_while_the_database_is_down(database):
    one, other = new_store(database), new_store(database)
    await one.put("red", "a", b"record", chain("a"))
    execute(database, "ALTER TABLE responses RENAME TO hidden")
    await one.put("red", "b", b"record", chain("ab"))
    assert await one.get_with_turns("red", "b") == (b"record", chain("ab"))
    for ask in (one.get, one.get_with_turns, one.delete):
        with pytest.raises(RequestError, match="unavailable while the database is down") as refusal:
            await ask("red", "a")
        assert refusal.value.fault is Fault.UNAVAILABLE
    assert await one.close() == 1
    execute(database, "ALTER TABLE hidden RENAME TO responses")
    assert await one.close() == 0
    assert await other.get_with_turns("red", "b") == (b"record", chain("ab"))
    assert await other.delete("red", "b") and await one.get("red", "b") is None


async def test_a_response_from_before_the_database_can_be_continued_and_deleted(database):
    interim = ResponseStore(ResponseCache(10_000, 600))
    await interim.put("red", "a", b"old", chain("a"))
    one = new_store(database, interim=interim)
    _, turns = await one.get_with_turns("red", "a")
    await one.put("red", "b", b"new", turns + chain("b"))
    assert await one.delete("red", "a") and await one.get("red", "a") is None
    assert await new_store(database).get_with_turns("red", "b") == (b"new", chain("ab"))


async def test_a_response_that_cannot_be_moved_holds_up_no_later_one(database, monkeypatch):
    async def redis_is_down(*_):
        raise RequestError("Redis is down.", Fault.UNAVAILABLE)

    interim = ResponseStore(ResponseCache(10_000, 600))
    one = new_store(database, interim=interim)
    execute(database, "ALTER TABLE responses RENAME TO hidden")
    await one.put("red", "a", b"record", chain("a"))
    monkeypatch.setattr(interim, "get_with_turns", redis_is_down)
    execute(database, "ALTER TABLE hidden RENAME TO responses")
    one.start()
    await until(lambda: not one._is_down)
    await one.put("red", "b", b"record", chain("b"))
    assert await one.get_with_turns("red", "b") == (b"record", chain("b"))
    assert await one.close() == 1
