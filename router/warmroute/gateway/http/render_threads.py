"""Where a request is parsed and rendered, so that a big one holds up neither tokens nor small requests."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from warmroute.gateway.http.loop_share import LoopShare
from warmroute.gateway.http.thread_share import HUGE_BYTES, ThreadShare
from warmroute.pacing import Interrupted, set_pacer

_Result = TypeVar("_Result")

_INLINE_BYTES = 8 << 10  # about what a hop to a thread costs
UNBOUNDED_BYTES = HUGE_BYTES + 1  # the size to give for work that may be slow at any size
_QUICK_S = 0.004
_LONGEST_ON_LOOP_S = 0.01
_MAX_OPENINGS = 4096


def opening_of(body: bytes) -> int | None:
    """A name for the first third to half of a big body, which the next turns of its conversation repeat."""
    if not _INLINE_BYTES < len(body) <= HUGE_BYTES:
        return None
    half = len(body) // 2
    low_bits = half.bit_length() - 2
    return xxh3_64_intdigest(memoryview(body)[: half >> low_bits << low_bits])


class RenderThreads:
    """Work that calls `pace` must be repeatable: if it proves slow on the loop, a thread does it again."""

    def __init__(self) -> None:
        self._loop = LoopShare()
        self._threads = ThreadShare()
        self._quick_sizes: dict[int, int] = {}  # by opening: the size of its last body, if that was quick

    async def run(self, size_bytes: int, work: Callable[[], _Result], opening: int | None = None) -> _Result:
        """A turn that adds little to one that was quick needs no thread, since nearly all of it is cached."""
        if size_bytes <= _INLINE_BYTES:
            return await self._try_on_loop(size_bytes, work)
        if opening is None or size_bytes > HUGE_BYTES:
            return await self._threads.run(size_bytes, work)
        is_small_step = abs(size_bytes - self._quick_sizes.pop(opening, 0)) <= _INLINE_BYTES
        run = self._try_on_loop if is_small_step else self._threads.run
        result, cpu_s = await run(size_bytes, partial(_timed, work))
        if cpu_s <= _QUICK_S:
            self._quick_sizes[opening] = size_bytes
            if len(self._quick_sizes) > _MAX_OPENINGS:
                del self._quick_sizes[next(iter(self._quick_sizes))]
        return result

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
    end_s = time.monotonic() + _LONGEST_ON_LOOP_S

    def check() -> None:
        if time.monotonic() > end_s:
            raise Interrupted

    set_pacer(check)
    try:
        return work()
    finally:
        set_pacer(None)


def _timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    before_s = time.thread_time()
    return work(), time.thread_time() - before_s
