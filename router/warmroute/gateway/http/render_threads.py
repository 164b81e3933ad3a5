"""Where a request is parsed and rendered, so that a big one holds up neither tokens nor small requests."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from xxhash import xxh3_64_intdigest

_Result = TypeVar("_Result")

_INLINE_BYTES = 8 << 10  # about what a hop to a thread costs
_USUAL_BYTES = 512 << 10  # some 128,000 tokens
UNBOUNDED_BYTES = _USUAL_BYTES + 1  # the size to give for work that may be slow at any size
_QUICK_S = 0.004
_MAX_OPENINGS = 4096


def opening_of(body: bytes) -> int | None:
    """A name for the first third to half of a big body, which the next turns of its conversation repeat."""
    if not _INLINE_BYTES < len(body) <= _USUAL_BYTES:
        return None
    half = len(body) // 2
    low_bits = half.bit_length() - 2
    return xxh3_64_intdigest(memoryview(body)[: half >> low_bits << low_bits])


class RenderThreads:
    """One thread a lane: more would only queue for the interpreter, ahead of the event loop."""

    def __init__(self) -> None:
        self._usual = ThreadPoolExecutor(1, "render")
        self._huge = ThreadPoolExecutor(1, "render-huge")
        self._quick_sizes: dict[int, int] = {}  # by opening: the size of its last body, if that was quick

    async def run(self, size_bytes: int, work: Callable[[], _Result], opening: int | None = None) -> _Result:
        """A turn that adds little to one that was quick needs no thread, since nearly all of it is cached."""
        if size_bytes <= _INLINE_BYTES:
            return work()
        if size_bytes > _USUAL_BYTES:
            return await asyncio.get_running_loop().run_in_executor(self._huge, work)
        if opening is None:
            return await asyncio.get_running_loop().run_in_executor(self._usual, work)
        if abs(size_bytes - self._quick_sizes.pop(opening, 0)) <= _INLINE_BYTES:
            result, cpu_s = _timed(work)
        else:
            result, cpu_s = await asyncio.get_running_loop().run_in_executor(self._usual, _timed, work)
        if cpu_s <= _QUICK_S:
            self._quick_sizes[opening] = size_bytes
            if len(self._quick_sizes) > _MAX_OPENINGS:
                del self._quick_sizes[next(iter(self._quick_sizes))]
        return result

    async def run_if_huge(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """For work that takes under a millisecond at the usual sizes."""
        return await self.run(size_bytes, work) if size_bytes > _USUAL_BYTES else work()

    def close(self) -> None:
        for lane in (self._usual, self._huge):
            lane.shutdown(wait=False, cancel_futures=True)


def _timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    before_s = time.thread_time()
    return work(), time.thread_time() - before_s
