"""Letting open requests end before the router stops."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from warmroute.errors import Fault, RequestError

_Result = TypeVar("_Result")

_ERROR_GRACE_S = 2.0  # for requests that were cut short to send their errors


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self.open_count = 0
        self._working: set[asyncio.Task[Any]] = set()

    async def within(self, work: Awaitable[_Result]) -> _Result:
        """Runs work, and raises RequestError if the drain's time ends first.

        The client then gets an error, whereas a socket that just closes could pass for a complete reply.
        """
        task = asyncio.current_task()
        assert task is not None
        self._working.add(task)
        try:
            return await work
        except asyncio.CancelledError:
            if task in self._working or task.uncancel():  # the client has left
                raise
            raise RequestError("The router is shutting down.", Fault.UNAVAILABLE) from None
        finally:
            self._working.discard(task)

    async def run(self, timeout_s: float, hurry: asyncio.Event) -> None:
        self.has_begun = True
        loop = asyncio.get_running_loop()
        await self._wait_until(loop.time() + timeout_s, hurry)
        while self._working:
            self._working.pop().cancel()
        await self._wait_until(loop.time() + _ERROR_GRACE_S, asyncio.Event())

    async def _wait_until(self, end_s: float, hurry: asyncio.Event) -> None:
        while self.open_count and asyncio.get_running_loop().time() < end_s and not hurry.is_set():
            await asyncio.sleep(0.02)
