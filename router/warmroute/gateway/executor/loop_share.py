"""Short work on the event loop, of which each pass of the loop does only so much."""

import asyncio
import heapq
import time
from collections.abc import Callable
from typing import TypeVar

from warmroute.gateway.executor.work import Work

_Result = TypeVar("_Result")

_BUDGET_S = 0.004  # after this much, tokens, probes and new connections have their turn


class LoopShare:
    """Work past the budget waits, and the tenant that has been served least goes next."""

    def __init__(self) -> None:
        self._spent_s = 0.0
        self._waiting: dict[str, list[Work]] = {}  # a heap for each tenant
        self._served_s: dict[str, float] = {}  # of the tenants that wait

    async def run(self, size_bytes: int, call: Callable[[], _Result]) -> _Result:
        if self._spent_s >= _BUDGET_S or self._waiting:
            result: _Result = await self._enqueue(Work(size_bytes, call)).outcome()
            return result
        started_s = time.monotonic()
        try:
            return call()
        finally:
            # It adds up over passes: finding each one's end would cost a request a turn of the loop.
            self._spent_s += time.monotonic() - started_s
            self._await_next_pass()

    def _await_next_pass(self) -> None:
        if self._spent_s >= _BUDGET_S:
            asyncio.get_running_loop().call_soon(self._begin_pass)

    def _enqueue(self, work: Work) -> Work:
        if work.tenant not in self._waiting:
            self._served_s[work.tenant] = min(self._served_s.values(), default=0.0)
        heapq.heappush(self._waiting.setdefault(work.tenant, []), work)
        return work

    def _begin_pass(self) -> None:
        self._spent_s = 0.0
        while self._waiting and self._spent_s < _BUDGET_S:
            self._do_next()
        self._await_next_pass()

    def _do_next(self) -> None:
        tenant = min(self._served_s, key=self._served_s.__getitem__)
        work, started_s = heapq.heappop(self._waiting[tenant]), time.monotonic()
        work.do()
        work.announce()
        took_s = time.monotonic() - started_s
        self._spent_s += took_s
        self._served_s[tenant] += took_s
        if not self._waiting[tenant]:
            del self._waiting[tenant], self._served_s[tenant]
