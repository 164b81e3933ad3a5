import asyncio
import socket
from types import SimpleNamespace

import pytest

from tests.support.fleets import Bench, OpenRequest, reaches, rounds, until
from warmroute.errors import Fault, RequestError, SetupError
from warmroute.fleet.client.address import EventSource, parse_address
from warmroute.fleet.discovery import roster
from warmroute.fleet.discovery.pods import Place
from warmroute.settings import ModelSettings


@pytest.fixture
async def bench(tmp_path):
    async with Bench(tmp_path) as bench:
        yield bench


@pytest.fixture
def dns(monkeypatch):
    """The addresses of every name; none makes the look-up fail."""
    addresses = []

    async def look_up(host):
        if not addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return list(addresses)

    monkeypatch.setattr(roster, "_look_up", look_up)
    return addresses


def states(fleet):
    return {url: worker.state for url, worker in fleet.workers.items()}


async def test_drain_and_undrain(bench):
    stock = await bench.stock()
    fleet = await bench.fleet(stock, stock.url + "/v1")
    worker = await reaches(fleet.workers[stock.url], "ready")
    fleet.drain(stock.url + "/")
    fleet.reconfigure(bench.settings(stock))
    assert (states(fleet), fleet.ready, worker.targets[0].available) == (
        {stock.url: "draining"},
        False,
        False,
    )
    fleet.undrain(stock.url)
    assert (fleet.ready, worker.targets[0].available) == (True, True)


async def test_a_worker_whose_events_ended_during_a_drain_returns_only_after_a_probe(bench):
    stock = await bench.stock()
    fleet = await bench.fleet(stock)
    worker = await reaches(fleet.workers[stock.url], "ready")
    fleet.drain(stock.url)
    worker.ranks[0].feed = SimpleNamespace(was_lost=True)
    fleet.undrain(stock.url)
    worker.ranks[0].feed = None
    assert (worker.state, worker.targets[0].available) == ("down", False)
    await reaches(worker, "ready")


async def test_a_removed_worker_finishes_its_requests(bench):
    stock = await bench.stock()
    fleet = await bench.fleet(stock)
    request = OpenRequest(await reaches(fleet.workers[stock.url], "ready"))
    fleet.remove(stock.url)
    await rounds(stock, 3)
    assert (states(fleet), fleet.ready, request.aborted) == ({stock.url: "draining"}, False, None)
    request.end()
    await until(lambda: not fleet.workers and not bench.scheduler.targets)
    fleet.add(stock.url)
    await until(lambda: fleet.ready)


async def test_a_reload_follows_the_file_and_keeps_added_workers(bench):
    kept, dropped, added, new = [await bench.stock() for _ in range(4)]
    fleet = await bench.fleet(kept, dropped)
    targets = (await reaches(fleet.workers[kept.url], "ready")).targets
    fleet.add(added.url)
    with pytest.raises(SetupError, match="worker"):
        fleet.reconfigure(bench.settings(new, "nonsense"))
    assert set(fleet.workers) == {kept.url, dropped.url, added.url}
    fleet.reconfigure(bench.settings(kept, new))
    await until(lambda: states(fleet) == dict.fromkeys((kept.url, added.url, new.url), "ready"))
    assert fleet.workers[kept.url].targets == targets


async def test_bad_changes_are_refused(bench):
    fleet = await bench.fleet()
    for change in (fleet.drain, fleet.undrain, fleet.remove):
        with pytest.raises(RequestError) as caught:
            change("http://127.0.0.1:1")
        assert caught.value.fault is Fault.NOT_FOUND
    for arguments, param in ((["gpu1"], "url"), (["http://127.0.0.1:1", "5557"], "kv_events")):
        with pytest.raises(RequestError) as caught:
            fleet.add(*arguments)
        assert caught.value.param == param
    assert not fleet.workers


async def test_adapters_are_followed(bench):
    first, second = await bench.stock(), await bench.stock()
    fleet = await bench.fleet(first, second)
    await until(lambda: set(states(fleet).values()) == {"ready"})
    second.adapters.append("blue")
    await until(lambda: fleet.adapters.names == {"blue": {second.url}})


async def test_a_name_is_looked_up_by_the_system(bench):
    stock = await bench.stock()
    fleet = await bench.fleet(f"dns+http://localhost:{stock.port}")
    await until(lambda: states(fleet) == {stock.url: "ready"})


async def test_workers_follow_dns_and_outlive_its_failure(bench, dns):
    first = await bench.stock()
    second = await bench.stock(host="127.0.0.2", port=first.port)
    name = f"dns+http://workers:{first.port}"
    fleet = await bench.fleet(name)
    assert "has no address yet" in fleet.refusal().message
    dns += [first.host, second.host]
    await until(lambda: states(fleet) == {first.url: "ready", second.url: "ready"})
    dns.clear()
    await rounds(first, 12)
    assert states(fleet) == {first.url: "ready", second.url: "ready"}
    dns.append(second.host)
    await until(lambda: states(fleet) == {second.url: "ready"})
    fleet.remove(second.url)
    dns.append(first.host)
    await until(lambda: states(fleet) == {first.url: "ready"})
    fleet.remove(name)
    assert not fleet.workers


async def test_a_fleet_is_known_once_its_first_list_of_pods_is_read_and_checked(bench, monkeypatch):
    listed = asyncio.Event()
    stock = await bench.stock()

    async def watch(self):
        await listed.wait()
        self._on_answer([Place(stock.host, stock.port)])

    monkeypatch.setattr("warmroute.fleet.discovery.kubernetes.PodWatch._keep_watching", watch)
    fleet = await bench.fleet("k8s+http://vllm.models:8000")
    await asyncio.sleep(0.2)
    assert not fleet.is_known.is_set()
    listed.set()
    await fleet.is_known.wait()
    assert fleet.ready


async def test_a_name_that_cannot_be_looked_up_delays_nothing(bench, dns):
    fleet = await bench.fleet("dns+http://workers:8000")
    await asyncio.wait_for(fleet.is_known.wait(), 10)


def test_naming_a_workers_events_keeps_its_password():
    members = roster.Roster(ModelSettings(model="m", worker=["http://user:secret@127.0.0.1:1"]))
    members.add(roster.Entry(parse_address("http://127.0.0.1:1"), EventSource("tcp://*:5557")))
    [entry] = members.members().values()
    assert entry.events and entry.address.basic_authorization


async def test_an_added_service_needs_its_namespace(bench):
    fleet = await bench.fleet()
    with pytest.raises(RequestError, match=r"SERVICE\.NAMESPACE"):
        fleet.add("k8s+http://vllm:8000")
