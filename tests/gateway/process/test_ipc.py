import tempfile
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from warmroute.gateway.process.ipc import ProcessGroup

ODD_LABEL = 'a "b" {c}\r\n# d'


def page(number):
    registry = CollectorRegistry()
    Counter("requests", "Requests.", ["model"], registry=registry).labels(ODD_LABEL).inc(number + 1)
    Gauge("up", "Up.", registry=registry).set(number)
    Histogram("wait_seconds", "Wait.", registry=registry).observe(1)
    return generate_latest(registry)


@pytest.fixture
async def two_of_three():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's path
        started = [ProcessGroup(Path(folder), number, 3) for number in range(2)]
        await started[0].start({"metrics": lambda _: page(0), "request": lambda _: b""})
        await started[1].start({"metrics": lambda _: page(1), "request": lambda text: text.encode() * 10**5})
        yield started
        for processes in started:
            await processes.close()


async def test_only_those_that_know_answer(two_of_three):
    assert await two_of_three[0].ask("request", "é-id") == {1: "é-id".encode() * 10**5}


async def test_one_page_holds_each_family_once_with_every_process(two_of_three):
    families = list(text_string_to_metric_families((await two_of_three[1].metrics()).decode()))
    by_name = {family.name: family for family in families}
    assert len(by_name) == len(families)
    assert [(sample.labels, sample.value) for sample in by_name["requests"].samples] == [
        ({"process": "0", "model": ODD_LABEL}, 1),
        ({"process": "1", "model": ODD_LABEL}, 2),
    ]
    assert [sample.labels for sample in by_name["up"].samples] == [{"process": "0"}, {"process": "1"}]
    assert by_name["wait_seconds"].type == "histogram"


async def test_a_lone_process_adds_no_label():
    alone = ProcessGroup()
    await alone.start({"metrics": lambda _: b"up 1\n"})
    assert await alone.metrics() == b"up 1\n"
