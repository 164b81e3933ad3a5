"""A Fleet with quick probes, over stand-in workers, without the gateway."""

import asyncio
import contextlib
import itertools
import time
from array import array

from tests.support.models import tiny_model
from tests.support.stock import StockWorker
from warmroute.fleet.fleet import Fleet
from warmroute.prompt.renderer import load_renderer
from warmroute.routing.cache.keys import ANY_MODEL, KeyCache, root_key
from warmroute.routing.job import Job
from warmroute.routing.scheduler import Scheduler
from warmroute.settings import ModelSettings


class Bench(contextlib.AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folders = (folder / f"model-{number}" for number in itertools.count())
        self.model = self.other_model()

    def other_model(self, **changes):
        return tiny_model(next(self._folders), **changes)

    def settings(self, *workers, **changes):
        urls = [getattr(worker, "url", worker) for worker in workers]
        common = {"model": str(self.model), "served_model_name": "tiny", "probe_interval_s": 0.03}
        return ModelSettings(**common | changes, worker=urls, fast_engines=False)

    async def stock(self, model=None, **options):
        worker = await StockWorker(model or self.model, **options).start()
        self.push_async_callback(worker.stop)
        return worker

    async def fleet(self, *workers, **changes):
        settings = self.settings(*workers, **changes)
        self.renderer, self.scheduler = load_renderer(settings), Scheduler()
        fleet = Fleet(settings, self.renderer, self.scheduler, lambda: None)
        await fleet.start()
        self.push_async_callback(fleet.close)
        return fleet

    async def judged(self, stock, state, **changes):
        """The router's view of a lone worker, once it is in this state."""
        fleet = await self.fleet(stock, **changes)
        return await reaches(fleet.workers[stock.url], state)

    def lease(self, token_count=1):
        prefix = KeyCache().prefix(root_key(ANY_MODEL, None, None), array("I", [7] * token_count))
        return self.scheduler.submit(Job(prefix=prefix, max_tokens=1), time.monotonic())


class OpenRequest:
    def __init__(self, worker):
        self.aborted = None
        self._worker = worker
        worker.exchanges.add(self)

    def abort(self, reason):
        self.aborted = reason
        self.end()

    def end(self):
        self._worker.exchanges.discard(self)


async def until(condition, describe=lambda: "", timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"timed out: {describe()}"
        await asyncio.sleep(0.005)


async def reaches(worker, state):
    await until(lambda: worker.state == state, worker.describe)
    return worker


async def rounds(stock, count):
    """Waits until the worker has been probed this many more times."""
    goal = stock.count("/health") + count
    await until(lambda: stock.count("/health") >= goal)
