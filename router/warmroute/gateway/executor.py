"""Where requests are parsed and rendered, so that a big one holds up neither tokens nor small requests.

Small work runs at once on the event loop, until that has used its budget for one pass. All other work waits
in a queue for its size, so that it never stands behind much bigger work. In each queue a tenant runs one
piece of work at a time, and the tenants take turns. Long work calls `pace`, which ends it if its client has
left, or moves it to a thread if it has proved too slow for the loop. So work must be repeatable.
"""

import asyncio
import bisect
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from warmroute.pacing import Interrupted, set_pacer

_Result = TypeVar("_Result")

current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")  # whose request this task serves

_INLINE_BYTES = 8 << 10  # work of this size takes about as long as handing it to a thread
_HUGE_BYTES = 512 << 10  # some 128,000 tokens
UNBOUNDED_BYTES = _HUGE_BYTES + 1  # the size to give for work that may be slow at any size
_QUEUE_LIMITS_BYTES = (64 << 10, _HUGE_BYTES, 4 << 20)  # one more queue takes all that is bigger
_THREADS_PER_QUEUE = 2  # more would only compete with the event loop for the interpreter
# After this much work in one pass, the event loop gets back to tokens, probes and new connections.
_LOOP_BUDGET_S = 0.004
_LONGEST_ON_LOOP_S = 0.01


class _FairQueue:
    """Hands `submit` one piece of work for each tenant, and the tenant's next when that is done."""

    def __init__(self, submit: Callable[[Callable[[], None]], object]) -> None:
        self._submit = submit
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[Future[Any]]] = {}  # by tenant
        self._work: dict[Future[Any], Callable[[], Any]] = {}

    async def run(self, work: Callable[[], _Result]) -> _Result:
        tenant, future = current_tenant.get(), Future[_Result]()
        with self._lock:
            if tenant not in self._waiting:
                self._waiting[tenant] = deque()
                self._submit(partial(self._run_next, tenant))
            self._waiting[tenant].append(future)
            self._work[future] = work
        try:
            return await asyncio.wrap_future(future)
        finally:
            del self._work[future]  # if the client has left, its body must not stay in memory until its turn

    def _run_next(self, tenant: str) -> None:
        with self._lock:
            future = self._waiting[tenant].popleft()
        if (work := self._work.get(future)) and future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        del work, future  # an error's traceback holds this frame
        with self._lock:
            if self._waiting[tenant]:
                self._submit(partial(self._run_next, tenant))
            else:
                del self._waiting[tenant]


class Executor:
    def __init__(self) -> None:
        self._pools = [
            ThreadPoolExecutor(_THREADS_PER_QUEUE, "render") for _ in range(len(_QUEUE_LIMITS_BYTES) + 1)
        ]
        self._thread_queues = [_FairQueue(pool.submit) for pool in self._pools]
        self._due_on_loop: deque[Callable[[], None]] = deque()
        self._loop_queue = _FairQueue(self._due_on_loop.append)
        self._spent_s = 0.0  # of the loop's budget

    async def run(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """Runs work on the event loop or in a thread, by the size of what is new in the request."""
        return await (self._on_thread if size_bytes > _INLINE_BYTES else self._on_loop)(size_bytes, work)

    async def run_if_huge(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """As `run`, but only huge work goes to a thread. For work that usually takes under a millisecond."""
        return await (self._on_thread if size_bytes > _HUGE_BYTES else self._on_loop)(size_bytes, work)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)

    async def _on_thread(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        queue = self._thread_queues[bisect.bisect_left(_QUEUE_LIMITS_BYTES, size_bytes)]
        is_wanted = True
        try:
            return await queue.run(partial(_run_while, lambda: is_wanted, work))
        finally:
            is_wanted = False

    async def _on_loop(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        with contextlib.suppress(Interrupted):
            if self._spent_s < _LOOP_BUDGET_S:
                return self._run_briefly(work)
            return await self._loop_queue.run(partial(self._run_briefly, work))
        return await self._on_thread(size_bytes, work)

    def _run_briefly(self, work: Callable[[], _Result]) -> _Result:
        started_s, end_cpu_s = time.monotonic(), time.thread_time() + _LONGEST_ON_LOOP_S

        def has_time() -> bool:
            # CPU time decides, since a busy host stretches quick work. The wall clock is read first because
            # that is cheaper.
            return time.monotonic() < started_s + _LONGEST_ON_LOOP_S or time.thread_time() < end_cpu_s

        try:
            return _run_while(has_time, work)
        finally:
            # The budget is renewed only once it is spent, which saves most requests a callback.
            self._spent_s += time.monotonic() - started_s
            if self._spent_s >= _LOOP_BUDGET_S:
                asyncio.get_running_loop().call_soon(self._renew_budget)

    def _renew_budget(self) -> None:
        self._spent_s = 0.0
        while self._due_on_loop and self._spent_s < _LOOP_BUDGET_S:
            self._due_on_loop.popleft()()


def _run_while(may_go_on: Callable[[], bool], work: Callable[[], _Result]) -> _Result:
    def check() -> None:
        if not may_go_on():
            raise Interrupted

    set_pacer(check)
    try:
        return work()
    finally:
        set_pacer(None)
