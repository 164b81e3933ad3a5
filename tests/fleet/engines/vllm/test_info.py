import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from tests.support.shared import shared_path
from warmroute.fleet.client.address import EventSource, parse_address
from warmroute.fleet.client.probe import Answer, ProbeError
from warmroute.fleet.engines.info import CacheShape, RankLoad
from warmroute.fleet.engines.metrics_page import read_labels, read_start_time
from warmroute.fleet.engines.vllm.info import LOAD_METRICS, read_info
from warmroute.settings import RenderSettings

MODELS = {"data": [{"id": "m"}]}


class Recording:
    """Answers in place of a Prober."""

    def __init__(self, bodies, url="http://gpu1:8000"):
        self.address = parse_address(url)
        self._bodies = {"/v1/models": MODELS, **bodies}

    async def ask(self, path):
        body = self._bodies.get(path)
        text = body if isinstance(body, str) else json.dumps(body)
        return Answer(path, 404 if body is None else 200, text.encode())

    async def info(self, model="m", events=None):
        return await read_info(self, RenderSettings(model=model), events)


@pytest.mark.parametrize(("version", "generated"), [("0.32.0", 331), ("0.35.0", 377)])
async def test_facts_of_recorded_vllm(version, generated):
    lines = shared_path(f"vllm/captures/http-{version}.jsonl").read_text().splitlines()
    bodies = {each["path"]: each["body"] for each in map(json.loads, lines) if each.get("method") == "GET"}
    bodies["/metrics"] = shared_path(f"vllm/captures/metrics-{version}.txt").read_text()
    info = await Recording(bodies, "http://127.0.0.1:18000").info("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (info.vllm_version, info.model.context_tokens, info.add_on) == (version, 4096, None)
    assert info.cache == CacheShape(32, 512, is_reported=True, prefix_caching=True)
    assert info.boot == pytest.approx(1.798173e9, abs=1000)
    assert (info.ranks[0].endpoint[:16], info.ranks[0].topic) == ("ipc://RUN_DIR/kv", "kv")
    assert LOAD_METRICS.read(bodies["/metrics"].encode()) == {0: RankLoad(generated_tokens=generated)}


@given(st.lists(st.integers(0, 10**7), min_size=1, max_size=9), st.text(st.characters(codec="utf-8")))
def test_loads_are_read_as_the_official_client_writes_them(counts, model_name):
    registry = CollectorRegistry()
    for name, offset in (("vllm:num_requests_waiting_by_reason", 1), ("vllm:num_requests_waiting", 0)):
        gauge = Gauge(name, "vllm:num_requests_waiting 9", ["engine", "model_name"], registry=registry)
        for rank, count in enumerate(counts):
            gauge.labels(rank, model_name).set(count + offset)
    assert [load.waiting for load in LOAD_METRICS.read(generate_latest(registry)).values()] == counts


@given(st.lists(st.sampled_from([b"vllm:kv_cache_usage_perc", b"vllm:cache_config_info", b"\n", b"{", b"}",
    b'engine="1"', b" ", b"NaN", b"-1", b"0.5", b"\xff", b"process_start_time_seconds"])))  # fmt: skip
def test_a_garbled_page_gives_no_error_and_no_impossible_figure(pieces):
    page = b"".join(pieces)
    assert all(load.kv_usage >= 0 for load in LOAD_METRICS.read(page).values())
    assert (read_start_time(page) or 0) >= 0
    assert set(read_labels(page, b"vllm:cache_config_info").values()) <= {"1"}


@pytest.mark.parametrize(
    ("labels", "blocks"),
    [
        ('num_gpu_blocks="200"', 100),
        ('num_gpu_blocks="200",kv_cache_size_tokens="960"', 100),  # a hybrid model states fewer tokens
        ('kv_cache_size_tokens="960"', 60),
    ],
)
async def test_capacity_is_for_one_rank(labels, blocks):
    page = 'vllm:num_requests_running{engine="0"} 0\nvllm:num_requests_running{engine="1"} 0\n'
    page += f'vllm:cache_config_info{{block_size="16",{labels}}} 1\n'
    info = await Recording({"/metrics": page}).info(events=EventSource("tcp://*:5557", "tcp://*:5600"))
    assert info.cache.capacity_blocks == blocks
    assert info.ranks[1] == EventSource("tcp://gpu1:5558", "tcp://gpu1:5601")


@pytest.mark.parametrize(
    ("publisher", "expected"),
    [
        ({"endpoint": "tcp://*:5557", "topic": "kv"}, EventSource("tcp://gpu1:5557", None, "kv")),
        (
            {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://127.0.0.1:5558"},
            EventSource("tcp://gpu1:5557"),
        ),
        ({"endpoint": "tcp://127.0.0.1:5557"}, None),  # here, that port could be another worker's
        ({"endpoint": "tcp://*:5557", "enable_kv_cache_events": False}, None),
        ({"endpoint": "inproc://kv"}, None),
        ("nonsense", None),
    ],
)
async def test_event_sources_of_a_remote_worker(publisher, expected):
    assert (await Recording({"/kv_event_sources": {"0": publisher}}).info()).ranks == {0: expected}


@pytest.mark.parametrize(
    ("cards", "name", "is_named"),
    [
        ([{"id": "other"}, {"id": "org/Big"}], "org/Big", True),
        ([{"id": "other"}, {"id": "chat", "root": "/models/big/"}], "chat", True),
        ([{"id": "blue", "parent": "chat"}, {"id": "chat", "root": "/models/x"}], "chat", False),
    ],
)
async def test_the_name_that_a_worker_knows_the_model_by(cards, name, is_named):
    model = (await Recording({"/v1/models": {"data": cards}}).info("org/Big")).model
    assert (model.name, model.is_named) == (name, is_named)


@pytest.mark.parametrize("body", ["<html>", {"data": []}, {"data": [{"id": 5}]}, None])
async def test_a_server_that_is_no_worker(body):
    with pytest.raises(ProbeError, match="/v1/models"):
        await Recording({"/v1/models": body}).info()
