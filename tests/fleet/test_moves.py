"""What the fleet tells the scheduler about moving KV, and whom it lets a request name as a source."""

import asyncio

import pytest

from tests.support.fleets import Bench, reaches, rounds, until
from warmroute.fleet.engines.worker_request import Pull
from warmroute.routing.capabilities import Capabilities
from warmroute.routing.target import Target


@pytest.fixture
async def bench(tmp_path):
    async with Bench(tmp_path) as bench:
        await bench.fleet()  # for its render_version
        yield bench


async def with_add_on(bench, ranks=1, **told):
    info = {"render_version": bench.renderer.render_version, "boot_id": "a", "checks_lease": True, **told}
    return await bench.stock(ranks=ranks, overrides={"/warmroute/info": info})


async def source(bench, **changes):
    stock = await with_add_on(bench, peer_pull={"host": None, "port": 5600})
    fleet = await bench.fleet(stock, **changes)
    worker = await reaches(fleet.workers[stock.url], "ready")
    assert worker.pull_source(None) == Pull("127.0.0.1", 5600)
    return fleet, stock, worker


async def test_what_a_worker_tells_reaches_its_targets(bench):
    channel = {"host": "10.0.0.7", "port": 5600}
    stock = await with_add_on(bench, ranks=2, max_sequences=8, role="both", peer_pull=channel)
    worker = await bench.judged(stock, "ready")
    expected = Capabilities(
        max_sequences=8, role="both", peer_pull=True, kv_format=worker.capabilities.kv_format
    )
    assert [target.capabilities for target in worker.targets] == [expected, expected]
    assert [worker.pull_source(rank) for rank in (0, 1, 2)] == [
        Pull("10.0.0.7", 5600),
        Pull("10.0.0.7", 5601),
        None,
    ]


async def test_a_stock_worker_is_no_source(bench):
    worker = await bench.judged(await bench.stock(), "ready")
    assert (worker.pull_source(None), worker.targets[0].capabilities.peer_pull) == (None, False)


async def test_a_side_channel_on_another_machines_loopback_is_never_named(bench, monkeypatch):
    stock = await with_add_on(bench, peer_pull={"host": "localhost", "port": 5600})
    monkeypatch.setattr("warmroute.fleet.client.address.is_loopback", lambda host: host == "localhost")
    worker = await bench.judged(stock, "ready")
    assert worker.pull_source(None) is None
    assert any("its own loopback" in warning for warning in worker.warnings)


async def test_a_failed_request_puts_a_source_in_doubt_until_it_has_been_probed(bench):
    _, _, worker = await source(bench)
    worker.note_failure("closed without a reply")
    assert (worker.pull_source(None), worker.targets[0].doubted, worker.state) == (None, True, "ready")
    await until(lambda: worker.pull_source(None) and not worker.targets[0].doubted)


async def test_a_source_whose_probes_are_late_is_in_doubt_though_it_still_serves(bench):
    _, stock, worker = await source(bench, stall_timeout_s=0.2)
    stock.overrides["/health"] = asyncio.Event().wait
    await until(lambda: worker.targets[0].doubted)
    await rounds(stock, 2)
    assert (worker.pull_source(None), worker.state) == (None, "ready")


async def test_a_drained_worker_stays_a_source_for_as_long_as_it_lives(bench):
    fleet, stock, worker = await source(bench)
    fleet.drain(stock.url)
    (target,) = worker.targets
    assert (target.available, target.draining, bool(worker.pull_source(None))) == (False, True, True)
    await stock.stop()
    await until(lambda: not target.draining)
    assert worker.pull_source(None) is None


async def test_a_removed_worker_stays_until_its_kv_has_been_read(bench, monkeypatch):
    fleet, stock, _ = await source(bench)
    monkeypatch.setattr(Target, "lent", 1)
    fleet.remove(stock.url)
    await rounds(stock, 2)
    assert fleet.workers[stock.url].describe()["inflight"] == 1
    monkeypatch.undo()
    await until(lambda: not fleet.workers)


@pytest.mark.parametrize(("role", "is_listed"), [("prefill", True), ("both", True), ("prefill", False)])
async def test_a_prefill_worker_alone_makes_no_fleet_ready(bench, role, is_listed):
    stock = await with_add_on(bench, role=role)
    fleet = await (bench.fleet(prefill_worker=[stock.url]) if is_listed else bench.fleet(stock))
    worker = await reaches(fleet.workers[stock.url], "ready")
    assert (worker.targets[0].capabilities.role, worker.targets[0].available) == ("prefill", True)
    assert not fleet.ready and "only prefills" in fleet.refusal().message


@pytest.mark.parametrize(
    ("told", "reason"),
    [
        ({"role": "decode"}, "--role prefill"),
        ({}, "--role prefill"),
        ({"role": "prefill", "render_version": "r0-x"}, "r0-x"),
    ],
)
async def test_a_prefill_worker_is_verified_like_any_other(bench, told, reason):
    stock = await with_add_on(bench, **told)
    fleet = await bench.fleet(prefill_worker=[stock.url])
    worker = await reaches(fleet.workers[stock.url], "mismatch")
    assert reason in worker.reason and not any(target.available for target in worker.targets)


async def test_kv_never_moves_between_other_weights_or_releases(bench):
    stocks = [await with_add_on(bench, weights_id=weights) for weights in ("old", "old", "new", "old")]
    stocks[3].overrides["/version"] = {"version": "0.35.0"}
    fleet = await bench.fleet(*stocks)
    workers = [await reaches(fleet.workers[stock.url], "ready") for stock in stocks]
    first, *others = [worker.targets[0].capabilities.kv_format for worker in workers]
    assert [other == first for other in others] == [True, False, False]


async def test_a_cache_and_a_tier_that_are_told_in_tokens_reach_the_index(bench):
    page = 'vllm:cache_config_info{block_size="16",kv_cache_size_tokens="1600"} 1\n'
    page += 'vllm:kv_offload_config_info{cpu_num_chunks="50",cpu_blocks_per_chunk="4"} 1\n'
    worker = await bench.judged(await bench.stock(overrides={"/metrics": page}), "ready")
    row = worker.describe()
    assert (row["capacity_blocks"], row["ranks"][0]["cpu_tier_capacity_tokens"]) == (100, 3200)


async def test_kv_never_moves_between_workers_with_other_weights_under_one_adapter_name(bench):
    stocks = [await with_add_on(bench, role=role) for role in ("prefill", "decode", "decode")]

    def hold(stock, path):
        base = bench.renderer.settings.served_name
        stock.overrides["/v1/models"] = {"data": [{"id": base}, {"id": "blue", "parent": base, "root": path}]}

    for stock, path in zip(stocks, ("/v1", "/v1", "/v2"), strict=True):
        hold(stock, path)
    fleet = await bench.fleet(*stocks)
    workers = [await reaches(fleet.workers[stock.url], "ready") for stock in stocks]
    first, *others = [worker.targets[0].capabilities.kv_format for worker in workers]
    assert [other == first for other in others] == [True, False]
    assert any("adapter 'blue' from different paths" in warning for warning in workers[0].warnings)

    hold(stocks[2], "/v1")
    await until(lambda: len({worker.targets[0].capabilities.kv_format for worker in workers}) == 1)
    assert not any("different paths" in warning for warning in workers[0].warnings)


@pytest.mark.parametrize(
    ("told", "cause"), [({}, "--role decode"), ({"role": "decode", "weights_id": "new"}, "differ in weights")]
)
async def test_a_prefill_worker_that_no_worker_can_take_over_from_is_reported(bench, told, cause):
    prefiller, other = await with_add_on(bench, role="prefill"), await with_add_on(bench, **told)
    fleet = await bench.fleet(other, prefill_worker=[prefiller.url])
    worker, _ = [await reaches(fleet.workers[stock.url], "ready") for stock in (prefiller, other)]
    assert any("gets no prompts" in warning and cause in warning for warning in worker.warnings)

    decoder = await with_add_on(bench, role="decode")
    fleet.add(decoder.url)
    await reaches(fleet.workers[decoder.url], "ready")
    assert not any("gets no prompts" in warning for warning in worker.warnings)


async def test_the_size_of_a_tier_is_not_guessed_and_is_read_once_the_worker_tells_it(bench):
    def sizes():
        [rank] = worker.describe()["ranks"]
        return rank["cpu_tier_tokens"], rank["cpu_tier_capacity_tokens"]

    stock = await with_add_on(bench, cpu_tier_bytes=1 << 30)
    stock.overrides["/metrics"] = "vllm:num_requests_running 0\n"
    worker = await bench.judged(stock, "ready")
    worker.targets[0].index.store_in_tier([1, 2], [1, 2])
    assert sizes() == (32, None)
    stock.overrides["/metrics"] += (
        'vllm:kv_offload_config_info{cpu_num_chunks="50",cpu_blocks_per_chunk="4"} 1\n'
    )
    stock.overrides["/metrics"] += "vllm:kv_offload_cpu_cache_resident_perc 0.25\n"
    await until(lambda: sizes() == (800, 3200))
