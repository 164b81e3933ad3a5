"""A piece of parsing or rendering that waits for processor time, and whose it is."""

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# The tenant whose request this task serves.
current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")

# Among one tenant's work the small goes first, but what has waited this long for each byte is not passed.
_PATIENCE_S_PER_BYTE = 20e-6


class Work:
    def __init__(self, size_bytes: int, call: Callable[[], Any]) -> None:
        self.tenant = current_tenant.get()
        self.size_bytes = size_bytes
        self.due_s = time.monotonic() + size_bytes * _PATIENCE_S_PER_BYTE
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._call: Callable[[], Any] | None = call
        self._value: Any = None
        self._error: BaseException | None = None

    def __lt__(self, other: "Work") -> bool:
        return self.due_s < other.due_s

    @property
    def is_wanted(self) -> bool:
        return self._call is not None

    def do(self) -> None:
        """On any thread. Follow it with `announce`, on the event loop."""
        try:
            if call := self._call:
                self._value = call()
        except BaseException as error:
            if self.is_wanted:
                self._error = error

    def announce(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    async def outcome(self) -> Any:
        """Cancelling this gives the work up."""
        try:
            await self.ended
            if self._error:
                raise self._error
            return self._value
        finally:
            # A queue may hold this a while longer, and an error's traceback holds it too.
            self._call = self._value = self._error = None
