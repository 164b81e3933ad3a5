"""Letting open requests end before the router stops."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from warmroute.errors import Fault, RequestError

_LAST_WORDS_S = 2.0


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self.open_count = 0
        self._deadlines: set[asyncio.Timeout] = set()

    @contextlib.asynccontextmanager
    async def patience(self) -> AsyncIterator[None]:
        """Work that outlasts the drain ends in an error, where a closed socket could pass for success."""
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise RequestError("The router is shutting down.", Fault.UNAVAILABLE) from None
        finally:
            self._deadlines.discard(deadline)

    async def run(self, timeout_s: float, hurry: asyncio.Event) -> None:
        self.has_begun = True
        loop = asyncio.get_running_loop()
        await self._wait_until(loop.time() + timeout_s, hurry)
        for deadline in self._deadlines:
            deadline.reschedule(loop.time())
        await self._wait_until(loop.time() + _LAST_WORDS_S, asyncio.Event())

    async def _wait_until(self, end_s: float, hurry: asyncio.Event) -> None:
        while self.open_count and asyncio.get_running_loop().time() < end_s and not hurry.is_set():
            await asyncio.sleep(0.02)
