"""Where a request is parsed and rendered, so that a big one holds up neither tokens nor small requests."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from warmroute.gateway.executor.loop_share import LoopShare
from warmroute.gateway.executor.thread_share import HUGE_BYTES, ThreadShare
from warmroute.pacing import Interrupted, set_pacer

_Result = TypeVar("_Result")

_INLINE_BYTES = 8 << 10  # about what a hop to a thread costs
UNBOUNDED_BYTES = HUGE_BYTES + 1  # the size to give for work that may be slow at any size
_LONGEST_ON_LOOP_S = 0.01


class Executor:
    """Work that calls `pace` must be repeatable: if it proves slow on the loop, a thread does it again."""

    def __init__(self) -> None:
        self._loop = LoopShare()
        self._threads = ThreadShare()

    async def run(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """`size_bytes` is what is new in the request."""
        return await (self._threads.run if size_bytes > _INLINE_BYTES else self._try_on_loop)(
            size_bytes, work
        )

    async def run_if_huge(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """For work that takes under a millisecond at the usual sizes."""
        return await (self._threads.run if size_bytes > HUGE_BYTES else self._try_on_loop)(size_bytes, work)

    def close(self) -> None:
        self._threads.close()

    async def _try_on_loop(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        try:
            return await self._loop.run(size_bytes, partial(_unless_slow, work))
        except Interrupted:
            pass  # outside the handler, what the first try had built is freed
        return await self._threads.run(size_bytes, work)


def _unless_slow(work: Callable[[], _Result]) -> _Result:
    end_s, end_cpu_s = time.monotonic() + _LONGEST_ON_LOOP_S, time.thread_time() + _LONGEST_ON_LOOP_S

    def check() -> None:
        # Processor time decides, since a busy host stretches quick work. The other clock is cheaper to read.
        if time.monotonic() > end_s and time.thread_time() > end_cpu_s:
            raise Interrupted

    set_pacer(check)
    try:
        return work()
    finally:
        set_pacer(None)
