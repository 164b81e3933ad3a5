import asyncio
import errno
import os
import socket

import pytest

from tests.support.fleets import Bench, OpenRequest, reaches, rounds, until
from warmroute.errors import Fault, RequestError
from warmroute.fleet import monitor
from warmroute.fleet.client.connection import ConnectionPool
from warmroute.fleet.exchange import Exchange
from warmroute.fleet.watchdog import Watchdog

CHAT = "/v1/chat/completions"
STALL = {"stall_timeout_s": 0.45}


@pytest.fixture
async def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_SILENCE_WHEN_DOWN_S", 0.3)
    async with Bench(tmp_path) as bench:
        yield bench


async def never():
    await asyncio.Event().wait()


async def keep_doing(action, seconds):
    for _ in range(int(seconds / 0.01)):
        action()
        await asyncio.sleep(0.01)


def reading_from(worker):
    return lambda: setattr(worker, "progress_count", worker.progress_count + 1)


async def test_a_fleet_starts_with_its_worker_down(bench):
    stock = await bench.stock()
    await stock.stop()
    fleet = await bench.fleet(stock)
    await until(lambda: "Connection refused" in fleet.refusal().message)
    assert (fleet.ready, fleet.context_tokens) == (False, None)
    await stock.start()
    await until(lambda: fleet.ready)
    assert fleet.context_tokens == 4096


async def test_a_closed_port_stops_new_requests_and_silence_then_ends_the_open_ones(bench):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready")
    request = OpenRequest(worker)
    await stock.stop()
    await keep_doing(reading_from(worker), 0.6)
    assert (worker.state, worker.targets[0].available, request.aborted) == ("down", False, None)
    await until(lambda: request.aborted)


async def test_a_frozen_worker_is_down_and_keeps_its_index_when_it_thaws(bench):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready", **STALL)
    targets = worker.targets
    stock.overrides = dict.fromkeys(("/health", "/v1/models", "/metrics", "/warmroute/info"), never)
    await reaches(worker, "down")
    stock.overrides = {}
    await reaches(worker, "ready")
    assert worker.targets == targets


@pytest.mark.parametrize("overrides", [{}, {"/metrics": 404}], ids=["start time", "lost connection"])
async def test_a_restart_between_two_probes_is_noticed(bench, overrides):
    stock = await bench.stock(overrides=overrides)
    worker = await bench.judged(stock, "ready", probe_interval_s=0.2)
    await rounds(stock, 1)
    await asyncio.sleep(0.05)
    await stock.stop()
    stock.honours_ids = False
    await stock.start()
    await reaches(worker, "mismatch")


async def test_a_new_boot_id_gives_a_new_index(bench):
    fleet = await bench.fleet()
    info = {"render_version": bench.renderer.render_version, "boot_id": "a"}
    stock = await bench.stock(overrides={"/warmroute/info": info})
    fleet.add(stock.url)
    worker = await reaches(fleet.workers[stock.url], "ready")
    info["boot_id"], stock.block_size = "b", 64
    await until(lambda: [each.index.block_tokens for each in bench.scheduler.targets] == [64])
    await reaches(worker, "ready")


async def test_a_hang_behind_green_health_ejects_aborts_and_readmits(bench):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready", **STALL)
    stock.hung_ranks.add(0)
    request = OpenRequest(worker)
    await until(lambda: request.aborted)
    assert (worker.state, worker.reason[:4]) == ("ejected", "hung")
    await asyncio.sleep(0.3)
    assert worker.state == "ejected"
    stock.hung_ranks.clear()
    await reaches(worker, "ready")


async def test_one_hung_rank_is_not_hidden_by_the_others(bench):
    stock = await bench.stock(ranks=2)
    worker = await bench.judged(stock, "ready", **STALL)
    assert [target.rank for target in worker.targets] == [0, 1]
    stock.hung_ranks.add(bench.lease().target.rank)
    await until(lambda: reading_from(worker)() or worker.state == "ejected")


@pytest.mark.parametrize("sign", ["trial answered", "tokens", "engine counters", "long prefill"])
async def test_silence_is_no_hang_if_there_is_a_reason_for_it(bench, sign):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready", **STALL)
    if sign != "trial answered":
        stock.hung_ranks.add(0)  # a trial would wait its turn
    bench.lease(2000 if sign == "long prefill" else 1)
    request, load = OpenRequest(worker), stock.loads[0]
    actions = {
        "tokens": reading_from(worker),
        "engine counters": lambda: load.update(generated=load["generated"] + 1),
    }
    await keep_doing(actions.get(sign, lambda: None), 0.9)
    assert (worker.state, request.aborted) == ("ready", None)


@pytest.mark.parametrize("slow", [["/health"], ["/health", "/v1/models"]])
async def test_slow_health_is_no_failure_while_there_are_other_signs_of_life(bench, slow):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready", stall_timeout_s=0.25)
    stock.overrides = dict.fromkeys(slow, never)
    await keep_doing(reading_from(worker) if len(slow) > 1 else lambda: None, 0.8)
    assert worker.state == "ready"


async def test_a_worker_that_fails_at_once_is_ejected_and_retried_ever_more_rarely(bench):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready")
    stock.overrides[CHAT] = 500
    worker.note_failure("status 500")
    worker.note_failure("status 500")
    await reaches(worker, "ejected")
    trials = stock.count(CHAT)
    await rounds(stock, 20)
    assert 1 <= stock.count(CHAT) - trials <= 6
    stock.overrides.clear()
    await reaches(worker, "ready")


async def test_poisonous_requests_eject_nobody(bench):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready")
    states = set()
    await keep_doing(lambda: worker.note_failure("status 500") or states.add(worker.state), 0.4)
    assert states == {"ready"}
    assert stock.count(CHAT) > 2


async def test_failing_what_others_serve_ejects_though_the_trial_passes(bench):
    worker = await bench.judged(await bench.stock(), "ready")
    before = worker.health_changes
    for _ in range(2):
        worker.note_success()
        worker.note_served_elsewhere(before)
        worker.note_served_elsewhere(before)
    assert worker.state == "ready"
    worker.note_served_elsewhere(before)
    assert (worker.state, worker.targets[0].available) == ("ejected", False)
    await reaches(worker, "ready")

    for _ in range(9):  # long streams that left it before it recovered
        worker.note_served_elsewhere(before)
    assert worker.state == "ready"


async def test_load_that_we_did_not_send_reaches_the_scheduler(bench):
    stock = await bench.stock(ranks=2)
    worker = await bench.judged(stock, "ready")
    stock.loads[1].update(running=5, waiting=2)
    await until(lambda: [target.foreign_requests for target in worker.targets] == [0, 7])


async def test_events_that_cannot_be_reached_are_reported(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_FEED_CONNECT_S", 0.05)
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready", kv_events=[f"{stock.url}=ipc://{tmp_path}/absent"])
    assert any("absent cannot be reached" in warning for warning in worker.warnings)


async def test_a_hang_is_found_though_each_client_gives_up_early(bench):
    stock = await bench.stock()
    worker = await bench.judged(stock, "ready", **STALL)
    stock.hung_ranks.add(0)
    for _ in range(200):
        request = OpenRequest(worker)
        await asyncio.sleep(0.05)
        request.end()
        await asyncio.sleep(0.05)
        if worker.state != "ready":
            break
    assert worker.reason.startswith("hung")


@pytest.mark.parametrize(("running", "state"), [(0, "ejected"), (8, "ready")])
async def test_503_from_an_idle_worker_is_a_failure_and_from_a_busy_one_is_not(bench, running, state):
    stock = await bench.stock()
    stock.loads[0]["running"] = running
    worker = await bench.judged(stock, "ready")
    await until(lambda: worker.ranks[0].load)
    stock.overrides[CHAT] = 503
    await keep_doing(lambda: worker.note_failure("is full"), 0.3)
    await until(lambda: stock.count(CHAT) > 3)
    assert worker.state == state


async def test_the_ranks_of_a_second_machine_are_asked_for_by_their_place(bench):
    page = "".join(f'vllm:num_requests_running{{engine="{rank}"}} {rank}\n' for rank in (4, 5))
    worker = await bench.judged(await bench.stock(overrides={"/metrics": page}), "ready")
    assert [(rank.number, rank.target.rank, rank.load.running) for rank in worker.ranks] == [
        (4, 0, 4),
        (5, 1, 5),
    ]


@pytest.mark.parametrize(("age_s", "is_hung"), [(60, False), (7200, True)])
async def test_a_young_worker_gets_time_to_compile_kernels(bench, age_s, is_hung):
    stock = await bench.stock()
    stock.started_at -= age_s
    worker = await bench.judged(stock, "ready", probe_interval_s=60)
    stock.hung_ranks.add(0)
    request, dog = OpenRequest(worker), Watchdog(worker, worker.ranks[0], worker.prober)
    for now in range(45):
        dog.look(now, stall_timeout_s=30)
    assert bool(request.aborted) == is_hung
    for now in range(45, 130):
        dog.look(now, stall_timeout_s=30)
    dog.stop()
    assert request.aborted and "stall_timeout_s" in worker.reason


async def test_the_routers_own_lack_of_descriptors_judges_no_worker(bench, monkeypatch, caplog):
    def no_descriptor(*arguments, **options):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    worker = await bench.judged(await bench.stock(), "ready")
    judgements = worker.health_changes
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "__init__", no_descriptor)
        worker.prober.close()
        with pytest.raises(RequestError, match="overloaded") as raised:
            await Exchange(worker, ConnectionPool(worker.address), 1, None, 60).run(CHAT, {}, [b"{}"])
        worker.failures_in_a_row = 2  # so that the watchdog tries it too
        await until(lambda: caplog.text.count("was not probed") >= 3)
    assert raised.value.fault is Fault.OVERLOADED
    assert (worker.state, worker.health_changes) == ("ready", judgements)
