"""Long work on threads that take turns, so that each tenant with work gets an equal share of the time.

The threads would only queue for the interpreter, ahead of the event loop. So one runs, and the others wait
inside `pace`. Work that never calls `pace` cannot be paused, and the next in line runs beside it.
"""

import asyncio
import contextlib
import heapq
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from warmroute.gateway.executor.work import Work
from warmroute.pacing import Interrupted, set_pacer

_Result = TypeVar("_Result")

HUGE_BYTES = 512 << 10  # some 128,000 tokens

_SLICE_S = 0.002
_FRESH_S = 0.02  # until it has run this long, work goes before its own tenant's older work
_LOOK_AGAIN_S = 0.02  # whether the running work has outstayed its turn
_LONGEST_PAUSE_S = 1.0  # in case the paused work holds a lock that the running work wants
# Work that has begun holds a thread, and several times its size in memory.
_MAX_BEGUN = 64
_MAX_BEGUN_HUGE = 4
_MAX_BEGUN_OF_TENANT = 4
_MAX_RUNNING = 4
_MAX_RUNNING_OF_TENANT = 2


class _Tenant:
    def __init__(self, served_s: float) -> None:
        self.served_s = served_s
        self.waiting: list[Work] = []  # a heap
        self.begun: list[_Begun] = []

    def may_begin(self, work: Work) -> bool:
        sizes = [begun.work.size_bytes for begun in self.begun]
        if all(2 * work.size_bytes <= size for size in sizes):
            return True
        return work.size_bytes <= HUGE_BYTES and len(sizes) < _MAX_BEGUN_OF_TENANT


class _Begun:
    def __init__(self, work: Work, tenant: _Tenant) -> None:
        self.work = work
        self.tenant = tenant
        self.served_s = 0.0
        self.charged_until_s: float | None = None  # None while it is paused
        self.slice_end_s = 0.0
        self.may_run = threading.Event()

    def rank(self) -> tuple[float, bool, float]:
        return self.tenant.served_s, self.served_s > _FRESH_S, self.work.due_s


class ThreadShare:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MAX_BEGUN, "render")
        self._lock = threading.Lock()
        self._tenants: dict[str, _Tenant] = {}  # those with work
        self._begun: list[_Begun] = []
        self._is_closed = False

    async def run(self, size_bytes: int, call: Callable[[], _Result]) -> _Result:
        """Cancelling this stops the work at its next `pace`."""
        work = Work(size_bytes, call)
        with self._lock:
            if work.tenant not in self._tenants:
                least_s = min((tenant.served_s for tenant in self._tenants.values()), default=0.0)
                self._tenants[work.tenant] = _Tenant(least_s)
            heapq.heappush(self._tenants[work.tenant].waiting, work)
            self._begin_more()
        result: _Result = await work.outcome()
        return result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for begun in self._begun:
                begun.may_run.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _begin_more(self) -> None:
        for name, tenant in sorted(self._tenants.items(), key=lambda item: item[1].served_s):
            while tenant.waiting and not self._is_closed:
                work = tenant.waiting[0]
                if work.is_wanted:
                    if not (tenant.may_begin(work) and self._has_room(work)):
                        break
                    begun = _Begun(work, tenant)
                    tenant.begun.append(begun)
                    self._begun.append(begun)
                    self._threads.submit(self._do, begun, work.ended.get_loop())
                heapq.heappop(tenant.waiting)
            if not tenant.waiting and not tenant.begun:
                del self._tenants[name]

    def _has_room(self, work: Work) -> bool:
        """Far bigger work does not count against huge work, which would wait too long for it."""
        sizes = [begun.work.size_bytes for begun in self._begun]
        like_count = sum(HUGE_BYTES < size < 2 * work.size_bytes for size in sizes)
        return len(sizes) < _MAX_BEGUN and (work.size_bytes <= HUGE_BYTES or like_count < _MAX_BEGUN_HUGE)

    def _do(self, begun: _Begun, loop: asyncio.AbstractEventLoop) -> None:
        set_pacer(partial(self._pace, begun))
        try:
            with contextlib.suppress(Interrupted):
                self._pace(begun)
                begun.work.do()
        finally:
            set_pacer(None)
            with self._lock:
                self._charge()
                self._begun.remove(begun)
                begun.tenant.begun.remove(begun)
                self._begin_more()
                self._pass_turn()
        if not self._is_closed:
            loop.call_soon_threadsafe(begun.work.announce)

    def _pace(self, begun: _Begun) -> None:
        if time.monotonic() < begun.slice_end_s:
            return
        with self._lock:
            self._charge()
            begun.charged_until_s = None
            begun.may_run.clear()
            self._pass_turn()
        pause_end_s = time.monotonic() + _LONGEST_PAUSE_S
        while begun.work.is_wanted and not self._is_closed:
            if begun.may_run.wait(_LOOK_AGAIN_S * len(self._begun)):
                begun.slice_end_s = time.monotonic() + _SLICE_S
                return
            with self._lock:
                self._charge()
                self._pass_turn()
                if time.monotonic() > pause_end_s:
                    self._resume(begun)
        raise Interrupted

    def _charge(self) -> None:
        now_s = time.monotonic()
        for begun in self._begun:
            if begun.charged_until_s is not None:
                begun.served_s += now_s - begun.charged_until_s
                begun.tenant.served_s += now_s - begun.charged_until_s
                begun.charged_until_s = now_s

    def _pass_turn(self) -> None:
        """Lets the first in line run. Any other that runs pauses at its next `pace`."""
        first = min(self._begun, key=_Begun.rank, default=None)
        if first is None or first.charged_until_s is not None:
            return
        running = [begun.tenant for begun in self._begun if begun.charged_until_s is not None]
        if len(running) < _MAX_RUNNING and running.count(first.tenant) < _MAX_RUNNING_OF_TENANT:
            self._resume(first)

    def _resume(self, begun: _Begun) -> None:
        begun.charged_until_s = time.monotonic()
        begun.may_run.set()
