import asyncio
import threading
import time
import weakref

import pytest

from warmroute.errors import RequestError
from warmroute.gateway.executor import UNBOUNDED_BYTES, Executor, current_tenant
from warmroute.pacing import Interrupted, pace

BIG = 200_000


@pytest.fixture
def executor():
    executor = Executor()
    yield executor
    executor.close()


class Endless:
    """Work that goes on until it is interrupted."""

    def __init__(self):
        self.steps = 0
        self.is_interrupted = False

    def __call__(self):
        try:
            for _ in range(60_000):
                self.steps += 1
                time.sleep(0.001)
                pace()
        except Interrupted:
            self.is_interrupted = True
            raise


def start(executor, tenant, size_bytes, work):
    current_tenant.set(tenant)
    return asyncio.create_task(executor.run(size_bytes, work))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_only_small_work_stays_on_the_loop(executor):
    threads = [await executor.run(size, threading.current_thread) for size in (100, BIG, UNBOUNDED_BYTES)]
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False]


async def test_small_work_that_proves_slow_leaves_the_loop(executor):
    def slow():
        end_s = time.thread_time() + 0.02
        while time.thread_time() < end_s:
            pace()
        return threading.current_thread()

    # The first spends the loop's budget, so the second is tried from the queue.
    assert threading.current_thread() not in await asyncio.gather(
        executor.run(100, slow), executor.run(100, slow)
    )


@pytest.mark.parametrize("size_bytes", [100, BIG])
async def test_an_error_reaches_the_caller(executor, size_bytes):
    def refuse():
        time.sleep(0.005)
        raise RequestError("No.")

    outcomes = await asyncio.gather(
        *(executor.run(size_bytes, refuse) for _ in range(3)), return_exceptions=True
    )
    assert [outcome.message for outcome in outcomes] == ["No."] * 3


@pytest.mark.parametrize(
    ("heavy_bytes", "tenant", "size_bytes"),
    [(BIG, "light", BIG), (BIG, "heavy", 14_000), (10**7, "light", 10**7), (10**7, "heavy", BIG)],
)
async def test_light_work_passes_any_amount_of_endless_work(executor, heavy_bytes, tenant, size_bytes):
    flood = [Endless() for _ in range(100)]
    tasks = [start(executor, "heavy", heavy_bytes, work) for work in flood]
    await until(lambda: flood[0].steps)
    assert await asyncio.wait_for(start(executor, tenant, size_bytes, lambda: "done"), 30) == "done"
    assert sum(work.steps > 0 for work in flood) <= 4
    await cancel(tasks)


async def test_light_work_passes_work_that_cannot_be_paused(executor):
    release = threading.Event()
    tasks = [start(executor, "heavy", BIG, lambda: release.wait(60)) for _ in range(10)]
    await asyncio.sleep(0.05)
    assert await asyncio.wait_for(start(executor, "light", BIG, lambda: "done"), 30) == "done"
    release.set()
    assert all(await asyncio.gather(*tasks))


async def test_more_work_gets_a_tenant_no_more_time(executor):
    many, one = [Endless() for _ in range(4)], Endless()
    tasks = [*(start(executor, "many", BIG, work) for work in many), start(executor, "one", BIG, one)]
    await until(lambda: one.steps + sum(work.steps for work in many) > 600)
    await cancel(tasks)
    assert one.steps > sum(work.steps for work in many) / 2  # it would be a quarter, work by work


async def test_work_stops_or_never_starts_when_its_client_leaves(executor):
    running, waiting = Endless(), Endless()
    tasks = [start(executor, "a", 10**7, work) for work in (running, waiting)]
    await until(lambda: running.steps)
    await cancel(tasks)
    await until(lambda: running.is_interrupted)
    assert await executor.run(10**7, lambda: waiting.steps) == 0


async def test_waiting_work_is_freed_as_soon_as_its_client_leaves(executor):
    running, waiting = Endless(), Endless()
    first, second = (start(executor, "a", BIG, work) for work in (running, waiting))
    await until(lambda: running.steps)
    is_held = weakref.ref(waiting)
    await cancel([second])
    del waiting, second
    await until(lambda: is_held() is None)
    await cancel([first])


async def test_a_crowd_on_the_loop_lets_the_loop_and_other_tenants_in(executor):
    order = []

    def work(name):
        return lambda: (time.sleep(0.005), order.append(name))

    tasks = [start(executor, "crowd", 100, work("crowd")) for _ in range(20)]
    tasks.append(start(executor, "light", 100, work("light")))
    await asyncio.sleep(0)
    order.append("loop")
    await asyncio.gather(*tasks)
    assert max(order.index("loop"), order.index("light")) <= 3
    assert len(order) == 22
