"""Replicas in one process, with the real scheduler and fleet, on a real redis-server."""

import asyncio
import contextlib
import logging
import time
from array import array
from types import SimpleNamespace

import pytest

from tests.support.cluster import free_port
from tests.support.fleets import Bench, reaches, until
from tests.support.redis import RedisServer
from warmroute.cluster.replica import Replica
from warmroute.errors import Fault, RequestError, SetupError
from warmroute.fleet.adapters import Adapter
from warmroute.routing.cache.keys import ANY_MODEL, KeyCache, root_key
from warmroute.routing.job import Job
from warmroute.settings import ServerSettings, Settings, TenantSettings
from warmroute.tenants.access import Tenant
from warmroute.tenants.quotas import Quotas

PASSWORD = "s3cret/with@odd#signs"


@pytest.fixture
def redis():
    with RedisServer(password=PASSWORD) as server:
        yield server


@pytest.fixture
async def bench(tmp_path, redis, caplog):
    caplog.set_level(logging.DEBUG)
    async with Bench(tmp_path) as bench:
        yield bench
    logged = caplog.get_records("call")
    assert not [record for record in logged if "s3cret" in record.getMessage() or record.exc_info]


async def replica(bench, url, *workers, model="tiny", **server):
    """With workers, it has a fleet and a scheduler too."""
    tenant = TenantSettings(name="red", keys=["k"], max_concurrency=1)
    settings = Settings(server=ServerSettings(redis=url, **server), models=[], tenants=[tenant])
    quotas = Quotas(settings)
    shared = Replica(settings.server.redis, settings.server, quotas)
    made = SimpleNamespace(shared=shared, store=shared.store, quotas=quotas, settings=settings)
    if workers:
        made.fleet, made.scheduler = await bench.fleet(*workers), bench.scheduler
        shared.attach(model, made.scheduler, made.fleet, lambda: None)
    await shared.start()
    bench.push_async_callback(shared.close)
    return made


async def settled(look_up, *arguments):
    """Retries as a client would."""
    for _ in range(400):
        try:
            return await look_up(*arguments)
        except RequestError as error:
            assert (error.fault, error.retry_after_s) == (Fault.UNAVAILABLE, 2)
        await asyncio.sleep(0.05)
    raise AssertionError("it stayed unavailable")


def states(made):
    return {url: str(worker.state) for url, worker in made.fleet.workers.items()}


def is_limited(made):
    try:
        made.quotas.open(Tenant(name="red"), time.monotonic()).settle(0, 0, time.monotonic())
    except RequestError:
        return True
    return False


async def test_a_dispatch_is_load_and_cache_on_the_other_replica(bench, redis):
    stock = await bench.stock()
    ours, theirs = await replica(bench, redis.url, stock), await replica(bench, redis.url, stock)
    await until(lambda: ours.fleet.ready and theirs.fleet.ready)
    prefix = KeyCache().prefix(root_key(ANY_MODEL, None, None), array("I", range(513)))
    lease = ours.scheduler.submit(Job(prefix=prefix, max_tokens=1), time.monotonic())
    ours.shared.changed()
    [target] = theirs.scheduler.targets
    await until(lambda: target.peer_inflight == 1)
    assert target.index.cached_tokens(prefix) == 512
    ours.scheduler.release(lease, time.monotonic(), ran=True)
    await until(lambda: target.peer_inflight == 0)
    assert lease.target.peer_inflight == 0


async def test_a_replica_that_leaves_frees_its_tenants_places(bench, redis):
    ours = await replica(bench, redis.url)
    async with contextlib.AsyncExitStack() as life:
        (await replica(life, redis.url)).quotas.open(Tenant(name="red"), time.monotonic())
        await until(lambda: is_limited(ours))
    await until(lambda: ours.shared.redis.peer_count == 0, timeout_s=2)  # sooner than its silence would tell
    assert not is_limited(ours)


async def test_admin_changes_reach_every_replica_and_outlive_an_emptied_redis(bench, redis):
    kept, drained, removed, added = [await bench.stock() for _ in range(4)]
    first = await replica(bench, redis.url, kept, drained, removed)
    second = await replica(bench, redis.url, kept, drained, removed)
    await first.shared.change_worker("tiny", "add", added.url, None)
    await first.shared.change_worker("tiny", "drain", drained.url + "/v1", None)
    await second.shared.change_worker("tiny", "remove", removed.url, None)
    wanted = {kept.url: "ready", drained.url: "draining", added.url: "ready"}
    await until(lambda: states(first) == states(second) == wanted)

    redis.empty()
    late = await replica(bench, redis.url, kept, drained, removed)
    await until(lambda: states(late) == wanted and first.shared.redis.losses == 1, lambda: states(late))

    await late.shared.change_worker("tiny", "undrain", drained.url, None)
    await reaches(first.fleet.workers[drained.url], "ready")
    with pytest.raises(RequestError, match="not one of the workers"):
        await late.shared.change_worker("tiny", "drain", removed.url, None)


async def test_a_drain_outlasts_a_rename_for_late_replicas_too(bench, redis):
    kept, drained = await bench.stock(), await bench.stock()
    first = await replica(bench, redis.url, kept, drained)
    await first.shared.change_worker("tiny", "drain", drained.url, None)
    first.shared.rename("tiny", "stable")
    late = await replica(bench, redis.url, kept, drained, model="stable")
    await until(lambda: states(first) == states(late) == {kept.url: "ready", drained.url: "draining"})
    await late.shared.change_worker("stable", "undrain", drained.url, None)
    await reaches(first.fleet.workers[drained.url], "ready")


async def test_a_reload_lifts_a_removal_for_late_replicas_too(bench, redis):
    kept, removed = await bench.stock(), await bench.stock()
    first = await replica(bench, redis.url, kept, removed)
    await first.shared.change_worker("tiny", "remove", removed.url, None)
    first.fleet.reconfigure(bench.settings(kept, removed))
    first.shared.reconfigure(first.settings.server)
    await first.shared.change_worker("tiny", "drain", kept.url, None)
    late = await replica(bench, redis.url, kept, removed)
    await until(lambda: states(first) == states(late) == {kept.url: "draining", removed.url: "ready"})


async def test_what_happens_while_redis_is_gone_is_shared_when_it_returns(bench, redis):
    stock = await bench.stock()
    redis.kill()
    ours, theirs = await replica(bench, redis.url, stock), await replica(bench, redis.url, stock)
    assert ours.shared.redis.is_up is False
    await ours.shared.change_worker("tiny", "drain", stock.url, None)
    await ours.store.put("red", "resp_1", b"record")
    with pytest.raises(RequestError, match="Redis is down"):
        await theirs.store.get("red", "resp_1")
    redis.start()
    assert await settled(theirs.store.get, "red", "resp_1") == b"record"
    await until(lambda: states(theirs) == {stock.url: "draining"} and theirs.shared.redis.peer_count == 1)


async def test_a_refill_restores_responses_but_not_deleted_ones(bench, redis):
    ours, theirs = await replica(bench, redis.url), await replica(bench, redis.url)
    await ours.store.put("red", "kept", b"record")
    kept_bytes = ours.shared.stored_bytes
    await ours.store.put("red", "deleted", b"record")
    assert (await theirs.store.get("blue", "kept"), await theirs.store.delete("blue", "kept")) == (
        None,
        False,
    )
    assert await theirs.store.delete("red", "deleted")
    await until(lambda: ours.shared.stored_bytes == kept_bytes)
    redis.empty()
    assert await settled(theirs.store.get, "red", "kept") == b"record"
    assert await settled(theirs.store.get, "red", "deleted") is None


async def test_all_keys_are_versioned_expiring_and_bounded(bench, redis):
    stock = await bench.stock()
    ours = await replica(bench, redis.url, stock, response_store_mib=1, response_ttl_s=100)
    await ours.shared.change_worker("tiny", "drain", stock.url, None)
    for number in range(5):
        await ours.store.put("red", str(number), bytes(400_000))
    names = ("epoch", "spare", "reports", "workers", "response:red:3", "response:red:4")
    keys = {f"warmroute:v1:{name}".encode() for name in names}
    with redis.client() as client:
        await until(lambda: set(client.keys()) == keys and all(client.ttl(key) > 0 for key in keys))
        assert client.ttl("warmroute:v1:response:red:4") <= 100


async def test_entries_that_cannot_be_read_are_passed_over(bench, redis):
    stock = await bench.stock()
    ours = await replica(bench, redis.url, stock)
    with redis.client() as client:
        client.xadd("warmroute:v1:reports", {b"\xff": b"\xc1 garbage"})
        client.hset("warmroute:v1:workers", "field", b"\xff{")
    theirs = await replica(bench, redis.url, stock)
    await theirs.shared.change_worker("tiny", "drain", stock.url, None)
    await until(lambda: states(ours) == {stock.url: "draining"} and ours.shared.redis.peer_count == 1)


async def test_adapters_in_a_later_format_or_of_other_models_stay_on_redis(bench, redis):
    foreign = {
        b'["tiny","blue"]': b'{"format":2}',
        b'["other","red"]': b'{"format":1,"model":"other","name":"red","path":"/red","version":1}',
    }
    with redis.client() as client:
        client.hset("warmroute:v1:adapters", mapping=foreign)
        ours = await replica(bench, redis.url, await bench.stock())
        ours.fleet.adapters.merge(Adapter("blue", None, 1))
        ours.fleet.adapters.merge(Adapter("green", None, 2))
        await ours.shared.share_admin_changes()
        assert client.hgetall("warmroute:v1:adapters") == foreign | {
            b'["tiny","green"]': b'{"format":1,"model":"tiny","name":"green","path":null,"version":2}'
        }


async def test_tls_and_unix_sockets_work_and_bad_credentials_do_not(bench):
    with RedisServer(password=PASSWORD, tls=True) as secure:
        await (await replica(bench, secure.url)).store.put("red", "resp_1", b"record")
        assert await (await replica(bench, secure.unix_url)).store.get("red", "resp_1") == b"record"
        untrusted, wrong_password = secure.url.partition("?")[0], secure.url.replace("s3cret", "s3cret2")
        for url in (untrusted, wrong_password):
            assert (await replica(bench, url)).shared.redis.is_up is False


@pytest.mark.parametrize(
    "url",
    [
        "s3cret@127.0.0.1:{port}",
        "http://:s3cret@127.0.0.1:{port}",
        "redis://:s3cret/x@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}#s3cret@127.0.0.1",
        "redis://127.0.0.1:{port}?pasword=s3cret",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    settings = Settings(server=ServerSettings(redis=url.format(port=free_port())), models=[])
    with pytest.raises(SetupError, match="redis must be") as refusal:
        Replica(settings.server.redis, settings.server, Quotas(settings))
    assert "s3cret" not in str(refusal.value)
