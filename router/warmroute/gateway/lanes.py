"""Where a request is parsed and rendered, so that a big one holds up neither tokens nor small requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

_INLINE_BYTES = 8 << 10  # about what a hop to a thread costs
_USUAL_BYTES = 512 << 10  # some 128,000 tokens
UNBOUNDED_BYTES = _USUAL_BYTES + 1  # the size to give for work that may be slow at any size


class Lanes:
    """One thread a lane: more would only queue for the interpreter, ahead of the event loop."""

    def __init__(self) -> None:
        self._usual = ThreadPoolExecutor(1, "render")
        self._huge = ThreadPoolExecutor(1, "render-huge")

    async def run(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        if size_bytes <= _INLINE_BYTES:
            return work()
        lane = self._usual if size_bytes <= _USUAL_BYTES else self._huge
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    def close(self) -> None:
        for lane in (self._usual, self._huge):
            lane.shutdown(wait=False, cancel_futures=True)
