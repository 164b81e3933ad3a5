"""Stored responses of several replicas on a real redis-server. Each test says when a replica catches up."""

import asyncio
import contextlib
import time

import pytest

from tests.support.cluster import free_port, wait_until
from tests.support.redis import RedisServer
from warmroute.api.openai.responses_history import StoredTurn
from warmroute.cluster import redis_link
from warmroute.cluster.redis_link import RedisDownError, RedisLink
from warmroute.cluster.response_store import ResponseCache
from warmroute.cluster.shared_response_store import SharedResponseStore
from warmroute.errors import RequestError


class Replica:
    """It hears no reports, like one that was stopped while they were sent."""

    def __init__(self, url, capacity_bytes=10**8):
        self.link, self.cache = RedisLink(url), ResponseCache(capacity_bytes, 600)
        self.store = SharedResponseStore(self.cache, self.link, lambda key: None)

    async def beat(self):
        await self.link.probe()
        if not self.link.up:  # the probe found its connection dead
            await self.link.probe()
        with contextlib.suppress(RedisDownError):
            await self.store.catch_up()

    async def status(self, response_id):
        try:
            return 404 if await self.store.get("red", response_id) is None else 200
        except RequestError:
            return 503


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def replicas(redis, monkeypatch):
    monkeypatch.setattr(redis_link, "_REFILL_S", 600)
    monkeypatch.setattr("warmroute.cluster.shared_response_store._PUT_WAIT_S", 60)
    made = [Replica(redis.url) for _ in range(3)]
    for replica in made:
        await replica.beat()
    yield made
    for replica in made:
        await replica.link.close()


def end_refill(replicas):
    for replica in replicas:
        replica.link._refilled_at = 0


def used_bytes(redis):
    with redis.client() as client:
        return sum(
            client.memory_usage(key, samples=0)
            for key in client.keys("*:turns:*") + client.keys("*:response:*")
        )


async def test_a_chain_over_replicas_is_linear_and_outlives_its_start(redis, replicas):
    turns, sizes = [], []
    for number in range(100):
        store = replicas[number % 2].store
        if turns:
            assert (await store.get_with_turns("red", turns[-1].response_id))[1] == turns
        turns = [*turns, StoredTurn(f"resp_{number}", b"[%d%b]" % (number, b" " * 1000))]
        await store.put("red", f"resp_{number}", b"record", turns)
        sizes += [used_bytes(redis)] if number in (49, 99) else []
    assert sizes[1] < 2.2 * sizes[0]
    for number in range(99):
        assert await replicas[number % 2].store.delete("red", f"resp_{number}")
    for replica in replicas:
        await replica.beat()
    assert await replicas[2].store.get_with_turns("red", "resp_99") == (b"record", turns)
    redis.empty()
    await replicas[1].beat()
    await replicas[2].beat()
    end_refill(replicas)
    assert await replicas[2].store.get_with_turns("red", "resp_99") == (b"record", turns)
    assert await replicas[1].store.delete("red", "resp_99")
    await replicas[1].beat()
    with redis.client() as client:
        assert not client.keys("*:turns:*")


async def test_turns_that_redis_has_evicted_are_written_again(redis, replicas):
    turns = [StoredTurn("resp_1", b"[1]"), StoredTurn("resp_2", b"[2]")]
    await replicas[0].store.put("red", "resp_1", b"record", turns[:1])
    with redis.client() as client:
        client.delete(*client.keys("*:turns:*"))
    assert await replicas[1].store.get_with_turns("red", "resp_1") is None
    await replicas[0].store.put("red", "resp_2", b"record", turns)
    assert await replicas[1].store.get_with_turns("red", "resp_2") == (b"record", turns)


@pytest.mark.parametrize("loss", ["flush", "snapshot"])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
async def test_what_was_deleted_is_never_served_again(redis, replicas, loss, order):
    maker, deleter, _ = replicas
    for response_id in ("kept", "gone"):
        await maker.store.put("red", response_id, b"record")
    if loss == "snapshot":
        with redis.client() as client:
            client.save()
    assert await deleter.store.delete("red", "gone")
    if loss == "snapshot":
        redis.kill()
        redis.start()
    else:
        redis.empty()
    for index in order:
        assert 200 not in [await replica.status("gone") for replica in replicas]
        await replicas[index].beat()
    end_refill(replicas)
    for replica in replicas:
        assert (await replica.status("kept"), await replica.status("gone")) == (200, 404)


async def test_a_replica_that_missed_reports_finds_the_tombstones(redis, replicas):
    maker, deleter, other = replicas
    await maker.store.put("red", "gone", b"record")
    await deleter.store.delete("red", "gone")
    maker.store.note_missed_reports()
    await maker.beat()
    redis.empty()  # and the deleter has stopped for good
    await maker.beat()
    await other.beat()
    end_refill(replicas)
    assert (maker.cache.used_bytes, await other.status("gone")) == (0, 404)


async def test_a_new_response_is_served_during_a_refill(redis, replicas):
    redis.empty()
    for replica in replicas:
        await replica.beat()
    await replicas[0].store.put("red", "new", b"record")
    assert await replicas[1].status("new") == 200


@pytest.mark.parametrize("room_bytes", [600_000, -100_000])
async def test_a_full_redis_shows_on_every_replica_and_heals(redis, replicas, caplog, room_bytes):
    maker, other, _ = replicas
    await maker.store.put("red", "old", b"record")
    with redis.client() as client:
        client.config_set("maxmemory", client.info("memory")["used_memory"] + room_bytes)
        for number in range(14):
            await maker.store.put(
                "red", str(number), b"record", [StoredTurn(str(number), b"secret" * 17_000)]
            )
        # Redis frees its clients' buffers on a timer, which can make room for one more of that size.
        await maker.store.put("red", "14", b"record", [StoredTurn("14", b"secret" * 400_000)])
        assert [await replica.status("14") for replica in (maker, other)] == [503, 503]
        assert (maker.link.refuses_writes, other.link.refuses_writes) == (True, True)
        assert ("refuses writes" in caplog.text, "secret" in caplog.text) == (True, False)
        assert await other.status("old") == 200
        assert await maker.store.delete("red", "13")
        client.config_set("maxmemory", 0)
    await maker.beat()
    assert await other.status("14") == 200
    deadline = time.monotonic() + 60
    while maker.link.refuses_writes and time.monotonic() < deadline:
        time.sleep(0.2)
        await maker.beat()
    assert (maker.link.refuses_writes, await other.status("13")) == (False, 404)


async def test_a_response_refused_by_a_briefly_full_redis_is_not_unknown(redis, replicas, monkeypatch):
    monkeypatch.setattr(redis_link, "_BEHIND_MS", 600_000)
    maker, other, _ = replicas
    with redis.client() as client:
        client.execute_command("ACL", "SETUSER", "default", "-eval")
        client.config_set("maxmemory", 1)
        await maker.store.put("red", "new", b"record")
        client.config_set("maxmemory", 0)
    assert await other.status("new") == 503
    await maker.beat()
    assert await other.status("new") == 200


async def test_a_bare_record_of_the_first_release_opens(redis, replicas):
    record = b'{"format":1,"items":[],"response":{}}'
    with redis.client() as client:
        client.set("warmroute:v1:response:red:resp_1", record)
    assert await replicas[0].store.get_with_turns("red", "resp_1") == (record, [])


async def test_it_works_where_info_is_forbidden(redis, replicas):
    with redis.client() as client:
        client.execute_command("ACL", "SETUSER", "default", "-info")
    await replicas[0].beat()
    await replicas[0].store.put("red", "new", b"record")
    assert (replicas[0].link.up, await replicas[0].status("new")) == (True, 200)


async def test_what_redis_evicts_is_served_by_its_maker(redis, replicas, caplog):
    maker, other, _ = replicas
    turns = {str(number): [StoredTurn(str(number), b"x" * 80_000)] for number in range(80)}
    with redis.client() as client:
        client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", "4mb")
        for name, conversation in turns.items():
            await maker.store.put("red", name, b"r" * 10_000, conversation)
            await maker.beat()
        client.config_set("maxmemory", 0)
        client.delete("warmroute:v1:response:red:0")
    await maker.beat()
    end_refill(replicas)
    for name, conversation in turns.items():
        assert await maker.store.get_with_turns("red", name) == (b"r" * 10_000, conversation)
    assert "noeviction" in caplog.text
    await maker.beat()
    await other.beat()
    end_refill(replicas)
    assert await other.store.get_with_turns("red", "0") == (b"r" * 10_000, turns["0"])


async def test_after_a_failover_it_finds_the_new_primary(redis):
    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):  # as a Service does: an open connection stays where it is
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    primary = redis
    with RedisServer(flags=["--replicaof", "127.0.0.1", str(redis.port)]) as standby, redis.client() as old:
        old.config_set("repl-diskless-sync-delay", 0)
        async with await asyncio.start_server(relay, "127.0.0.1", 0) as service:
            one = Replica(f"redis://127.0.0.1:{service.sockets[0].getsockname()[1]}")
            await one.beat()
            await one.store.put("red", "old", b"record")
            wait_until(lambda: old.info("replication").get("slave0", {}).get("state") == "online")
            waiting = asyncio.create_task(one.link.reports_after(b"0-0"))
            await asyncio.sleep(0.05)
            old.execute_command("FAILOVER")
            wait_until(lambda: old.info("replication").get("master_link_status") == "up")
            primary = standby
            await one.beat()
            with contextlib.suppress(RedisDownError):
                await waiting
            await one.store.put("red", "new", b"record")
            end_refill([one])
            assert (one.link.up, await one.status("old"), await one.status("new")) == (True, 200, 200)
            await one.link.close()


async def test_a_redis_cluster_is_named_as_the_cause(caplog):
    with RedisServer(flags=["--cluster-enabled", "yes", "--cluster-port", str(free_port())]) as server:
        one = Replica(server.url)
        await one.beat()
        await one.link.close()
    assert not one.link.up and "cluster mode, which is not supported" in caplog.text
